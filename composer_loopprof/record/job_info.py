"""What a trainer says about its job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..store.names import default_run_name
from ..tracing.saver import Upload
from .devices import accelerator
from .passes import Pass


@dataclass(eq=False)
class JobInfo:
    """One trainer's life. Its calls go into one attempt."""

    trainer: str  # its name in the record, such as "plain"
    # What `{run_name}` stands for in folders and file names.
    run_name: str = field(default_factory=default_run_name)
    resumed: bool = False
    first_step: int = 0
    # Where the model was as the call began. None: ask `workload`, and then torch, what is in use now.
    device: torch.device | None = None
    # Gives the trainer's `Workload`. It is set only during a call, as it keeps the trainer alive.
    workload: Callable[[], Any] | None = None
    # The trainer's own timestamp, for file names and trace handlers. None: the current stream's.
    timestamp: Callable[[], Any] | None = None
    upload: Upload | None = None
    # The trainer's own name for the run. The report shows it; the folder does not depend on it.
    title: str | None = None
    # Whether the trainer's own collectives, in which a rank waits for the others, are in the phase `other`.
    collectives_in_other: bool = False
    # Whether this process made an attempt before it resumed, which belongs to the same run.
    evaluated_first: bool = False
    has_trained: bool = False
    # What tells a trainer with a run of its own from the next. None: it shares the Profiler's run.
    owner: object = None
    latest_passes: dict[str, Pass] = field(default_factory=dict)  # by stream

    def model(self) -> Any:
        return self.workload().model if self.workload else None

    def microbatch(self, stream: str | None) -> int | None:
        """Gives the samples in one forward pass of a stream, if the trainer splits its batches."""
        latest = self.latest_passes.get(stream or "")
        trains = self.has_trained and latest is not None and latest.is_main
        return self.workload().microbatch if self.workload and trains else None

    def accelerator(self) -> torch.device | None:
        return accelerator(self.device or (self.workload().find_device() if self.workload else None))
