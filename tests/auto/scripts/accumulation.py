import torch
from parts import loader, model_and_optimizer, show

model, optimizer = model_and_optimizer()
scaler = torch.amp.GradScaler("cpu")
for index, x in enumerate(loader(24)):
    overflow = float("inf") if index == 7 else 1
    scaler.scale(model(x).sum() * overflow).backward()
    if index % 2:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
print(scaler.get_scale())
show(model)
