"""The quickstart's `fit()`, with and without the profiler."""

import contextlib
import io
import tempfile
import time
import warnings
from dataclasses import astuple
from pathlib import Path

from composer_loopprof import load
from composer_loopprof.cli.job import build_trainer
from composer_loopprof.config.document import read_file

from .measure import UNDECIDED, Estimate, interleaved, show

QUICKSTART = str(Path(__file__).parents[1] / "yamls/quickstart.yaml")
ROUNDS = 15


def fit(override):
    trainer = build_trainer(read_file(QUICKSTART, [override]))
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit()
    seconds = time.perf_counter() - began
    trainer.close()
    return seconds


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        variants = {"off": lambda: fit("profiler=null"), "on": lambda: fit(f"profiler.folder={folder}")}
        times = interleaved(variants, ROUNDS)
        costs = [load(folder, run=run + 1).to_dict()["overhead"]["total_s"] for run in range(ROUNDS)]
    added, stated = times.paired(lambda one: one["on"] - one["off"]), Estimate.of(costs)
    share = times.paired(lambda one: one["on"] / one["off"] - 1)
    measured = Estimate(*(seconds / stated.value for seconds in astuple(added)))
    # The stated cost is within 30% of the measured one.
    verdicts = {measured.at_least(1 / 1.3), measured.at_most(1 / 0.7)}
    is_met = False if False in verdicts else UNDECIDED if UNDECIDED in verdicts else True
    show(
        [
            ("the quickstart's `fit()`, no profiler", f"{times['off']:.2f} s", "", None),
            ("added by ours, with two cycles", f"{added:.2f| s}, or {share:.0%}", "", None),
            ("the cost that its report states", f"{stated:.2f| s}", "within 30% of that", is_met),
        ]
    )


if __name__ == "__main__":
    main()
