"""The report's types. It is plain data that every view renders, and docs/report.md describes each key."""

from typing import Any, TypedDict

from ..traces.gpu import GpuTotals

REPORT_FORMAT = 1


class Stats(TypedDict):
    count: int
    total_s: float
    mean_s: float | None
    std_s: float | None
    min_s: float | None
    min_step: int | None
    max_s: float | None
    max_step: int | None
    p50_s: float | None
    p95_s: float | None
    p99_s: float | None


class DeviceStats(Stats, total=False):
    share: float  # of the stream's device time


class TimedRow(Stats, total=False):
    """The host's times, and the GPU's where it was timed."""

    device: DeviceStats


class PhaseRow(TimedRow, total=False):
    share: float
    between_steps_s: float


class CallRow(TimedRow, total=False):
    """The calls of a callback, a marker or the like. Only a callback has an event and a phase."""

    name: str
    event: str
    phase: str


class Where(TypedDict):
    """A line of the user's code."""

    file: str
    line: int
    function: str


class SlowStepRow(TypedDict):
    step: int
    epoch: int
    seconds: float
    device_s: float | None
    cause: str
    where: Where | None  # the line that made it slow, if the stack samples tell
    traced: bool
    start_up: bool


class WorkRow(TypedDict):
    name: str
    phase: str | None
    count: int
    self_s: float


class KernelRow(WorkRow):
    """The operator and the module are those that launched most of its time."""

    short_name: str
    operator: str | None
    module: str | None


class ModuleRow(TypedDict):
    """One module in a traced step, with its children. The model itself has the empty name."""

    name: str
    type: str
    forward_s: float
    backward_s: float
    flops: float | None


class Throughput(TypedDict):
    samples_per_s: float | None
    tokens_per_s: float | None
    generated_tokens_per_s: float | None
    padding_share: float | None
    flops_per_step: float | None
    flops_per_s: float | None
    mfu: float | None


class HotLine(TypedDict):
    """A line that stack samples found. A worker's seconds are those that the loop waited for it."""

    phase: str
    process: str  # loop or worker
    file: str
    line: int
    function: str
    source: str | None
    calls: str | None  # the library call beneath it
    seconds: float
    waiting_s: float | None  # the part of `seconds` in which it did not compute
    samples: int  # how many `seconds` rests on


class RateRow(TypedDict):
    """The calls of one operator with inputs of one shape."""

    name: str
    shapes: str
    count: int
    seconds: float
    flops_per_s: float


class FlopCount(TypedDict):
    uncounted_share: float  # of the operators' time, which has no formula
    rates: list[RateRow]


class RooflineRow(TypedDict):
    """An operator's or a module's work on the GPU in all traced steps."""

    name: str
    count: int
    seconds: float
    share: float
    flops_per_s: float | None
    limit: str | None  # compute or memory
    nearness: float | None  # the least time at the card's limits, as a share of the time taken


class Roofline(TypedDict):
    card: str | None
    not_checked: str | None  # why the rest is empty
    # Of a step: near the limit of `compute` or of `memory`, `far` from both, `unknown`, and the `rest`.
    shares: dict[str, float] | None
    operators: list[RooflineRow]
    modules: list[RooflineRow]


class StreamReport(TypedDict, total=False):
    """A stream's part of the report. Plain traces have only the first four keys and the traced work."""

    path: str
    rank: int
    ranks: list[int]
    steps: int
    step_definition: str  # what `loopprof run` took for a step
    traced_steps: int
    wall_s: float
    step_s: float | None  # the step time that every view shows
    step: TimedRow
    phases: dict[str, PhaseRow]
    callbacks: list[CallRow]
    markers: list[CallRow]
    between_events: list[CallRow]
    garbage_collection: CallRow | None
    loader: dict[str, Any]
    data_wait: dict[str, float]
    slowest_steps: list[SlowStepRow]
    hot_lines: list[HotLine]
    throughput: Throughput
    modules: list[ModuleRow]
    flop_count: FlopCount
    roofline: Roofline
    operators: list[WorkRow]
    kernels: list[KernelRow]
    gpu: GpuTotals | None


class CollectiveRow(TypedDict):
    name: str
    count: int
    transfer_s: float
    wait_s: float
    last_rank: int


class Fix(TypedDict):
    """A change as data, such as {"id": "num_workers", "value": 4}."""

    id: str
    value: bool | int | str


class FindingRow(TypedDict):
    kind: str
    stream: str | None
    subject: str
    rank: int | None
    seconds: float
    evidence: str
    advice: str
    fix: Fix | None
    where: Where | None
    module: str | None
    expected_step_s: float | None


class ErrorRow(TypedDict):
    """What ended a job. One that came after the loop has no stream, step or phase."""

    type: str | None
    stream: str | None
    step: int | None
    phase: str | None
    where: Where | None
    module: str | None


class MemorySource(TypedDict):
    """What one module holds at the peak from one line. The model itself has the empty name."""

    bytes: int
    module: str | None
    where: Where | None


class MemoryRow(TypedDict):
    """The peak of the tensors on the job's device. The parts add up to it."""

    device: str
    limit_bytes: int | None
    peak_bytes: int
    reserved_bytes: int | None
    phase: str | None
    batch: int | None
    largest_batch: int | None
    parts: dict[str, int]  # parameters, gradients, optimizer, activations and other
    sources: list[MemorySource]


class HangRow(TypedDict):
    """What a job waits for. One whose ranks wait for no other has neither collective nor group."""

    collective: str | None
    group: str | None
    missing_ranks: list[int]


class RunName(TypedDict):
    number: int
    name: str
    started: str


class RunFacts(RunName):
    folder: str
    host: str
    rank: int
    ranks: list[int]
    world_size: int
    attempts: int
    machine: dict[str, Any]


class TraceRow(TypedDict):
    path: str
    stream: str
    rank: int
    steps: list[int]
    partial: bool
    reason: str


class Overhead(TypedDict):
    total_s: float
    share: float | None
    saving_s: float
    traced_steps_s: float | None
    after_tracing_s: float | None
    start_and_end_s: float | None
    timing_s: float
    sampling_s: float | None
    slower_after_cycle: float | None


class CompileRow(TypedDict):
    stream: str
    step: int
    seconds: float
    reason: str


class Lifetime(TypedDict):
    """From the first process's start to the last one's end. The parts add up to `wall_s`."""

    wall_s: float
    goodput: float
    # start_up, compile, steps, repeated, evaluation, checkpoint, downtime and other
    parts: dict[str, float]


class Report(TypedDict, total=False):
    """Every report has the keys of `empty_report`, and sections add the rest."""

    format: int
    run: RunFacts | None
    state: str | None  # running, stuck, finished, failed or gone
    error: ErrorRow | None
    hang: HangRow | None
    streams: dict[str, StreamReport]
    findings: list[FindingRow]
    traces: list[TraceRow]
    warnings: list[str]
    other_runs: list[RunName]
    overhead: Overhead
    compiles: list[CompileRow] | None
    lifetime: Lifetime | None
    memory: MemoryRow | None
    damage: list[str]
    not_checked: list[str]
    trace: StreamReport
    collectives: list[CollectiveRow] | None


def empty_report(warnings: list[str]) -> Report:
    return Report(format=REPORT_FORMAT, run=None, streams={}, findings=[], traces=[], warnings=warnings)


def streams_in(report: Report) -> list[tuple[str | None, StreamReport]]:
    """Gives each stream with its name. Plain traces count as one stream, which has none."""
    return [(None, report["trace"])] if "trace" in report else [*report["streams"].items()]
