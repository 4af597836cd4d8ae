"""Run folders for the page's tests."""

import time

import msgspec
import torch
from ignite.engine import Engine, Events

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.store import frames
from composer_loopprof.store.schema import CycleNote
from tests.gpu.steps import MS, Loop
from tests.support.simulated_gpu import SimulatedGpu

RUN = '<img src=x onerror="document.title=1">'
CALLBACK = "</script><b>"
MARKERS = ("=1+1", "[/bold]", "<!--<script>")
STREAM = "<i>eval</i>"
STALLED_STEP = 47


def train(folder, clock):
    """Two epochs of 30 steps of 9 s, with one cycle each and one stall, then an evaluation."""
    model = torch.nn.Linear(64, 64)
    profiler = Profiler(
        cyclic_schedule(skip_first=3, warmup=1, active=2),
        folder=folder,
        sys_prof_memory=True,
        sys_prof_stats_thread_interval_seconds=0.01,
    )

    def batches():
        while True:
            clock.advance(5)
            yield torch.ones(8, 64)

    def step(engine, batch):
        with profiler.marker("forward"):
            for seconds, name in enumerate(MARKERS):
                with profiler.marker(name):
                    clock.advance(seconds)
                    model(batch)

    def stall(engine):
        clock.advance(200 if engine.state.iteration == STALLED_STEP + 1 else 1)

    def quick(engine):
        pass

    stall.__qualname__ = CALLBACK
    engine = Engine(step)
    for handler in (stall, quick):
        engine.add_event_handler(Events.ITERATION_COMPLETED, handler)
    profiler.attach(engine)
    engine.run(batches(), max_epochs=2, epoch_length=30)
    with profiler:
        for _ in profiler.iterate(range(4), stream=STREAM):
            clock.advance(1)


class SlowSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(len("<b>slow</b>") * 0.005)
        return torch.ones(16)


def train_with_slow_code(folder):
    """A model's steps wait for a loader's worker, which spends its time in one line. The loss is compiled."""
    block = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU())
    model = torch.nn.Sequential(block, torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(SlowSamples(), batch_size=2, num_workers=1)
    loss_of = torch.compile(lambda outputs: outputs.square().sum(), backend="eager")
    profiler = Profiler(cyclic_schedule(skip_first=3, warmup=1, active=2), folder=folder, peak_flops=1e6)
    profiler.attach(model, optimizer=optimizer)
    with profiler:
        for batch in profiler.iterate(loader):
            profiler.count(tokens=32)
            loss_of(model(batch)).backward()
            optimizer.step()


def train_with_a_sync(folder, monkeypatch):
    """A module waits for the GPU, which is then idle while the host catches up."""
    gpu = SimulatedGpu(monkeypatch)

    class Gate(torch.nn.Module):
        def forward(self, batch):
            gpu.launch(20 * MS)
            gpu.wait()
            gpu.sleep(15 * MS)
            return batch + 1

    model = torch.nn.Sequential(torch.nn.Sequential(Gate()), torch.nn.Linear(4, 4))
    loop = Loop(gpu, is_traced=True, folder=folder)
    loop.profiler.attach(model)
    loop.run(lambda _: model(torch.ones(4)), steps=40)


def train_on_a_gpu(folder, monkeypatch):
    """The GPU waits for each batch, and a callback waits for the GPU."""
    gpu = SimulatedGpu(monkeypatch)
    loop = Loop(gpu, is_traced=True, folder=folder)

    def step(_):
        gpu.upload(10**7, "Pageable", waits=True)
        loop.forward_and_backward()
        gpu.launch(10 * MS, name="ncclKernel_AllReduce")
        with loop.callback("Logger"):
            gpu.wait()

    loop.run(step, fetch=lambda: gpu.sleep(40 * MS), steps=40)


def plain_epoch(profiler, steps=20):
    for _ in profiler.iterate(range(steps)):
        torch.ones(8).sum()


def point_notes_at(folder, *paths):
    """Rewrites where the folder's notes say that its traces are."""
    [file] = folder.glob("loopprof/*.cycles")
    note = next(frames.read(file, CycleNote))
    notes = [msgspec.structs.replace(note, path=str(path), steps=[at]) for at, path in enumerate(paths)]
    file.unlink()
    frames.create(file, notes[0])
    for other in notes[1:]:
        frames.append(file, other)
