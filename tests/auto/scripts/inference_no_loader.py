import torch
from parts import Net

encoder, decoder = Net().eval(), Net().eval()
with torch.no_grad():
    for x in torch.randn(12, 2, 4):
        print(decoder(encoder(x)).sum().item())
