"""What the report says in place of findings. It is never a bare all-clear."""

from ..analysis.report import StreamReport
from ..analysis.results import Analysis
from ..analysis.sections.not_checked import UNEXPLAINED_SHARE
from ..analysis.sections.roofline import at_the_limit
from ..analysis.streams import Stream

_MODEL = ("forward", "loss", "backward", "optimizer")
_UNWELL = {"stuck": "is stuck", "failed": "has failed", "gone": "is gone"}
_GPU_WAITS_SHARE = 0.25
_CHECKED = (
    "waits for data, slow lines and callbacks, checkpoints and evaluation, garbage collection, "
    "stalls, growth, debug modes and a lack of CPU"
)


def without_findings(analysis: Analysis, lists_checks: bool = True) -> str:
    """Says what bounds the job, and what was checked."""
    report = analysis.report
    if trace := report.get("trace"):
        return f"These traces give no finding. {at_the_limit(trace)}".rstrip()
    if analysis.dumps:
        return (
            "No rank waits in an unfinished collective. The job may still hang outside of one, which "
            "`loopprof status` would show."
        )
    if analysis.snapshot:
        return "No finding: the snapshot does not end in an allocation that failed."
    if report.get("damage"):
        return "The record is incomplete. What could be read gives no finding, but the rest was not checked."
    if not any(stream["steps"] for stream in report["streams"].values()):
        return "No finding, as no step has been timed."
    if (run := report["run"]) and (device := run["machine"].get("untimed_device")):
        return f"That is no all-clear: work on {device.upper()} cannot be timed, and was not checked."
    longest = max(analysis.streams, key=lambda stream: stream.steady_s)
    section = report["streams"][longest.name]
    bound = f"{_bound(longest, section)} {at_the_limit(section)}".rstrip()
    if run and len(run["ranks"]) < run["world_size"]:
        return f"No finding on the ranks that were read. The others were not checked. {bound}"
    if report.get("error"):
        return f"The steps before the job's error give no finding. {bound}"
    if unwell := _UNWELL.get(report.get("state") or ""):
        return f"The job {unwell}, and its timed steps do not say why. {bound}"
    but = ', except as listed under "Not checked"' if report.get("not_checked") else ""
    return f"No finding. {bound}" + f" The run was checked for {_CHECKED}{but}." * lists_checks


def _bound(stream: Stream, section: StreamReport) -> str:
    name, seconds = stream.name, stream.steady_phases
    whole_s = sum(seconds.values()) or 1.0
    shares = {phase: seconds[phase] / whole_s for phase in sorted(seconds, key=lambda phase: -seconds[phase])}
    if stream.is_rollout:
        return "Rollouts take most of the time. They make the training's data, so they are no fault."
    if shares.get("other", 0) >= UNEXPLAINED_SHARE:
        return f"That is no all-clear: {shares['other']:.0%} of {name} is in no phase, and was not explained."
    if (roofline := section.get("roofline")) and (roofline["shares"] or {}).get(
        "rest", 0
    ) >= _GPU_WAITS_SHARE:
        return (
            f"That is no all-clear: the GPU does not compute for much of {name}. The profiler may cause "
            "part of that, since a trace slows all later launches. To tell, run with trace_streams=[]."
        )
    largest = " and ".join(f"{phase} ({share:.0%})" for phase, share in list(shares.items())[:2])
    if sum(shares.get(phase, 0) for phase in _MODEL) > 0.5:
        return f"The model's own work bounds the job: a usual step of {name} spends most on {largest}."
    return f"Most of {name} is not the model's own work: a usual step spends most on {largest}."
