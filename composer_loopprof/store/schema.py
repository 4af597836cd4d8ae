"""What the frames of a run record hold. Add fields with defaults; anything else is a new format."""

from typing import Any

import numpy as np
from msgspec import Struct, field

from ..phases import OVERLAPPING_KINDS, PHASES
from .communication import Line

# Row flags.
BETWEEN_STEPS = 1
TRACED = 2
FIRST_IN_PASS = 4
COMPILED = 8  # torch.compile compiled something in it

# One step, or the time between two steps. Its `calls` entries follow those of the row before.
ROW = np.dtype(
    [
        ("stream", "<u2"),
        ("flags", "u1"),
        ("spans", "<u4"),
        ("calls", "<u4"),
        ("epoch", "<i4"),
        ("step", "<i8"),
        ("start", "<f8"),
        ("phases", "<f4", len(PHASES)),
    ]
)
# `count` calls of similar length that took `seconds` together.
CALL = np.dtype([("label", "<u2"), ("count", "<u4"), ("seconds", "<f4")])
DEVICE = np.dtype([("row", "<i8"), ("phases", "<f4", len(PHASES))])
# The device time of all of one callback's calls in a row.
DEVICE_CALL = np.dtype([("row", "<i8"), ("label", "<u2"), ("seconds", "<f4")])
SAMPLE = np.dtype([("time", "<f8"), ("counter", "u1"), ("value", "<f4")])
# What a step worked on, such as 32 of "samples".
QUANTITY = np.dtype([("row", "<i8"), ("quantity", "<u2"), ("value", "<f8")])
# The quantity for the attention masks of a step that were on a GPU, where we do not count padding.
UNREAD_MASKS = "unread_masks"
# The quantity for how often torch's CUDA allocator had to free its cache in a step.
ALLOCATOR_RETRIES = "allocator_retries"
# The quantity for the seconds of a step in which the GPU's queue was about empty as the host launched work.
HOST_PACED = "host_paced_s"
# The quantities of a call of `generate`: its tokens, and the slots of answers that wait for the longest.
GENERATED_TOKENS, WAITING_SLOTS = "generated_tokens", "waiting_slots"
# It is 1 for a call that a training step or a rollout makes, and not an evaluation or a callback.
IN_TRAINING = "in_training"
# It is 1 for a method that is written by hand, which has none of Transformers' arguments.
BY_HAND = "by_hand"
# Without a cache, the share of decoding that goes over earlier positions again. With a static one, 1.
RECOMPUTED_SHARE, STATIC_CACHE = "recomputed_share", "static_cache"
# The kind of event for a cycle that `auto_schedule` left out. It has the `lasting_share` by which that would
# have slowed all later steps, or none if its steps call a model too often to be traced within the budget.
CYCLE_LEFT_OUT = "cycle left out"
# The kind of event for a line at which torch.compile ended its graph, with `stream`, `place` and `reason`.
GRAPH_BREAK = "graph break"
# The kind of event whose details are a `MemoryReading`.
MEMORY = "memory"
# The quantities for what the host and the GPU hold as a step ends. Only some steps have them.
HELD_BYTES = {"cpu": "held_bytes", "cuda": "held_gpu_bytes"}
# The kind of event for what keeps a `device`'s growing memory, with a list of `holders`.
KEPT = "kept memory"
# The kind of event for a GPU that has run out, with two lists of `Holder`: `held`, and `stranding` for the
# unused bytes that a line's blocks keep reserved.
HELD_AT_FAILURE = "held memory"
# The loop was seen at a stack, which stands for `seconds`. `marker` is the label of the innermost open
# marker, or else of no marker at all. A loader's worker knows no row, so its samples have a time.
STACK_SAMPLE = np.dtype(
    [
        ("row", "<i8"),
        ("label", "<u2"),
        ("marker", "<u2"),
        ("stack", "<u4"),
        ("activity", "u1"),
        ("seconds", "<f4"),
    ]
)
WORKER_SAMPLE = np.dtype([("time", "<f8"), ("stack", "<u4"), ("activity", "u1"), ("seconds", "<f4")])
ACTIVITY_UNKNOWN, COMPUTING, WAITING = range(3)
# The kind of event that counts samples which were taken only where the loop let go of the GIL.
INEXACT_SAMPLES = "inexact samples"
# The kind of event of a call that took no samples, because Python ran without its GIL.
NO_GIL = "no gil"

