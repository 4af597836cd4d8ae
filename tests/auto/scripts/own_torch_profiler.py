import torch
from parts import loader, model_and_optimizer, show, update

model, optimizer = model_and_optimizer()
with torch.profiler.profile(schedule=torch.profiler.schedule(wait=2, warmup=1, active=3, repeat=1)) as own:
    for x in loader(12):
        update(optimizer, model(x).sum())
        own.step()
print(sorted((event.key, event.count) for event in own.key_averages()))
show(model)
