"""Short runs in forks of the test's own process, which has done the imports already."""

import multiprocessing
import os
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from composer_loopprof.auto.short.plan import Plan, RankState
from composer_loopprof.auto.short.start import start


def in_a_short_run(job, steps=None, trial=None):
    """Calls the job under the guard, and returns what its process has told the command."""

    def run():
        try:
            start(plan)
            job()
        except BaseException:
            plan.path("error").write_text(traceback.format_exc())

    with TemporaryDirectory() as scratch:
        plan = Plan(steps or 10**9, steps is not None and trial is None, trial, 0, scratch, scratch)
        plan.path("tmp").mkdir()
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join(300)
        process.kill()
        assert not plan.path("error").exists(), plan.path("error").read_text()
        assert process.exitcode == 0
        return next(iter(RankState.read_all(plan)), None)


def contents(folder="."):
    """All that is in a folder, as Python's file functions show it."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
            found[str(path.relative_to(folder))] = content
    return found
