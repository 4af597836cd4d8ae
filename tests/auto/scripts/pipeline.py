import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from parts import Descent, Net, show
from torch.distributed import pipelining

RANKS, MICROBATCHES = 3, 4


def train(rank, kind):
    torch.set_num_threads(1)
    rendezvous, timeout = f"file://{os.getcwd()}/rendezvous", timedelta(seconds=10)
    dist.init_process_group("gloo", rendezvous, timeout, rank=rank, world_size=RANKS)
    is_interleaved = "Interleaved" in kind
    parts = torch.nn.ModuleList(Net() for _ in range(1 + is_interleaved))
    stages = [
        pipelining.PipelineStage(part, rank + RANKS * at, len(parts) * RANKS, torch.device("cpu"))
        for at, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, kind)(
        stages if is_interleaved else stages[0], MICROBATCHES, torch.nn.MSELoss()
    )
    optimizer = Descent(parts.parameters(), lr=0.01)
    for x in torch.randn(6, 32, 4):
        schedule.step(*[x] * (rank == 0), target=x if rank == RANKS - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        show(parts)
    dist.barrier()
    dist.destroy_process_group()


torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=RANKS, start_method="fork")
