"""What limits a job on a GPU: the data, the host, the kernels or memory.

A step is divided with the findings' own figures, so the two never disagree.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ..text import duration
from .after_tracing import estimated_s
from .findings.base import Context, Finding
from .findings.gpu.idle import IDLE_SHARE
from .findings.gpu.traced import Traced, traced_gpus
from .findings.gpu.untraced import untraced_idle
from .streams import Stream

# Each part of a step, with the side that it counts for. `profiler` and `untraced` count for none.
SIDES = {
    "kernels": "kernels",
    "communication": "communication",
    "copies": "copies",
    **dict.fromkeys(("data", "epoch_start"), "data"),
    **dict.fromkeys(("host_sync", "launch", "host_code", "host", "pauses"), "host"),
    "other": "unexplained",
}
# By side: the headline, and what the GPU does meanwhile.
_WORDS = {
    "kernels": ("The kernels are the limit", "computes"),
    "communication": ("Communication is the limit", "only communicates"),
    "copies": ("Copies are the limit", "only copies"),
    "data": ("The data is the limit", "waits for data"),
    "host": ("The host is the limit", "waits for the host"),
    "unexplained": ("The GPU is idle, and the trace does not tell why", "is idle without a known cause"),
}
_UNKNOWN = "The limit is not known"


@dataclass(frozen=True)
class Limit:
    """One stream's verdict.

    Attributes:
        name: memory, a value of `SIDES`, or None if it is not known.
        headline: A sentence without its end, such as "The host is the limit".
        evidence: Whole sentences.
        parts: The seconds of a step, by the keys of `SIDES`. For a trace without steps, of all of it.
        working_s: The time in a typical step in which the GPU works, if kernels were traced.
        idle_s: The rest of that step.
    """

    name: str | None
    headline: str
    evidence: str
    parts: dict[str, float] = field(default_factory=dict)
    working_s: float | None = None
    idle_s: float | None = None

    @property
    def sides(self) -> dict[str, float]:
        return _by_side(self.parts)


def limits_of(context: Context, findings: list[Finding]) -> dict[str, Limit]:
    """Gives the limit of each stream that ran on a GPU, the longest first.

    That of plain traces is under "trace". A job that ran out of memory before it had any has one under "".
    """
    traced = {one.stream: one for one in traced_gpus(context)}
    limits = {"trace": _of_traces(traced[None], findings)} if None in traced else {}
    for stream in sorted(context.streams, key=lambda stream: -stream.steady_s):
        if stream in traced:
            limits[stream.name] = _of_traces(traced[stream], findings)
        elif stream.is_on_device:
            limits[stream.name] = _without_traces(stream, context)
    if not any(finding.kind == "out_of_memory" for finding in findings):
        return limits
    memory = Limit("memory", "Memory is the limit", "The job ran out of memory.")
    return {
        name: replace(memory, parts=one.parts, working_s=one.working_s, idle_s=one.idle_s)
        for name, one in (limits or {"": memory}).items()
    }


def _of_traces(traced: Traced, findings: list[Finding]) -> Limit:
    steps, detail = traced.digest.steps or 1, traced.detail
    seconds = {
        "kernels": traced.working_s - detail.own_exposed_communication_s - detail.exposed_copying_s,
        "communication": traced.communicating_s,
        "copies": detail.exposed_copying_s,
        **({} if traced.stream else traced.idle_causes),
    }
    parts = {part: max(0.0, time) / steps for part, time in seconds.items()}
    if stream := traced.stream:
        parts |= _idle_parts(traced, stream, findings)
        rest_s = max(0.0, stream.step_s - sum(parts.values()))
        parts["profiler"] = min(rest_s, estimated_s(stream, traced.context.digests))
        parts["pauses"] = rest_s - parts["profiler"]
    limit = _verdict(parts, "a step of" if traced.digest.steps else "the trace's")
    if traced.digest.is_mostly_start_up:
        limit = Limit(None, _UNKNOWN, "Most of the trace is start-up.", parts)
    return replace(limit, working_s=traced.working_s / steps, idle_s=max(0.0, traced.idle_s) / steps)


def _idle_parts(traced: Traced, stream: Stream, findings: list[Finding]) -> dict[str, float]:
    """Divides an untraced step's idle time. The timings tell the data's part, and the traces the others."""
    steps = traced.digest.steps
    parts, typical_s = _data_parts(stream, traced.context)
    for finding in findings:
        # Queued work covers this wait, and the GPU runs dry later in the step.
        if (finding.kind, finding.stream, finding.claim.part) == ("input_bound", stream, None):
            parts["data"] = typical_s = (finding.claim.seconds or 0.0) / stream.step_count
    left_s = max(0.0, traced.idle_s / steps - typical_s)
    parts["host_sync"] = float(np.clip(traced.lost_to_syncs_s / steps, 0, left_s))
    causes = {cause: traced.idle_causes[cause] for cause in ("launch", "host_code", "other")}
    scale = (left_s - parts["host_sync"]) / (sum(causes.values()) or 1.0)
    return parts | {cause: scale * time for cause, time in causes.items()}


def _data_parts(stream: Stream, context: Context) -> tuple[dict[str, float], float]:
    """Gives the mean waits for data, and the wait of a typical step."""
    costs = {cost.kind: cost for cost in context.parts_of(stream) if cost.phase == "data"}
    if "phase" in costs:
        waits = costs["phase"].usual
    else:  # it is too small to be a part
        waits = np.minimum(stream.times.phase("data"), stream.host.phase("data"))[stream.is_usual]
    starts_s = costs["epoch_start"].measured_s / stream.step_count if "epoch_start" in costs else 0.0
    return {"data": float(waits.mean()), "epoch_start": starts_s}, float(np.median(waits))


def _without_traces(stream: Stream, context: Context) -> Limit:
    """The device clock shows a wait for data, and a queue that stays empty. It does not show a busy GPU."""
    parts, _ = _data_parts(stream, context)
    if idle := untraced_idle(stream, context):
        parts["host"] = max(0.0, (idle.seconds or 0.0) / stream.step_count - sum(parts.values()))
    parts["untraced"] = max(0.0, stream.step_s - sum(parts.values()))
    limit = _verdict(parts, "a step of")
    if limit.name == "kernels":
        return Limit(None, _UNKNOWN, "No trace has its kernels, so the GPU's work was not measured.", parts)
    return replace(limit, evidence=f"{limit.evidence} That is an estimate, as no trace has its kernels.")


def _verdict(parts: dict[str, float], whole: str) -> Limit:
    """Faster kernels gain little while the GPU often waits, so the largest wait is then the limit."""
    sides, whole_s = _by_side(parts), sum(parts.values())
    waits = {side: seconds for side, seconds in sides.items() if side != "kernels"}
    is_waiting = sum(waits.values()) >= IDLE_SHARE * (whole_s - parts.get("profiler", 0.0))
    name = max(waits, key=waits.__getitem__) if is_waiting else "kernels"
    headline, verb = _WORDS[name]
    evidence = f"The GPU {verb} for {duration(sides.get(name, 0.0))} of {whole} {duration(whole_s)}."
    return Limit(name, headline, evidence, parts)


def _by_side(parts: dict[str, float]) -> dict[str, float]:
    sides: dict[str, float] = {}
    for part in filter(SIDES.__contains__, parts):
        sides[SIDES[part]] = sides.get(SIDES[part], 0.0) + parts[part]
    return sides
