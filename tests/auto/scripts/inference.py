import torch
from parts import Net, loader

model = Net().eval()
for x in loader(12):
    with torch.inference_mode():
        print(model(x).sum().item())
