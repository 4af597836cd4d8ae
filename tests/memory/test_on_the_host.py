"""Real jobs on the CPU, under a limit on their address space."""

import errno
import linecache
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from composer_loopprof import Profiler, load
from composer_loopprof.record.memory.failures import failed_allocation
from composer_loopprof.record.memory.keepers import keeper, lengths_of_containers
from tests.support import warm

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="the host is read on Linux")

TRAINERS = ["plain", *filter(find_spec, ("composer", "transformers"))]
JOB = "import sys; from tests.memory.jobs import run; run(*sys.argv[1:])"
# What `loopprof run` does before a script.
UNCHANGED = """
import json, os, runpy, sys
from composer_loopprof.auto import script
open("nothing", "w").close()
launch = [os.getpid(), False, "nothing", None, ["profiler.folder=run"], os.getcwd(), "run", "id"]
os.environ[script.VARIABLE] = json.dumps(launch)
script.watch()
exec(compile(open("job.py").read(), "job.py", "exec"), globals())
"""
START = """import resource, psutil, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def limit():
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
def train(rows):
    model(torch.ones(rows, 8)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def python():
    modules = {"composer": "composer", "transformers": "transformers.trainer"}
    with warm.having_imported("torch._dynamo", "tests.memory.jobs", *map(modules.get, TRAINERS[1:])) as run:
        yield run


def explained(job):
    """Gives the first finding of a job that has ended with its own traceback, and then our lines."""
    report = load("run").to_dict()
    finding = report["findings"][0]
    traceback, ours = job.stderr.split(f"\nloopprof: out of memory ({finding['subject']})\n")
    assert job.returncode == 1 and "Error" in traceback.splitlines()[-1]
    assert len(ours[: ours.index("Full report:  loopprof report run")].splitlines()) < 11
    assert finding["kind"] == "out_of_memory" and report["state"] == "failed"
    assert set(report["error"]) == {"type", "stream", "step", "phase", "where", "module"}
    return finding


def ends_like_its_twin(python, *arguments):
    job, twin = python(JOB, *arguments), python(JOB, *arguments, "")
    assert (job.returncode, bool(job.stdout)) == (twin.returncode, bool(twin.stdout))
    assert "loopprof" not in twin.stderr
    return job


def source_of(finding):
    return linecache.getline(finding["where"]["file"], finding["where"]["line"])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_first_step_that_is_too_large_gets_a_batch_that_fits(python, trainer):
    finding = explained(ends_like_its_twin(python, trainer, "too large", 100))
    assert finding["subject"] == "too large" and finding["module"].endswith("act")
    assert "in step 0 of train, in the phase forward" in finding["evidence"] and "# asks" in source_of(
        finding
    )
    assert "asked for 400 MB" in finding["evidence"] and finding["fix"]["id"] == "batch_size"
    assert 15 <= finding["fix"]["value"] == load("run").to_dict()["memory"]["largest_batch"]
    assert python(JOB, trainer, "none", finding["fix"]["value"]).returncode == 0


@pytest.mark.parametrize("trainer", TRAINERS)
def test_growth_is_traced_to_the_line_that_keeps_the_tensors(python, trainer):
    finding = explained(ends_like_its_twin(python, trainer, "growing", 4))
    assert finding["subject"] == "growing" and "# keeps" in source_of(finding)
    assert "`kept` keeps it" in finding["evidence"] and finding["fix"] is None


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_error_that_the_job_catches_is_no_failure(python, trainer):
    job = ends_like_its_twin(python, trainer, "caught", 80)
    assert job.returncode == 0, job.stderr
    report = load("run").to_dict()
    assert (report["state"], report["error"]) == ("finished", None) and "out of memory" not in job.stderr
    assert "out_of_memory" not in [finding["kind"] for finding in report["findings"]]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            "for step in range(9):\n    step == 5 and limit()\n    train(200_000 if step == 7 else 16)",
            ["in step 7 of train, in the phase forward", "(module 0)", "200,000 samples", "more than 16"],
        ),
        ("limit()\nbytearray(2 * 10**9)", ["outside its steps, at job.py:10", "address space"]),
        (
            "for step in range(3):\n    train(16)\nlimit()\nmodel.eval()\nwith torch.no_grad():\n"
            "    for rows in (16, 16, 200_000):\n        model(torch.ones(rows, 8))",
            ["in step 2 of eval", "asked for 3.28 GB"],
        ),
        *(
            (
                "for step in range(3):\n    train(16)\nlimit()\nmodel.eval()\n"
                f"torch.set_grad_enabled({grad})\n"
                "model(next(iter(torch.utils.data.DataLoader([torch.ones(200_000, 8)], None))))",
                ["in step 0 of eval, in the phase forward", "(module 0)"],
            )
            for grad in (False, True)
        ),
    ],
)
def test_an_unchanged_script_is_explained_wherever_it_runs_out(python, script, words):
    Path("job.py").write_text(START + script)
    finding = explained(python(UNCHANGED))
    assert finding["subject"] == "too large" and all(part in finding["evidence"] for part in words)


def test_an_evaluation_that_is_too_large_gets_a_batch_that_fits(python):
    script = (
        "for step in range(3):\n    train(16)\nlimit()\nmodel.eval()\nwith torch.no_grad():\n"
        "    for batch in torch.utils.data.DataLoader(torch.ones({0}, 8), {0}):\n        model(batch)"
    )
    Path("job.py").write_text(START + script.format(80_000))
    batch = explained(python(UNCHANGED))["fix"]["value"]
    Path("job.py").write_text(START + script.format(batch))
    assert batch >= 5_000 and python(UNCHANGED).returncode == 0


def test_the_process_is_judged_against_the_address_space_that_it_can_use(python):
    Path("job.py").write_text(f"{START}limit()\nfor step in range(3):\n    train(16)")
    job = python(UNCHANGED)
    took, room = re.search(
        r"took (\S+ .B) of the (\S+ .B) that `ulimit -v`", " ".join(job.stderr.split())
    ).groups()
    took, room = (float(text[:-3]) * {"MB": 1e6, "GB": 1e9}[text[-2:]] for text in (took, room))
    assert 0 <= room - took < 1.05e9  # what `limit` leaves, less the threads that start after it


def test_a_loop_without_a_with_block_is_explained_at_the_exit(python):
    loop = "for rows in composer_loopprof.Profiler(folder='run').iterate([16, 16, 200_000]):\n    train(rows)"
    finding = explained(python(f"{START}import composer_loopprof\nlimit()\n{loop}"))
    assert finding["subject"] == "too large" and "in step 2 of train" in finding["evidence"]


# Keeps 280 MB in 14 steps. It is given its room in MB, and what a step takes on its clock in ms.
KILLED = """
import itertools, os, sys, composer_loopprof
from composer_loopprof.record import clock
from composer_loopprof.record.memory import host
limit = host.host_reading().used_bytes + int(sys.argv[1]) * 10**6
host._cgroups = lambda: [(limit, 0)]
kept, ticks = {}, itertools.count()
clock.now = lambda: len(kept) * int(sys.argv[2]) * 10**6 + next(ticks)
with composer_loopprof.Profiler(folder="run", trace_streams=[]) as profiler:
    for step in profiler.iterate(range(14)):
        kept[step] = b"x" * 20_000_000
    profiler.summary()
    os.kill(os.getpid(), 9)
