import os
import sys

import torch.distributed as dist
import torch.multiprocessing
from parts import loader, model_and_optimizer, show, update


def train(rank, kind):
    # After a fork, the threads of gloo would race to make the thread pool again, which aborts torch.
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    model, optimizer = model_and_optimizer()
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (model.first, model):
            fully_shard(part, mesh=mesh)
        optimizer = type(optimizer)(model.parameters(), lr=0.01)
    for x in loader(12):
        update(optimizer, model(x).sum())
    if rank == 0:
        show(model)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=2, start_method=sys.argv[2])
