import torch
from accelerate import Accelerator
from parts import loader, model_and_optimizer, show

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model, optimizer, train, validation = accelerator.prepare(*model_and_optimizer(), loader(12), loader(3))
for _ in range(2):
    model.train()
    for x in train:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).sum())
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    for x in validation:
        with torch.no_grad():
            model(x)
show(model)
