"""Whether one run could have shown a finding of the other. If not, that is neither gone nor new."""

import numpy as np

from ...store.schema import HOST_PACED
from ...text import counted
from ..cpu import cpu_use
from ..findings.base import LEAST_S, Finding
from ..findings.code import LEAST_SAMPLES, LONG_SAMPLES_S
from ..lifetime import accounts_of
from ..results import Analysis
from ..sections.kernel_rules import unchecked_in
from ..sections.throughput import padding_share
from ..streams import Stream
from .ranks import TRACE, paces_of
from .series import LEAST_STEPS

_FROM_KERNELS = ("host_sync", "slow_copies", "exposed_communication", "autotuning", "gpu_idle")
_FROM_SAMPLES = ("slow_code", "small_operators", "unfused_optimizer")
# These build up over a run, so the other one must be almost as long.
_BUILD_UP, _ALMOST = ("slowdown", "memory_growth", "recompiles"), 0.75
# A rule sees a pattern in this many stalls or pauses.
_REPEATS = 3
# A run that just reaches a rule's threshold misses it half of the time.
_MARGIN = 2


def why_not_checked(finding: Finding, own: Analysis, other: Analysis) -> str | None:
    """Gives the reason as the end of a sentence such as "B has no trace", or None if `other` was checked."""
    if other.traces:
        return (
            _lacks_ranks(finding, other, TRACE)
            or _lacks_kernels(finding, own, other, TRACE)
            or _lacks_loader(finding, other)
        )
    if not finding.stream or finding.is_fatal:
        return _about_the_job(finding, own, other)
    if finding.kind == "slow_eval":
        return _trains_too_briefly(own, other)
    name = finding.stream.name
    stream = stream_of(other, name)
    if not stream or not stream.steady_s:
        return f"has no steps of {name}"
    return (
        _is_too_short(finding, finding.stream, stream)
        or _lacks_ranks(finding, other, name)
        or _lacks_kernels(finding, own, other, name)
        or _lacks_samples(finding, finding.stream, stream)
        or _lacks_readings(finding, finding.stream, stream, other)
    )


def stream_of(analysis: Analysis, name: str) -> Stream | None:
    return next((stream for stream in analysis.streams if stream.name == name), None)


def _about_the_job(finding: Finding, own: Analysis, other: Analysis) -> str | None:
    own_steps, steps = (sum(stream.step_count for stream in side.streams) for side in (own, other))
    if not steps:
        return "has no steps"
    if finding.is_fatal and steps <= own_steps:
        return f"ends after {counted(steps, 'step')}, so it got no further"
    accounts = accounts_of(other.streams)
    if finding.kind == "slow_start" and all(one.start_up.imports_s is None for one in accounts):
        return "has no timings of its start"
    return "was never restarted" if finding.kind == "lost_work" and len(accounts) < 2 else None


def _trains_too_briefly(own: Analysis, other: Analysis) -> str | None:
    """Fewer steps of evaluation are the cure for a slow one, so this goes by the steps of training."""
    own_steps, steps = (sum(s.step_count for s in side.streams if s.trains) for side in (own, other))
    if steps >= _ALMOST * own_steps:
        return None
    return f"has {counted(steps, 'step')} of training, and the other run has {own_steps:,}"


def _is_too_short(finding: Finding, own: Stream, other: Stream) -> str | None:
    if finding.kind == "epoch_start_stall":
        return None if other.is_first.sum() > len(other.attempts()) else f"has only one epoch of {other.name}"
    if other.step_count >= (needed := min(own.step_count, _steps_needed(finding, own))):
        return None
    return f"has {counted(other.step_count, 'step')} of {other.name}, and it takes {needed:,} to show"


