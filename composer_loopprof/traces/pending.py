"""A cycle on its way to its trace. The names of these fields are part of the run folder's format."""

from pathlib import Path

import msgspec
from msgspec import Struct

from ..store.names import Output, staged
from ..store.schema import CycleNote

# torch mangles unusual names, so inside its trace our spans go by number.
ANCHOR = "loopprof#"
MODULE_ANCHOR = "loopprof@"


class Mark(Struct, omit_defaults=True):
    """A span, instant or counter of ours, in wall-clock nanoseconds."""

    kind: str  # a label's kind, or event, instant or counter
    name: str
    start: int
    end: int = 0
    thread: int = 0  # 0 is the training thread
    step: int = 0
    phase: str = ""
    anchor: int = -1
    composer_name: str = ""
    categories: tuple[str, ...] = ()
    values: dict[str, float] = {}


class NamedModule(Struct, array_like=True):
    id: int
    name: str  # as by named_modules()
    type: str


class PendingTrace(Struct, kw_only=True):
    note: CycleNote
    world_size: int
    pid: int
    training_thread: int
    thread_names: dict[int, str]
    marks: list[Mark]
    modules: list[NamedModule] = []
    libraries: list[str] = []  # only if the trace has Python frames
    has_export: bool
    outputs: list[Output]
    attempt_started: float  # by the file system's clock


class PendingFiles:
    """The files of one job. They outlive a killed process, so that `report` can finish the trace."""

    def __init__(self, job: Path) -> None:
        self.job = job
        self.export = job.with_suffix(".export")
        self.lock = job.with_suffix(".lock")
        self.abandoned = job.with_suffix(".abandoned")  # its process lives on, and has given up on it
        self.run_folder = job.parents[2]
        self.notes = job.parents[1] / Path(job.stem).with_suffix(".cycles")

    def write(self, job: PendingTrace) -> None:
        with staged(self.job) as temporary:
            temporary.write_bytes(msgspec.msgpack.encode(job))

    def read(self) -> PendingTrace:
        return msgspec.msgpack.decode(self.job.read_bytes(), type=PendingTrace)

    def remove(self) -> None:
        """Removes all but the lock, which its holder removes."""
        for path in (self.job, self.export, self.abandoned):
            path.unlink(missing_ok=True)


class Request(Struct):
    """To the helper: finish this job, and treat these paths as taken."""

    job: str
    taken: list[str] = []
    is_retry: bool = False  # whether an earlier helper may have done part of it


class Reply(Struct):
    """From the helper: the path of each of the job's outputs (None if not made), or why it failed."""

    paths: list[str | None] = []
    storage_error: str = ""
    error: str = ""
