import torch
from parts import Net, model_and_optimizer, show, update

teacher = Net().eval()
model, optimizer = model_and_optimizer()
unused = torch.optim.Adam(Net().parameters())
for x in torch.randn(12, 2, 4):
    with torch.no_grad():
        target = teacher(x)
    update(optimizer, (model(x) - target).sum())
show(model)