def _steps_needed(finding: Finding, stream: Stream) -> int:
    """Gives the steps after which the finding's own run had shown it."""
    claim, needed = finding.claim, LEAST_STEPS
    if claim.seconds:
        needed = max(needed, int(_MARGIN * LEAST_S * stream.step_count / claim.seconds) + 1)
    if finding.kind in _BUILD_UP or (finding.kind == "stalls" and not claim.part):
        return max(needed, int(_ALMOST * stream.step_count))
    if claim.seconds and (cost := claim.part):
        extra = np.where(stream.is_start_up, 0, cost.seconds - np.median(cost.usual) * stream.is_step)
        rows = np.flatnonzero(extra > claim.seconds / stream.step_count)
        if 2 * extra[rows].sum() > claim.seconds:  # it comes only now and then
            needed = max(needed, int(stream.is_step[: rows[:_REPEATS][-1] + 1].sum()))
    return needed


def _lacks_ranks(finding: Finding, other: Analysis, name: str) -> str | None:
    if finding.kind != "straggler":
        return None
    paces = paces_of(other, name)
    if not paces or (finding.rank is not None and finding.rank not in paces):
        return f"has no steps of rank {finding.rank}" if paces else "has steps of only one rank"
    # One that the timings show is spread over this rank's phases.
    if not finding.claim.spread and not other.report.get("collectives"):
        return "has no collectives that were traced on two ranks"
    return None


def _lacks_loader(finding: Finding, other: Analysis) -> str | None:
    has_loader = other.digests[TRACE].loader
    return "has no DataLoader in its traces" if finding.kind == "input_bound" and not has_loader else None


def _lacks_kernels(finding: Finding, own: Analysis, other: Analysis, name: str) -> str | None:
    ours, theirs = own.digests[name], other.digests[name]
    if not ours.gpu or not (finding.claim.operators or finding.kind in _FROM_KERNELS):
        return None
    if theirs.lacks_many_kernels:
        return "has a trace that lacks many of its kernels"
    if not theirs.gpu:
        stream = stream_of(other, name)
        is_told_by_clock = finding.kind == "gpu_idle" and stream and stream.quantity(HOST_PACED) is not None
        return None if is_told_by_clock else "has no traced kernels"
    # Rules on a busy GPU need operators and their shapes, which the report says it lacks.
    ours_lacks, theirs_lacks = ([*unchecked_in(one, is_run=not own.traces)][:1] for one in (ours, theirs))
    if finding.claim.operators and theirs_lacks and theirs_lacks != ours_lacks:
        return 'has a trace that does not tell what its kernels work on; see "Not checked" in its report'
    return None


def _lacks_samples(finding: Finding, own: Stream, other: Stream) -> str | None:
    claim = finding.claim
    if finding.kind not in _FROM_SAMPLES or claim.operators or not len(own.stacks) or not claim.part:
        return None
    expected_s = (claim.seconds or 0.0) / own.step_count * other.step_count
    phase_s = other.steady_part_s(other.host.phase(claim.part.phase))
    if (
        _MARGIN * phase_s < expected_s
        and own.host.phase("forward").any() == other.host.phase("forward").any()
    ):
        return None  # the whole phase is too short to hold it
    if not (count := len(other.stacks.in_rows(other.is_usual))):
        return "has no stack samples"
    expected = count * expected_s / max(other.steady_s, expected_s)
    is_enough = expected >= _MARGIN * LEAST_SAMPLES or expected_s >= _MARGIN * LONG_SAMPLES_S
    return None if is_enough else f"has only {counted(count, 'stack sample')}"


def _lacks_readings(finding: Finding, own: Stream, other: Stream, side: Analysis) -> str | None:
    kind = finding.kind
    if "untimed_device" in other.record.header.machine.keys() - own.record.header.machine.keys():
        return "ran on a device that cannot be timed"
    if kind == "cpu_starved" and cpu_use(other) is None:
        return "has too few readings of the CPU"
    if kind == "memory_growth" and len(other.counter("memory/process", "rss_gb")) < LEAST_STEPS:
        return "has too few readings of its memory"
    if kind == "padding" and padding_share(other) is None:
        return "has no attention masks that could be read"
    if kind == "debug_mode" and not len(other.rows_with("graph_nodes")):
        return "has no record of its debug modes"
    if kind == "gpu_idle" and not other.is_on_device and not side.digests[other.name].gpu:
        return "has no timings of a GPU"
    if kind == "full_precision" and not side.digests[other.name].steps:
        return "has no trace"
    return None
