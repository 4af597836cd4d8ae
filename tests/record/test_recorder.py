"""What the end of a call prints, and what many short calls cost."""

import os
import re
import subprocess

import pytest

from composer_loopprof import Profiler, cyclic_schedule, results
from tests.support.loop import fit, report
from tests.support.processes import python


@pytest.mark.parametrize(("most_rows", "says"), [(100, "No finding."), (1, "full report says what to fix")])
def test_the_closing_table_says_whether_it_looked_for_findings(capsys, monkeypatch, most_rows, says):
    monkeypatch.setattr("composer_loopprof.results._MOST_ROWS_READ", most_rows)
    with Profiler(folder="run", trace_streams=[]) as profiler:
        list(profiler.iterate(range(5)))
    assert says in capsys.readouterr().err


def test_the_closing_table_lists_all_that_was_not_checked(capsys):
    with Profiler(folder="run", trace_streams=[]) as profiler:
        list(profiler.iterate(range(5)))
    printed, not_checked = " ".join(capsys.readouterr().err.split()), report()["not_checked"]
    assert not_checked and all(sentence in printed for sentence in not_checked)


def test_the_closing_table_and_a_finding_give_the_same_time_for_a_step(capsys, clock):
    def batches():
        for number in range(40):
            clock.advance(0.05 if number else 2.0)
            yield number

    with Profiler(folder="run", trace_streams=[]) as profiler:
        list(profiler.iterate(batches()))
    printed = " ".join(capsys.readouterr().err.split())
    in_table, in_finding = re.search(r"data \S+ s \S+% (\S+) ms.* waits (\S+) ms a step", printed).groups()
    assert float(in_table) == pytest.approx(float(in_finding), abs=0.2) and "leave out" in printed


def test_quiet_prints_nothing(capsys):
    fit(Profiler(cyclic_schedule(), folder="run", quiet=True))
    assert capsys.readouterr() == ("", "") and report()["traces"]


def test_repeated_short_calls_read_the_record_once_and_soon_print_nothing(capsys, monkeypatch, clock):
    reads, summarize = [], results.summarize
    monkeypatch.setattr(results, "summarize", lambda attempt: reads.append(1) or summarize(attempt))
    profiler = Profiler(folder="run", trace_streams=[])
    for _ in range(15):
        fit(profiler)
    assert (len(reads), capsys.readouterr().err.count("Where the time went")) == (1, 3)
    fit(profiler, each=lambda _: clock.advance(10))
    assert (len(reads), capsys.readouterr().err.count("Where the time went")) == (2, 1)


def test_an_evaluation_after_the_block_does_not_deny_the_trace(warned):
    profiler = fit(Profiler(cyclic_schedule(), folder="run"))
    list(profiler.iterate(range(9), "val"))
    assert len(report()["traces"]) == 1 and not warned


JOB = """
import signal
from composer_loopprof import Profiler, cyclic_schedule
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
with Profiler(cyclic_schedule(skip_first=9), folder="run") as profiler:  # it warns, and prints a table
    list(profiler.iterate(range(3)))
"""


@pytest.mark.parametrize("broken", ["closed pipe", "full disk"])
def test_broken_output_leaves_the_exit_status_alone(broken):
    reader, output = os.pipe()
    os.close(reader)
    if broken == "full disk":
        os.dup2(os.open("/dev/full", os.O_WRONLY), output)
    with python("-c", JOB, env={"PYTHONUNBUFFERED": ""}, stdout=output, stderr=subprocess.STDOUT) as job:
        assert job.wait(200) == 0
    assert "never became active" in report()["warnings"][0]
