"""What the report says in place of findings. It is never a bare all-clear."""

from ..analysis.report import Report
from ..analysis.sections.not_checked import UNEXPLAINED_SHARE

_MODEL = ("forward", "loss", "backward", "optimizer")
_UNWELL = {"stuck": "is stuck", "failed": "has failed", "gone": "is gone"}
_CHECKED = (
    "waits for data, slow lines and callbacks, checkpoints and evaluation, garbage collection, "
    "stalls, growth, debug modes and a lack of CPU"
)


def without_findings(report: Report) -> str:
    """Says what bounds the job, and what was checked."""
    if report.get("damage"):
        return "The record is incomplete. What could be read gives no finding, but the rest was not checked."
    if not any(stream["steps"] for stream in report["streams"].values()):
        return "No finding, as no step has been timed."
    if (run := report["run"]) and (device := run["machine"].get("untimed_device")):
        return f"That is no all-clear: work on {device.upper()} cannot be timed, and was not checked."
    if run and len(run["ranks"]) < run["world_size"]:
        return f"No finding on the ranks that have a record. The others were not checked. {_bound(report)}"
    if unwell := _UNWELL.get(report.get("state") or ""):
        return f"The job {unwell}, and its timed steps do not say why. {_bound(report)}"
    but = ', except as listed under "Not checked"' if report.get("not_checked") else ""
    return f"No finding. {_bound(report)} It was checked for {_CHECKED}{but}."


def _bound(report: Report) -> str:
    name, stream = max(report["streams"].items(), key=lambda item: item[1]["wall_s"])
    # A host that runs ahead of its GPU waits for it in whichever phase comes next.
    seconds = {phase: row.get("device", row)["total_s"] for phase, row in stream["phases"].items()}
    whole_s = sum(seconds.values()) or 1.0
    shares = {phase: seconds[phase] / whole_s for phase in sorted(seconds, key=lambda phase: -seconds[phase])}
    if shares.get("other", 0) >= UNEXPLAINED_SHARE:
        return f"That is no all-clear: {shares['other']:.0%} of {name} is in no phase, and was not explained."
    largest = " and ".join(f"{phase} ({share:.0%})" for phase, share in list(shares.items())[:2])
    if sum(shares.get(phase, 0) for phase in _MODEL) > 0.5:
        return f"The model's own work bounds the job: {name} spends most on {largest}."
    return f"Most of {name} is not the model's own work: it spends most on {largest}."
