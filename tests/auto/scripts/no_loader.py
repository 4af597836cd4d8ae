import torch
from parts import DATA, model_and_optimizer, show, spend, update


def get_batch():
    spend(DATA)
    return torch.randn(2, 4)


@torch.no_grad()
def estimate_loss():
    model.eval()
    print(sum(model(torch.ones(2, 4)).sum().item() for _ in range(3)))
    model.train()


model, optimizer = model_and_optimizer()
x = torch.randn(2, 4)
for step in range(12):
    if step % 6 == 0:
        estimate_loss()
    loss = model(x).sum()
    x = get_batch()
    update(optimizer, loss)
show(model)
