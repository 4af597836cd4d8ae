"""The command. `--seed N --rounds 1` plays a round again, though its timing will differ."""

import argparse
import os
import textwrap
import time

from ..measure import show
from .checks import Judge, keeps_its_traces
from .plan import Plan, draw, is_installed
from .runner import Runner


def play_rounds(runner, seeds):
    judge, failed = Judge(runner), []
    plans = {seed: plan for seed in seeds if is_installed((plan := draw(seed)).job)}
    for seed, plan in plans.items():
        began = time.monotonic()
        problems, output = judge.play(plan)
        verdict = "FAILED" if problems else "ok"
        print(f"seed {seed}, {plan}: {verdict} in {time.monotonic() - began:.1f} s", flush=True)
        if problems:
            failed.append(seed)
            print(textwrap.indent("\n".join([*problems, "The job's output:", output]), "    "), flush=True)
    print(*judge.replays, sep="\n")
    result = f"{len(plans) - len(failed)} of {len(plans)}" + (f", not seeds {failed}" if failed else "")
    return [
        ("rounds that match their twin, with an honest record", result, "all", not failed),
        ("runs repeated because the job's own finalizer lost the signal", len(judge.replays), "", None),
    ]


def repeat_stock_job(runner, runs):
    kept = 0
    for _ in range(runs):
        with runner.finished(Plan("stock transformers")) as job:
            if keeps_its_traces(job):
                kept += 1
            else:
                print(job.output, flush=True)
    result = f"{kept} of {runs}, at a load of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
    return [("Transformers runs with persistent workers that keep their traces", result, "all", kept == runs)]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak")
    parser.add_argument("--rounds", type=int, default=200, help="rounds with faults")
    parser.add_argument("--seed", type=int, default=0, help="the first round's seed; the others count up")
    parser.add_argument("--stock-runs", type=int, default=0, help="runs of a Transformers job with no fault")
    arguments = parser.parse_args()
    rows = []
    with Runner() as runner:
        if arguments.rounds:
            rows += play_rounds(runner, range(arguments.seed, arguments.seed + arguments.rounds))
        if arguments.stock_runs:
            rows += repeat_stock_job(runner, arguments.stock_runs)
    show(rows)


if __name__ == "__main__":
    main()