"""


def finding_of_a_killed_job(python, room_mb, step_ms):
    assert python(KILLED, room_mb, step_ms).returncode == -9
    [finding] = (one for one in load("run").to_dict()["findings"] if "memory" in one["kind"])
    assert finding["where"]["line"] == 11
    return finding


@pytest.mark.parametrize(("room_mb", "step_ms"), [(250, 1000), (480, 10)])
def test_a_job_that_is_killed_near_its_limit_has_most_likely_run_out(python, room_mb, step_ms):
    finding = finding_of_a_killed_job(python, room_mb, step_ms)
    assert (finding["kind"], finding["subject"]) == ("out_of_memory", "growing")
    assert load("run").to_dict()["findings"][0] == finding
    assert "killed, most likely" in finding["evidence"] and "of its cgroup" in finding["evidence"]


def test_one_that_grew_too_slowly_to_reach_it_has_not(python):
    assert finding_of_a_killed_job(python, 480, 1000)["kind"] == "memory_growth"


@pytest.mark.parametrize("step_ms", [1, 1000])
def test_one_that_is_killed_far_from_it_is_only_told_when_it_would_have(python, step_ms):
    finding = finding_of_a_killed_job(python, 1280, step_ms)
    assert finding["kind"] == "memory_growth"
    assert 40 <= int(re.search(r"runs out in about (\d+) more steps", finding["evidence"])[1]) <= 55


def test_only_a_lack_of_memory_is_taken_for_one():
    def while_handling(first, second):
        second.__context__ = first
        return second

    lack = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    gives_up = while_handling(lack, RuntimeError("CUDA out of memory or excessive memory allocation retries"))
    assert failed_allocation(gives_up).asked_bytes == 2**31
    assert not failed_allocation(OSError(errno.ENOMEM, "Cannot allocate memory")).on_gpu
    others = (while_handling(lack, KeyError()), ValueError("CUDA out of memory"), RuntimeError("no"), None)
    assert not any(map(failed_allocation, others))


def test_a_running_sum_of_losses_is_blamed_and_a_longer_loss_is_not():
    weight, cpu = torch.ones(1, requires_grad=True), torch.device("cpu")
    total, loss = weight + weight, sum([weight] * 3)
    earlier = lengths_of_containers()
    loss = sum([weight] * 9)
    assert keeper(earlier, cpu, 10**8) is None
    total = loss * 2 + total
    assert keeper(earlier, cpu, 10**8).variable == "total"


def test_a_list_of_numbers_is_not_blamed_and_no_code_of_the_jobs_runs():
    class Touchy:
        def __getattribute__(self, name):
            pytest.fail(f"{name} was asked for")

    losses, touchy, profiler = [], Touchy(), Profiler()
    earlier = lengths_of_containers()
    losses += [0.5, touchy, profiler]
    assert keeper(earlier, torch.device("cpu"), 10**8) is None
