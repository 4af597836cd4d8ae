"""What a command and the processes of its short run tell each other."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "LOOPPROF_SHORT_RUN"


class Trial(NamedTuple):
    """What `tune` changes in a job."""

    folder: str  # the run folder, also of a Profiler that the script makes itself
    fixes: list[Any]
    # Runs with different variants draw different random numbers after their first step.
    variant: int


class Plan(NamedTuple):
    """The command's wishes, in `VARIABLE`."""

    steps: int | None  # None: as many as the findings need
    is_traced: bool
    trial: Trial | None = None
    # The command fills these in. It removes the scratch folder afterwards, and `logs` after its last run.
    pid: int = 0
    scratch: str = ""
    logs: str = ""

    @classmethod
    def of_this_process(cls) -> "Plan":
        plan = cls(*json.loads(os.environ[VARIABLE]))
        return plan._replace(trial=plan.trial and Trial(*plan.trial))

    def path(self, name: str) -> Path:
        return Path(self.scratch, name)


class RankState(NamedTuple):
    """How far a process that trains has come. It is written after its first step, and when a call ends."""

    pid: int
    rank: int
    world_size: int
    steps: int
    is_over: bool  # whether it has saved its profile, and waits to be ended
    losses: list[float]  # of a trial, one for each backward pass
    cudnn_benchmark: bool

    def write(self, plan: Plan) -> None:
        unfinished = plan.path(f"{self.pid}.unfinished")
        unfinished.write_text(json.dumps(self))
        unfinished.replace(unfinished.with_suffix(".rank"))

    @classmethod
    def read_all(cls, plan: Plan) -> "list[RankState]":
        states = (cls(*json.loads(path.read_text())) for path in Path(plan.scratch).glob("*.rank"))
        return sorted(states, key=lambda state: (state.rank, state.pid))
