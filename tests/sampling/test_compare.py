"""Findings about lines are matched by those lines, whatever an edit moves or renames."""

import runpy
from pathlib import Path

import pytest
import torch

from composer_loopprof import Profiler, compare

from .planted import Slow

pytestmark = pytest.mark.usefixtures("planted", "on_a_free_machine")

SCRIPT = """import time
def upload():
    time.sleep(Slow(0.03, True))

def main():
    for step in profiler.iterate(range(STEPS)):
        time.sleep(Slow(0.04, True))  # poll the queue
        time.sleep(Slow(0.015, True))  # flush the log
        upload()
main()
"""


def run(name, script=SCRIPT, steps=20, **options):
    Path(f"{name}.py").write_text(script)
    with Profiler(folder=name, quiet=True, **{"trace_streams": []} | options) as profiler:
        runpy.run_path(
            str(Path(f"{name}.py").absolute()), {"Slow": Slow, "profiler": profiler, "STEPS": steps}
        )


def compared(script=SCRIPT, **options):
    run("a"), run("b", script, **options)
    result = compare("a", "b").to_dict()
    lines = {
        key: sorted(row["where"]["line"] for row in rows) for key, rows in result["findings"].items() if rows
    }
    return lines, result["streams"]["train"]


def test_a_line_is_gone_although_its_function_has_another():
    lines, train = compared(SCRIPT.replace("        time.sleep(Slow(0.04, True))  # poll the queue\n", ""))
    assert lines == {"gone": [7], "still": [3, 7]}
    assert train["predicted_gain"] == pytest.approx(train["measured_gain"], abs=0.02)


def test_a_renamed_function_is_no_change():
    lines, train = compared(SCRIPT.replace("upload", "send"))
    assert (lines, train["predicted_gain"], train["lines"]) == ({"still": [3, 7, 8]}, None, [])


def test_what_a_line_takes_in_traced_steps_is_no_change():
    script = "import torch\n" + SCRIPT.replace("0.04,", "0.04 + torch.autograd._profiler_enabled() / 5,")
    schedule = torch.profiler.schedule(wait=5, warmup=1, active=3, repeat=1)
    run("a", script), run("b", script, trace_streams=["train"], schedule=schedule)
    assert compare("a", "b").to_dict()["streams"]["train"]["lines"] == []


def test_an_edited_line_remains():
    assert compared("\n" + SCRIPT.replace("0.04", "0.035"))[0] == {"still": [4, 8, 9]}


def test_a_line_that_is_now_too_small_a_share_remains():
    assert compared(SCRIPT.replace("0.04,", "0.12,"))[0] == {"still": [3, 7, 8]}


@pytest.mark.parametrize("options", [{"steps": 2}, {"sample_stacks": False}])
def test_a_run_that_could_not_see_the_lines_has_not_checked_them(options):
    lines, train = compared(**options)
    assert (lines, train["predicted_gain"], train["lines"]) == ({"not_checked": [3, 7, 8]}, None, [])