# Each table under its field in `Chunk`. When attempts are joined, columns are renumbered by their names:
# `row`, `start` and `time` move on, and `stream` and those in INTERNED are looked up again.
TABLES = {
    "rows": ROW,
    "calls": CALL,
    "device": DEVICE,
    "device_calls": DEVICE_CALL,
    "samples": SAMPLE,
    "quantities": QUANTITY,
    "stack_samples": STACK_SAMPLE,
    "worker_samples": WORKER_SAMPLE,
}
# The columns that hold a position in a list, with that list's field in `Chunk`.
INTERNED = {"label": "labels", "quantity": "quantity_names", "stack": "packed_stacks"}


class Frame(Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str  # with its class
    package: str  # the library that it belongs to; empty in the user's own code


# Outermost first. The last frame may have the file NATIVE: then it is a call into compiled code, named as
# the source spells it, such as "numpy.sort" or ".item", or else OPERATOR or UNNAMED. Its package is empty
# where it is not known.
Stack = tuple[Frame, ...]
NATIVE, OPERATOR, UNNAMED = "<native>", "operator", "call"


class Source(Struct, array_like=True):
    """A line of the user's code. A report never opens the file, which may have changed or gone."""

    file: str
    line: int
    text: str
    # The first and last line of each loop over data around it. None if that is not known.
    loops: list[tuple[int, int]] | None = None


# A sample's counter is an index into this, so it only grows at the end.
COUNTERS = (
    ("cpu", "cpu_percent"),
    ("cpu/process", "cpu_percent"),
    ("memory/process", "rss_gb"),
    ("memory/virtual", "used_gb"),
    ("memory/virtual", "available_gb"),
    ("memory/swap", "used_gb"),
    ("memory/swap", "free_gb"),
    ("disk", "read_mb_per_s"),
    ("disk", "write_mb_per_s"),
    ("network", "sent_mb_per_s"),
    ("network", "recv_mb_per_s"),
    ("memory/cuda", "allocated_gb"),
    ("memory/cuda", "reserved_gb"),
    ("gpu", "utilization_percent"),
    ("gpu", "clock_mhz"),
    # Percent of one core: on a core, and ready to run but without one. `threads` are the process's others.
    ("cpu/loop", "cpu_percent"),
    ("cpu/loop", "waiting_percent"),
    ("cpu/threads", "cpu_percent"),
    ("cpu/threads", "waiting_percent"),
    ("cpu/workers", "cpu_percent"),
    ("cpu/workers", "waiting_percent"),
    ("cpu/cores", "cpu_percent"),  # all work on the cores that the loop may use
    ("cpu/quota", "throttled_percent"),
    ("memory/workers", "private_gb"),
)


class StartUp(Struct):
    """The job's seconds before an attempt began."""

    before_profiler_s: float  # from the process's start until the Profiler was made
    before_call_s: float  # from there on
    # How much of both ordinary imports can explain. None if the process is older than the job.
    imports_s: float | None
    # The line of the script that took most of both, and how long. Only `loopprof run` sees it.
    slowest_line: Line | None = None
    slowest_line_s: float = 0.0


class Header(Struct, kw_only=True):
    """One attempt of one rank."""

    run_name: str
    host: str
    rank: int
    world_size: int
    node: str
    pid: int
    launch: str  # equal on ranks that were started together
    started: float
    resumed: bool
    machine: dict[str, Any]
    span_cost_s: float
    first_step: int = 0
    pid_space: int = 0  # containers may share a node's name, and not see each other's processes
    # For each supervisor that may restart the job, such as torchrun's agent: which of its starts this is.
    starts: dict[str, int] = {}
    has_events: bool = False  # whether the record says when each call began and ended
    title: str | None = None  # the host's own name for the run, where that does not name the folder
    collectives_in_other: bool = False  # whether the host makes ranks wait for each other in that phase
    start_up: StartUp | None = None
    peak_flops: float | None = None  # the device's, if the user gave it
    evaluated_first: bool = False  # whether the process's attempt before this one belongs to the same run
    command: str = ""  # equal in all processes that one command started; empty if that is not known


class LabelInfo(Struct, frozen=True, array_like=True):
    """Something that time is charged to. Its id is its position among those of the file."""

    kind: str  # phase, callback, marker, gap, gc, compile, step or pass
    name: str
    event: str
    phase: int

    @property
    def title(self) -> str:
        return f"{self.name} at {self.event}" if self.event else self.name

    @property
    def overlaps(self) -> bool:
        """Whether its time also counts in the phase that it interrupted."""
        return self.kind in OVERLAPPING_KINDS


class StreamInfo(Struct):
    name: str
    loader: dict[str, Any]


class SlowStep(Struct):
    """A step's whole span tree: (label, start from the step's, length), in seconds."""

    row: int
    spans: list[tuple[int, float, float]]


class Event(Struct, omit_defaults=True):
    """Something that happened at a time, in seconds from the attempt's start, and may have lasted."""

    # began, finished or failed, of a call of the user's; overhead, for our work at its start and end;
    # compile; exit, of the process; or gap, for rows that were lost. An end may have the detail `error`.
    kind: str
    time: float
    seconds: float = 0.0
    details: dict[str, Any] = {}


class MemoryReading(Struct, kw_only=True, omit_defaults=True):
    """One device's memory so far. On a GPU that is torch's allocator's, and on the host the process's."""

    device: str  # "cpu", or one such as "cuda:0"
    limit_bytes: int
    limit_kind: str  # card or fraction; on the host RAM, cgroup or address space
    capacity_bytes: int | None = None  # the GPU's own size
    # What the next two leave of the limit: the most that `reserved_bytes`, or the host's peak, can reach.
    usable_bytes: int | None = None
    # This process's, but not the allocator's: CUDA's context and NCCL. On the host, empty address space.
    outside_bytes: int | None = None
    other_processes_bytes: int | None = None
    used_bytes: int | None = None  # at this moment
    file_bytes: int | None = None  # the part of that in mapped files, which the system can take back
    peak_bytes: int | None = None
    reserved_bytes: int | None = None  # at its own peak
    # The peak before the attempt. Where `peak_bytes` is no higher, the steps may have needed less.
    earlier_peak_bytes: int | None = None
    start_bytes: int | None = None  # in use as the attempt began
    peak_stream: str | None = None
    peak_phase: str | None = None  # as seen in the start-up steps
    failed_allocations: int | None = None  # on a GPU, with those whose error the job caught
    # The rest is only for the device that the model is on. Each is the most that was seen.
    parameters_bytes: int | None = None
    trainable_bytes: int | None = None  # those of them that need a gradient
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    batch: int | None = None  # the samples in one forward pass of the first stream


class FailedAllocation(Struct, kw_only=True, omit_defaults=True):
    """The figures of an error that is a lack of memory. They are in its description, under `memory`."""

    on_gpu: bool
    asked_bytes: int | None = None
    unused_bytes: int | None = None  # reserved by torch's allocator, and not given out
    memory: MemoryReading | None = None  # at that moment
    progress: float | None = None  # the estimated share of the model's layers that had run
    is_a_killed_worker: bool = False  # which may have had another reason


class Holder(Struct, array_like=True):
    """A line whose allocations hold memory, or a `variable` that does and the line that adds to it."""

    size: int
    line: tuple[str, int, str] | None  # the file, the number and the function
    variable: str = ""


class Chunk(Struct, omit_defaults=True):
    """What is new since the last flush. The first chunk has only the header."""

    header: Header | None = None
    labels: list[LabelInfo] = field(default=[], name="accounts")
    streams: list[StreamInfo] = []
    rows: bytes = b""
    calls: bytes = b""
    device: bytes = b""
    device_calls: bytes = b""
    # Entries of the header's `machine` that were learned later, such as the GPU of a model that moved.
    machine: dict[str, Any] = {}
    samples: bytes = b""
    slow_steps: list[SlowStep] = []
    warnings: list[str] = []
    # (stream, label) of the handlers that a host has, whether or not they ever run.
    expected: list[tuple[int, int]] = []
    events: list[Event] = []
    quantity_names: list[str] = []
    quantities: bytes = b""
    packed_stacks: list[bytes] = []  # each in MessagePack, since most ranks' are never looked at
    stack_samples: bytes = b""
    worker_samples: bytes = b""
    sources: list[Source] = []


class CycleNote(Struct, kw_only=True):
    """What the run folder remembers of a cycle, in a file beside the record."""

    stream: str
    epoch: int
    rank: int
    steps: list[int]
    partial: bool
    reason: str
    path: str = ""  # relative to the run folder, if inside it
    digest: dict[str, Any] = {}
    job: str = ""  # the name under which it waited for the helper


def pack(table: np.ndarray) -> bytes:
    """Byte columns in place of records: like bytes lie together and compress better."""
    return table.view(np.uint8).reshape(len(table), table.itemsize).T.tobytes()
