"""Whether `loopprof tune` finds what an edit would gain, and claims nothing where there is nothing to gain.

The real command tunes each job. Then the job with tune's fixes and its edited twin take turns, in forks of
this process, so that the result does not rest on tune's own timing.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from composer_loopprof.auto import script
from composer_loopprof.auto.short import plan
from composer_loopprof.summary import analyse
from composer_loopprof.views.tuning import name_of

from .measure import interleaved, show
from .tune_jobs import JOBS, NULL_JOBS, train

LEAST_SHARE, MOST_S, MOST_FALSE_CLAIMS = 0.9, 300, 0.05
STEPS, ROUNDS = 60, 5


def tuned(name):
    """Returns the command's JSON, and the seconds that it took."""
    command = [sys.executable, "-m", "composer_loopprof", "tune", "--format", "json"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    began = time.monotonic()
    with TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True}
        done = subprocess.run([*command, "-m", "benchmarks.tune_jobs", name], text=True, **options)
    if done.returncode:
        sys.exit(f"{name}: {done.stderr}{done.stdout}")
    result, seconds = json.loads(done.stdout), time.monotonic() - began
    trials = (f"{name_of(one['fixes'])}: {one['verdict']}" for one in result["trials"])
    print(f"{name}, {seconds:.0f} s; {'; '.join(trials) or 'no trial'}", flush=True)
    return result, seconds


def step_s(name, wrong, fixes=()):
    def run(folder):
        os.chdir(folder)
        for number in (1, 2):
            os.dup2(os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        os.makedirs("scratch/tmp")
        trial, scratch = plan.Trial(f"{folder}/run", list(fixes), 0), f"{folder}/scratch"
        os.environ[plan.VARIABLE] = json.dumps(plan.Plan(STEPS, False, trial, 0, scratch, scratch))
        os.environ[script.VARIABLE] = json.dumps(script.Launch(0, False, "", None, [], folder, "run", name))
        script.watch()
        train(name, wrong)

    with TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=run, args=[os.path.realpath(folder)])
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{name}: {Path(folder, 'output.txt').read_text()[-2000:]}")
        return next(one.step_s for one in analyse(f"{folder}/run", None, None).streams if one.trains)


def against_twin(name):
    result, seconds = tuned(name)
    best = result["best"] or {"fixes": [], "speedup": 1.0}
    variants = {"tuned": lambda: step_s(name, True, best["fixes"]), "twin": lambda: step_s(name, False)}
    rounds = interleaved(variants, ROUNDS)
    share = rounds.paired(lambda one: one["twin"] / one["tuned"])
    found = f"{name_of(best['fixes']) or 'nothing'}, said to be {best['speedup']:.2f}x"
    twin = f"{step_s(name, True) / rounds['twin']:.2f}x"
    is_met = share.value >= LEAST_SHARE and len(best["fixes"]) >= JOBS[name][1]
    yield name, f"{found}; {share:.0%} of the twin's {twin}", f"at least {LEAST_SHARE:.0%}", is_met
    yield f"{name}: time", f"{seconds:.0f} s", f"at most {MOST_S} s", seconds <= MOST_S


def false_claims(runs):
    results = [tuned(name)[0] for name in islice(cycle(reversed(NULL_JOBS)), runs)]
    claims, most = sum(bool(one["best"]) for one in results), int(MOST_FALSE_CLAIMS * runs)
    found = f"{claims} in {runs} runs, of which {sum(bool(one['trials']) for one in results)} had trials"
    return "gains claimed where there is none", found, f"at most {most}", claims <= most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS), metavar="NAME")
    parser.add_argument("--null-runs", type=int, default=20, metavar="N")
    arguments = parser.parse_args()
    trainers = {"composer": "composer", "lightning": "lightning", "transformers": "transformers.trainer"}
    for host in {name.partition("_")[0] for name in arguments.jobs} & set(trainers):
        import_module(trainers[host])  # once, and not in each fork
    for module in ("torch._dynamo", "composer_loopprof.profiler"):
        import_module(module)
    rows = [row for name in arguments.jobs for row in against_twin(name)]
    show([*rows, false_claims(arguments.null_runs)] if arguments.null_runs else rows)


if __name__ == "__main__":
    main()
