"""Run records of jobs that never ran, in the real format, for sizes that no test machine has."""

from pathlib import Path

import numpy as np

from composer_loopprof.phases import PHASES
from composer_loopprof.store import frames
from composer_loopprof.store.names import RECORDS
from composer_loopprof.store.schema import (
    CALL,
    COUNTERS,
    DEVICE,
    FIRST_IN_PASS,
    ROW,
    SAMPLE,
    TRACED,
    Chunk,
    Header,
    LabelInfo,
    StreamInfo,
    pack,
)

# A healthy step of 50 ms.
HEALTHY_MS = {
    "data": 1,
    "to_device": 1,
    "forward": 15,
    "loss": 1,
    "backward": 26,
    "optimizer": 4,
    "other": 1.4,
}
CALLBACKS = [f"Callback{number}" for number in range(6)]
COLLECTION = "garbage collection"
STARTED = 1_700_000_000.0
# As many as a Composer step has.
_GAPS = 12
_ACCOUNTS = [
    *(LabelInfo("callback", name, "batch_end", PHASES.index("callbacks")) for name in CALLBACKS),
    *(LabelInfo("gap", f"after event {number}", "", PHASES.index("other")) for number in range(_GAPS)),
    LabelInfo("gc", COLLECTION, "", PHASES.index("other")),
]


def write_run(
    folder,
    ranks=1,
    steps=1000,
    plant=None,
    *,
    device=None,
    waits_in="backward",
    steps_per_epoch=None,
    traced=(),
    ranks_per_node=8,
    loader=None,
    cores=64,
    gpu=None,
    seed=0,
):
    """Writes one record for each rank, with a frame for each second, and returns the folder.

    `plant(times)` changes the job in place. `times` holds an array of ranks by steps for each phase and each
    of CALLBACKS, for COLLECTION (which lies inside the others) and for "rss_gb". In each step, all ranks then
    wait for the slowest in the phase `waits_in`. `device(times)` gives the GPU's seconds by phase.
    The nodes' clocks are up to ten minutes apart.
    """
    random = np.random.default_rng(seed)
    usual = {**dict.fromkeys(PHASES, 0), **HEALTHY_MS, **dict.fromkeys(CALLBACKS, 0.1), COLLECTION: 0}
    times = {
        name: (ms / 1000 * random.lognormal(0, 0.03, (ranks, steps))).astype(np.float32)
        for name, ms in usual.items()
    }
    times["rss_gb"] = np.full((ranks, steps), 2, np.float32)
    if plant:
        plant(times)
    times["callbacks"] += sum(times[name] for name in CALLBACKS)
    own = sum(times[phase] for phase in PHASES)
    times[waits_in] += own.max(axis=0) - own
    on_device = device and device(times)

    (Path(folder) / RECORDS).mkdir(parents=True, exist_ok=True)
    skews = random.uniform(0, 600, ranks)
    stream = StreamInfo("train", {"batch_size": 32, "num_workers": 0} if loader is None else loader)
    machine = {
        "cpu": "simulated",
        "cores": cores,
        "gpu": gpu,
        "local_world_size": min(ranks, ranks_per_node),
    }
    for rank in range(ranks):
        node = rank // ranks_per_node
        header = Header(
            run_name="simulated",
            host="simulated",
            rank=rank,
            world_size=ranks,
            node=f"node{node:03d}",
            pid=rank + 1,
            launch="simulated",
            started=STARTED + float(skews[node]),
            resumed=False,
            machine=machine,
            span_cost_s=1e-6,
        )
        path = Path(folder) / RECORDS / f"rank{rank:05d}-simulated.record"
        frames.create(path, Chunk(header=header))
        frames.append(path, Chunk(labels=_ACCOUNTS, streams=[stream]))
        rows = _rows({phase: times[phase][rank] for phase in PHASES}, steps_per_epoch or steps, traced)
        of_rank = {name: series[rank] for name, series in times.items()}
        for part in np.split(np.arange(steps), np.flatnonzero(np.diff(rows["start"].astype(int))) + 1):
            chunk = _chunk(rows[part], {name: series[part] for name, series in of_rank.items()})
            if on_device:
                table = np.zeros(len(part), DEVICE)
                table["row"] = part
                table["phases"] = np.transpose([on_device[phase][rank][part] for phase in PHASES])
                chunk.device = pack(table)
            frames.append(path, chunk)
    return folder


def _rows(phases, steps_per_epoch, traced):
    rows = np.zeros(len(phases["data"]), ROW)
    rows["step"] = numbers = np.arange(len(rows))
    rows["epoch"] = numbers // steps_per_epoch
    rows["flags"] = FIRST_IN_PASS * (numbers % steps_per_epoch == 0) + TRACED * np.isin(numbers, traced)
    rows["phases"] = np.transpose(list(phases.values()))
    rows["start"][1:] = rows["phases"].sum(axis=1, dtype=np.float64).cumsum()[:-1]
    rows["spans"] = len(PHASES) + len(_ACCOUNTS)
    return rows


def _chunk(rows, times):
    calls = np.ones((len(rows), len(_ACCOUNTS)), CALL)
    calls["label"] = np.arange(len(_ACCOUNTS))
    calls["seconds"] = np.transpose(
        [*(times[name] for name in CALLBACKS), *[times["other"] / _GAPS] * _GAPS, times[COLLECTION]]
    )
    rows["calls"] = (calls["seconds"] > 0).sum(axis=1)
    memory = (rows["start"][-1], COUNTERS.index(("memory/process", "rss_gb")), times["rss_gb"][-1])
    return Chunk(
        rows=pack(rows), calls=pack(calls[calls["seconds"] > 0]), samples=pack(np.array([memory], SAMPLE))
    )
