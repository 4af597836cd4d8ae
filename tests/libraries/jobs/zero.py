"""Twelve updates of two batches under DeepSpeed ZeRO, with a pause in each phase."""

import argparse
import os
import time

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--attach", metavar="FOLDER")
arguments = parser.parse_args()


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * 12 * 2 * 8

    def __getitem__(self, index):
        time.sleep(0.0005)
        return torch.full((32,), index / 100)


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        time.sleep(0.02)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.04)
        return gradient


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.last(Pause.apply(self.first(x).relu()))


def learning_rate(step):
    time.sleep(0.005)  # for each of the two groups, inside the engine's step
    return 1.0


def train(batches):
    for x in batches:
        loss = engine(x).pow(2).mean()
        engine.backward(loss)
        engine.step()


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled, which takes minutes
# The ranks meet through a file, because torch's TCP store listens on every interface.
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=world_size)
torch.manual_seed(0)
model = Network()
weights, biases = ([one for one in model.parameters() if one.ndim == ndim] for ndim in (2, 1))
adam = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0.0}])
zero = {"stage": arguments.stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
engine, optimizer, _, _ = deepspeed.initialize(
    model=model,
    optimizer=adam,
    lr_scheduler=torch.optim.lr_scheduler.LambdaLR(adam, learning_rate),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
    },
)
loader = DataLoader(Rows(), batch_size=8, sampler=DistributedSampler(Rows()))
if arguments.attach:
    from composer_loopprof import Profiler

    with Profiler(folder=arguments.attach) as profiler, profiler.attach(engine, optimizer=optimizer):
        train(profiler.iterate(loader))
else:
    train(loader)
print(f"rank {rank} made {engine.global_steps} updates")
dist.barrier()
dist.destroy_process_group()
