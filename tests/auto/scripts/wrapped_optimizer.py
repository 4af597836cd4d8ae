from parts import Noisy, loader, model_and_optimizer, show, update

model, optimizer = model_and_optimizer()
optimizer = Noisy(optimizer)
for x in loader(12):
    update(optimizer, model(x).sum())
show(model)
