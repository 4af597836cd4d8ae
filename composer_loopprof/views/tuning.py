"""What `loopprof tune` found, as text."""

import shlex

from ..analysis.report import Fix
from ..analysis.trials import TrialRow, Tuning
from ..text import duration, printable
from .tables import join_sections, notices, paragraph, seconds, table

_LISTED = 3
# A shorter start-up is lost in the noise of one.
_NOTABLE_START_UP_S = 0.5


def name_of(fixes: list[Fix]) -> str:
    return " + ".join(map(_name, fixes))


def _name(fix: Fix) -> str:
    if fix["id"] == "turn_off":
        return f"no {fix['value']}"
    return fix["id"] if fix["value"] is True else f"{fix['id']}={fix['value']}"


def render_tuning(tuning: Tuning) -> str:
    stopped = notices([f"These are the results so far: {tuning['stopped']}."] if tuning["stopped"] else [])
    if (step_s := tuning["step_s"]) is None:
        return "\n".join([*stopped, "Nothing was measured."])
    trials = tuning["trials"]
    header = ["fix", "predicted", "measured", "interval", "step", "verdict"]
    return join_sections(
        [
            stopped,
            [f"As it is, a step takes {duration(step_s)}."],
            table(header, [_cells(trial, step_s) for trial in trials], left=(0, 5)) if trials else [],
            [line for trial in trials for text in _notes(trial) for line in paragraph(text, "  ", "    ")],
            _conclusion(tuning, step_s),
            _not_tried(tuning["not_tried"]),
            [f"Full report:  loopprof report {printable(shlex.quote(tuning['folder']))}"],
        ]
    )


def _cells(trial: TrialRow, step_s: float) -> list[str]:
    expected_s, speedup, interval = trial["expected_step_s"], trial["speedup"], trial["interval"]
    return [
        name_of(trial["fixes"]),
        f"{step_s / expected_s:.2f}x" if expected_s else "-",
        f"{speedup:.2f}x" if speedup else "-",
        f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-",
        seconds(trial["step_s"]),
        trial["verdict"],
    ]


def _notes(trial: TrialRow) -> list[str]:
    name, start_up_s, step = name_of(trial["fixes"]), trial["start_up_s"] or 0.0, trial["pays_off_at_step"]
    notes = [f"{name}: {trial['reason']}."] if trial["reason"] else []
    if step and start_up_s >= _NOTABLE_START_UP_S:
        notes.append(f"{name}: it starts {duration(start_up_s)} later, and pays off at step {step:,}.")
    return notes


def _conclusion(tuning: Tuning, step_s: float) -> list[str]:
    if best := tuning["best"]:
        gain = f"{best['speedup']:.2f}x as fast, with a step of {duration(step_s / best['speedup'])}"
        return [f"To train {gain}, write:", "", *(f"    {line}" for line in best["lines"])]
    if tuning["trials"] or tuning["stopped"]:
        return ["No fix was shown to be faster."]
    return ["The short run showed nothing that can be tried without an edit."]


def _not_tried(findings: list[str]) -> list[str]:
    lines = [line for text in findings[:_LISTED] for line in paragraph(text, "  - ", "    ")]
    more = [f"  and {len(findings) - _LISTED} more"] if len(findings) > _LISTED else []
    return ["Found, and not tried:", *lines, *more] if lines else []
