from lightning.fabric import Fabric
from parts import loader, model_and_optimizer, show

fabric = Fabric(accelerator="cpu")
model, optimizer = fabric.setup(*model_and_optimizer())
for x in fabric.setup_dataloaders(loader(12)):
    optimizer.zero_grad()
    fabric.backward(model(x).sum())
    optimizer.step()
show(model)
