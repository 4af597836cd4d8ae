import torch
from parts import loader, model_and_optimizer, show, update

generator, for_generator = model_and_optimizer()
critic, for_critic = model_and_optimizer()
for x in loader(12):
    with torch.no_grad():
        fake = generator(torch.randn(2, 4))
    update(for_critic, critic(fake - x).sum())
    update(for_generator, critic(generator(torch.randn(2, 4))).sum())
show(generator)
