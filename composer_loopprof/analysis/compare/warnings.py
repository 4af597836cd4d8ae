"""What makes a comparison less sure than its verdicts sound."""

from collections.abc import Iterator, Sequence

from ...phases import SLOWDOWN_AFTER_TRACING
from ...text import counted, size
from ..findings.memory import LEAST_GROWTH_GB
from ..patterns import LEAST_SINGLE_S
from ..results import Analysis
from ..streams import Stream
from .ranks import TRACE
from .series import LEAST_STEPS, Change, judged, work_of
from .steps import unsplit_side

_UNEXPLAINED = 1.25
_MORE_MEMORY = 1.25


def run_warnings(a: dict[str, Stream], b: dict[str, Stream], compared: dict[str, Change]) -> Iterator[str]:
    first, second = (next(iter(side.values())).record.header for side in (a, b))
    for key, label in (("gpu", "GPU"), ("cpu", "CPU"), ("cores", "cores")):
        yield from _differs(f"hardware ({label})", first.machine.get(key), second.machine.get(key))
    yield from _differs("world size", first.world_size, second.world_size)
    for name in compared:
        yield from _differs(
            f"batch size of {name}", *(side[name].loader.get("batch_size") for side in (a, b))
        )
    for label, side in (("A", a), ("B", b)):
        for name, stream in side.items():
            steps = int(stream.is_usual.sum())
            if name not in compared:
                yield f"Only {label} has the stream {name}."
            elif steps < LEAST_STEPS:
                yield f"{label} has {counted(steps, 'step')} of {name} to judge the noise by."
            elif stream.is_traced[stream.is_usual].any():
                yield f"{label} has only traced steps of {name}, which torch.profiler slows."
            elif stream.after_tracing_share is None:
                yield (
                    f"{label} was traced before its usual steps of {name}. If the host sets the pace, "
                    f"tracing kernels slows them by about {SLOWDOWN_AFTER_TRACING:.0%}."
                )
    for name, stream_change in compared.items():
        if load := stream_change["load"]:
            waits = " and ".join(
                f"{load[s.lower()]:.0%} of the time in {s}" for s in "AB" if load[s.lower()] is not None
            )
            yield (
                f"The machine was under load: {name} waited for a core for {waits}. Make both runs on a "
                "free machine."
            )
        if unsplit := unsplit_side(stream_change["phases"]):
            yield f"In {unsplit}, the steps of {name} are not split into phases, so those do not compare."
    yield from _more_memory(a, b)
    yield from _beyond_steps(a, b, compared)


def trace_warnings(sides: Sequence[Analysis], compared: Change) -> Iterator[str]:
    details = [side.digests[TRACE].gpu_detail for side in sides]
    yield from _differs("hardware (GPU)", *(detail and detail.device_name for detail in details))
    yield from _differs("the number of ranks", *(len(side.report["trace"]["ranks"]) for side in sides))
    for label, side in zip("AB", sides, strict=True):
        yield from (f"{label}: {warning}" for warning in side.report["warnings"])
        if (steps := compared[f"{label.lower()}_steps"]) < LEAST_STEPS:
            yield f"{label} has {counted(steps, 'step')} to judge the noise by."


def _differs(what: str, a: object, b: object) -> Iterator[str]:
    if a != b:
        yield f"The runs differ in {what}: {a or 'none'} in A, {b or 'none'} in B."


def _more_memory(a: dict[str, Stream], b: dict[str, Stream]) -> Iterator[str]:
    """Goes by each process's lowest reading, since a trace in either run adds to the later ones."""
    readings = [next(iter(side.values())).counter("memory/process", "rss_gb")["value"] for side in (a, b)]
    before, after = (float(own.min()) if len(own) else 0.0 for own in readings)
    if before and after > max(_MORE_MEMORY * before, before + LEAST_GROWTH_GB):
        in_a, in_b = size(before * 1e9), size(after * 1e9)
        yield f"B's process holds {in_b} of memory, and A's {in_a}. That fails no gate."


def _beyond_steps(a: dict[str, Stream], b: dict[str, Stream], compared: dict[str, Change]) -> Iterator[str]:
    """Warns if B is longer than A, and than its steps explain, as with stalls or more evaluations."""
    name = "train" if "train" in compared else next(iter(compared))
    main = compared[name]
    units = [side[name].step_count * work for side, work in zip((a, b), work_of(main), strict=True)]
    before, after = (
        sum(s.steady_s for s in side.values()) / n for side, n in zip((a, b), units, strict=True)
    )
    explained = before * (1 + judged(main)["change"])
    if after > max(before, _UNEXPLAINED * explained) and (after - explained) * units[1] >= LEAST_SINGLE_S:
        unit = main["work"]["unit"] if main["work"] else "step"
        yield (
            f"As a whole, B takes {after / before - 1:+.0%} for each {unit} of {name}. Its usual steps "
            "do not show that: see `loopprof report` on B for stalls or evaluations."
        )
