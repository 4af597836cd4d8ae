"""The quickstart's `fit()`, with and without the profiler."""

import contextlib
import io
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

from composer_loopprof import load
from composer_loopprof.cli.job import build_trainer
from composer_loopprof.config.document import read_file

from .measure import interleaved, show

QUICKSTART = str(Path(__file__).parents[1] / "yamls/quickstart.yaml")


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
        times = interleaved(variants, rounds=7)
        stated = median(load(folder, run=run).to_dict()["overhead"]["total_s"] for run in range(1, 8))
    added = times["on"] - times["off"]
    show(
        [
            ("the quickstart's `fit()`, no profiler", f"{times['off']:.2f} s", "", None),
            ("added by ours, with two cycles", f"{added:.2f} s, {added / times['off']:.1%}", "", None),
            ("the cost that its report states", f"{stated:.2f} s", "", None),
        ]
    )


if __name__ == "__main__":
    main()
