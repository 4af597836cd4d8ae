import sys
import threading

from parts import Descent, Net, loader, show

model = Net()
if sys.argv[1] == "groups":
    optimizer = Descent([{"params": model.first.parameters()}, {"params": model.last.parameters()}], lr=0.01)
    groups = optimizer.param_groups
else:
    optimizers = {weights: Descent([weights], lr=0.01) for weights in model.parameters()}


def update_one(weights):
    optimizers[weights].step()
    optimizers[weights].zero_grad()


def update_elsewhere(weights):
    """Autograd runs its hooks on a thread of its own if the weights are on a GPU."""
    thread = threading.Thread(target=update_one, args=(weights,))
    thread.start()
    thread.join()


if hook := {"in_backward": update_one, "on_autograds_thread": update_elsewhere}.get(sys.argv[1]):
    for weights in model.parameters():
        weights.register_post_accumulate_grad_hook(hook)
for x in loader(12):
    model(x).sum().backward()
    if sys.argv[1] == "groups":
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        model.zero_grad()
show(model)
