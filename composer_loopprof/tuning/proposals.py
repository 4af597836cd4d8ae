"""Which fixes a profile suggests, what they should gain, and how the user would write them."""

from collections.abc import Iterator
from typing import NamedTuple

from ..analysis.report import FindingRow, Fix
from ..auto.short.fixes import change_for
from ..views.tuning import name_of
from .jobs import Profile

# What takes this much of a step is worth a try, even if no finding says so.
_MOST, _MUCH = 0.5, 0.25


class Proposal(NamedTuple):
    fix: Fix
    # The share of the step that its finding expects to go; None if there is no prediction.
    saves: float | None = None


def proposals(profile: Profile, changes_rounding: bool) -> list[Proposal]:
    """Gives the findings' fixes that need no edit, and then the values beside those that may do better."""
    found = [
        Proposal(row["fix"], _saves(row, profile))
        for row in profile.report["findings"]
        if row["fix"] and _can_be_tried(row, profile)
    ]
    chosen: list[Proposal] = []
    for one in (*found, *map(Proposal, _others(profile, [one.fix for one in found]))):
        is_allowed = changes_rounding or not change_for(one.fix).changes_rounding
        if is_allowed and all(one.fix != other.fix for other in chosen):
            chosen.append(one)
    return chosen


def not_tried(profile: Profile, changes_rounding: bool) -> Iterator[str]:
    """Says of each finding that gets no trial why."""
    for row in profile.report["findings"]:
        if not _can_be_tried(row, profile):
            yield f"{row['evidence']} {row['advice']}"
        elif row["fix"] and change_for(row["fix"]).changes_rounding and not changes_rounding:
            yield f"{row['evidence']} Add --change-rounding to try {name_of([row['fix']])}."


def _saves(row: FindingRow, profile: Profile) -> float | None:
    if row["expected_step_s"] is None:
        return None
    stream, fix = profile.stream, row["fix"]
    step_left = row["expected_step_s"] / stream.step_s
    if fix and fix["id"] == "num_workers":
        # The finding may also count on cheaper samples, but workers alone only share the loading.
        loading_steps = stream.loader.get("num_workers") or _shares(profile).get("data", 0)
        step_left = max(step_left, loading_steps / int(fix["value"]))
    return 1 - step_left


def _shares(profile: Profile) -> dict[str, float]:
    stream = profile.stream
    return {phase: seconds / stream.steady_s for phase, seconds in stream.steady_phases.items()}


def _is_on_gpu(profile: Profile) -> bool:
    return bool(profile.stream.record.header.machine.get("gpu"))


def _can_be_tried(row: FindingRow, profile: Profile) -> bool:
    if row["fix"] == Fix(id="precision", value="fp32") and _is_on_gpu(profile):
        return False  # there it is about float64, which is in the script's own tensors
    return bool(row["fix"] and change_for(row["fix"]) and row["stream"] in (None, profile.stream.name))


def _others(profile: Profile, found: list[Fix]) -> Iterator[Fix]:
    stream, findings, shares = profile.stream, profile.report["findings"], _shares(profile)
    ids = {fix["id"] for fix in found}
    # The finding leaves a core to the loop. A loop that mostly waits does not need one.
    workers = max([stream.loader.get("num_workers", stream.cores), *_values(found, "num_workers")])
    waits = any(row["kind"] == "input_bound" and row["stream"] == stream.name for row in findings)
    if (
        waits
        and workers == stream.cores - 1
        and shares.get("data", 0) > (_MOST if "num_workers" in ids else 0)
    ):
        yield Fix(id="num_workers", value=stream.cores)
    gpu = profile.report["streams"][stream.name].get("gpu")
    convolutions_s = gpu.get("kernel_classes", {}).get("convolution", 0) if gpu else 0
    if gpu and convolutions_s > _MUCH * gpu["kernel_s"] and not profile.rank.cudnn_benchmark:
        yield Fix(id="cudnn_benchmark", value=True)
    if "bf16" in _values(found, "precision"):
        yield Fix(id="precision", value="tf32")
    # Only a GPU's trace tells what these two would save.
    if not _is_on_gpu(profile) and shares.get("forward", 0) + shares.get("backward", 0) > _MOST:
        if "bfloat16" not in stream.record.header.machine.get("cpu_lacks", ()):
            yield Fix(id="precision", value="bf16")
        yield Fix(id="compile", value="default")


def _values(fixes: list[Fix], fix_id: str) -> list[bool | int | str]:
    return [fix["value"] for fix in fixes if fix["id"] == fix_id]


def lines_for(fixes: list[Fix], profile: Profile) -> list[str]:
    """Gives the lines to write, in the words of the job's trainer."""
    lines = []
    for fix in fixes:
        change, trainer = change_for(fix), profile.stream.trainer
        if (trainer, fix["value"]) == ("composer", "bf16") and not _is_on_gpu(profile):
            trainer = "plain"  # Composer refuses its own setting on a CPU
        lines.append(change.in_trainer.get(trainer, change.line).format(fix["value"]))
    return lines
