"""Whether a run can stand for its job in a comparison."""

from ..results import Analysis

_STATES = {"failed": "was cut short", "gone": "was killed in mid-run", "stuck": "is stuck"}


def flaws_of(analysis: Analysis) -> list[str]:
    """Gives the reasons against it, each as the end of a sentence such as "B was cut short"."""
    report, flaws = analysis.report, []
    if (error := report.get("error")) and error["type"] not in (None, "SystemExit"):
        flaws.append(f"crashed with {error['type']}")
    elif state := _STATES.get(report.get("state") or ""):
        flaws.append(state)
    elif error:
        flaws.append("ended with an error")
    elif report.get("state") is None and not all(
        one.record.attempts[-1].has_finished for one in analysis.streams
    ):
        # A copy from remote storage has no state, so its record must tell.
        flaws.append("has a record that breaks off")
    if report.get("damage"):
        flaws.append("is damaged")
    if (run := report["run"]) and len(run["ranks"]) < run["world_size"]:
        flaws.append("lacks the records of some ranks")
    return flaws
