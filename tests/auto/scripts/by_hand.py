import torch
from parts import Net, show

model = Net()
for _ in range(2):
    model.train()
    for x in torch.randn(6, 2, 4):
        model.zero_grad()
        model(x).sum().backward()
        for weights in model.parameters():
            weights.data.add_(weights.grad, alpha=-0.01)
    model.eval()
    with torch.no_grad():
        for x in torch.randn(3, 2, 4):
            model(x)
show(model)
