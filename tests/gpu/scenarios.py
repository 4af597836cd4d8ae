"""Ways to train on a GPU that a profiler could break. `python -m tests.gpu.scenarios NAME` runs one.

Each has a process of its own, because CUPTI, NCCL and a failed capture all leave their state behind.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchmarks.gpu.synthetic import CUDA
from composer_loopprof import Profiler, auto_schedule, cyclic_schedule

STEPS, ROWS, WIDTH = 40, 2_048, 1_024


def model_and_optimizer():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(4)]
    model = nn.Sequential(*blocks).to(CUDA)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def batches():
    return [torch.randn(ROWS, WIDTH, device=CUDA)] * STEPS


def profiler_of(**settings):
    """Steps 10 and 20 warm up, and the three after each are traced."""
    return Profiler(cyclic_schedule(4, 6, 1, 3, repeat=2), folder="run", **settings)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def train(profiler, model, optimizer, step=update, before_step=lambda number: None):
    with profiler.attach(model, optimizer=optimizer), profiler:
        for number, batch in enumerate(profiler.iterate(batches())):
            before_step(number)
            step(model, optimizer, batch)
        torch.cuda.synchronize()


def same_weights():
    bare, optimizer = model_and_optimizer()
    for batch in batches():
        update(bare, optimizer, batch)
    profiled, optimizer = model_and_optimizer()
    train(profiler_of(), profiled, optimizer)
    assert all(map(torch.equal, bare.parameters(), profiled.parameters()))


def host_stays_ahead():
    """The profiler never waits for the GPU outside a cycle, so a long kernel outlasts the steps behind it."""
    done = torch.cuda.Event()

    def before_step(number):
        if number == 28:
            torch.cuda._sleep(4 * 10**9)
            done.record()
        assert number != 33 or not done.query()

    train(profiler_of(), *model_and_optimizer(), before_step=before_step)


def captures_graphs():
    """Captures the whole step before a cycle, inside one and after one, and replays it in the other steps."""
    model, optimizer = model_and_optimizer()
    graphs, profiler = [], profiler_of(sys_prof_stats_thread_interval_seconds=0.001)
    with profiler.attach(model, optimizer=optimizer), profiler:
        for number, batch in enumerate(profiler.iterate(batches())):
            if number < 3:
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    update(model, optimizer, batch)
                torch.cuda.current_stream().wait_stream(side)
                continue
            if number in (3, 12, 17):
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(graphs[-1]):
                    update(model, optimizer, batch)
            graphs[-1].replay()
        torch.cuda.synchronize()


def compiled(mode="default", schedule=None):
    model, optimizer = model_and_optimizer()
    train(Profiler(schedule or cyclic_schedule(), folder="run"), torch.compile(model, mode=mode), optimizer)


def compiled_with_graphs():
    compiled("reduce-overhead")


def compiled_with_graphs_and_a_budget():
    """The budget is large enough for a trace even where the host sets the pace."""
    compiled("reduce-overhead", auto_schedule(0.5))


def scaled_and_checkpointed():
    scaler = torch.amp.GradScaler()

    def step(model, optimizer, batch):
        for part in batch.chunk(2):
            with torch.autocast("cuda"):
                loss = checkpoint(model, part, use_reentrant=False).square().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    train(profiler_of(), *model_and_optimizer(), step)


def on_a_side_stream():
    parts = model_and_optimizer()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(profiler_of(), *parts)


def with_every_option():
    options = {"torch_prof_with_stack": True, "torch_prof_record_shapes": True}
    train(profiler_of(torch_prof_memory_filename="memory.{batch}.html", **options), *model_and_optimizer())


def join(backend, rank=0, ranks=1):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(CUDA)
    store = Path("store").absolute().as_uri()
    distributed.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)


def ddp(rank=0, backend="nccl", ranks=1):
    join(backend, rank, ranks)
    model, optimizer = model_and_optimizer()
    train(profiler_of(), nn.parallel.DistributedDataParallel(model), optimizer)
    distributed.destroy_process_group()


def two_ranks():
    """NCCL refuses two ranks on one card, and gloo does not."""
    torch.multiprocessing.spawn(ddp, ("gloo", 2), nprocs=2)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    join("nccl")
    model, _ = model_and_optimizer()
    for part in (*model, model):
        fully_shard(part)
    train(profiler_of(), model, torch.optim.SGD(model.parameters(), 0.01))
    distributed.destroy_process_group()


def automatic_microbatches():
    from composer import Trainer
    from composer.models import ComposerClassifier

    model, optimizer = model_and_optimizer()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(CUDA).total_memory)
    rows = 16 * ROWS
    batch = torch.randn(rows, WIDTH), torch.zeros(rows, dtype=torch.long)
    trainer = Trainer(
        model=ComposerClassifier(model, WIDTH),
        optimizers=optimizer,
        train_dataloader=DataLoader([0] * (rows * STEPS), rows, collate_fn=lambda _: batch),
        max_duration="1ep",
        device_train_microbatch_size="auto",
        precision="fp32",
        progress_bar=False,
    )
    profiler_of().attach(trainer)
    trainer.fit()
    assert trainer.state.device_train_microbatch_size < rows


def out_of_memory():
    def before_step(number):
        if number == 12:
            torch.empty(10**13, dtype=torch.uint8, device=CUDA)

    train(profiler_of(), *model_and_optimizer(), before_step=before_step)


def runs_out(before_step=lambda number: None, rows=ROWS, keeps=False):
    """Trains in 2 GB of the card."""
    model, optimizer = model_and_optimizer()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.get_device_properties(CUDA).total_memory)
    kept, profiler = [], Profiler(folder="run")
    if keeps:
        model.register_forward_hook(lambda module, inputs, output: kept.append(output.detach().repeat(8, 1)))
    with profiler.attach(model, optimizer=optimizer), profiler:
        for number, batch in enumerate(profiler.iterate([torch.randn(rows, WIDTH)] * STEPS)):
            before_step(number)
            update(model, optimizer, batch.to(CUDA))


def too_large():
    runs_out(rows=50 * ROWS)


def growing():
    runs_out(keeps=True)


def fragmented():
    def block(mebibytes):
        return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device=CUDA)

    segments = [block(128) for _ in range(12)]
    del segments
    halves = [block(64) for _ in range(24)][::2]
    runs_out(lambda number: number == 3 and halves.append(block(500)))


def with_its_own_history():
    seen = []
    torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: seen.append(torch.cuda.memory._snapshot()))

    def fail_and_go_on(number):
        with suppress(torch.OutOfMemoryError):
            torch.empty(10**10 * (number == 5), dtype=torch.uint8, device=CUDA)

    runs_out(fail_and_go_on)
    assert len(seen) == 1 and seen[0]["device_traces"][0][-1]["action"] == "oom"
    assert torch._C._cuda_isHistoryEnabled()


def preempted():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    def before_step(number):
        if number == 12:
            signal.raise_signal(signal.SIGTERM)

    train(profiler_of(), *model_and_optimizer(), before_step=before_step)


def keeps_outputs():
    kept = []

    def step(model, optimizer, batch):
        update(model, optimizer, batch)
        kept.append(model(batch))
        torch.cuda._sleep(2 * 10**8)
        torch.cuda.synchronize()

    train(profiler_of(sys_prof_stats_thread_interval_seconds=0.1), *model_and_optimizer(), step)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
