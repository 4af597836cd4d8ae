"""The quickstart's `fit()`, with and without the profiler."""

import contextlib
import io
import tempfile
import warnings
from functools import partial
from pathlib import Path

from composer_loopprof import load
from composer_loopprof.cli.job import build_trainer
from composer_loopprof.config.document import read_file
from composer_loopprof.record import clock

from .measure import UNDECIDED, Rounds, show
from .turns import in_turns, line_up, own_time

QUICKSTART = str(Path(__file__).parents[1] / "yamls/quickstart.yaml")
ROUNDS = 9


def fit(override):
    warnings.simplefilter("ignore")
    clock.now = lambda: round(1e9 * own_time())  # so that the report leaves out the other job's turns
    trainer = build_trainer(read_file(QUICKSTART, [override]))
    line_up()
    began = own_time()
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.fit()
    seconds = own_time() - began
    trainer.close()
    return seconds


def one_round():
    with tempfile.TemporaryDirectory() as folder:
        on, off = in_turns(partial(fit, f"profiler.folder={folder}"), partial(fit, "profiler=null"))
        return {"off": off, "added": on - off, "stated": load(folder).to_dict()["overhead"]["total_s"]}


def main():
    times = Rounds([one_round() for _ in range(ROUNDS)])
    added, stated = times.paired(lambda one: one["added"]), times.paired(lambda one: one["stated"])
    share = times.paired(lambda one: one["added"] / one["off"])
    told = times.paired(lambda one: one["stated"] / one["added"])
    verdicts = {told.at_least(0.7), told.at_most(1.3)}
    is_met = False if False in verdicts else UNDECIDED if UNDECIDED in verdicts else True
    show(
        [
            ("the quickstart's `fit()`, no profiler", f"{times['off']:.2f} s", "", None),
            ("added by ours, with two cycles", f"{added:.2f| s}, or {share:.0%}", "", None),
            ("the cost that its report states", f"{stated:.2f| s}", "", None),
            ("that as a share of what was added", f"{told:.0%}", "70% to 130%", is_met),
        ]
    )


if __name__ == "__main__":
    main()
