"""`loopprof report` on simulated runs of 100,000 and 1,000,000 steps with six callbacks, in CPU seconds."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from .measure import interleaved, show
from .simulated import write_run

ROOT = Path(__file__).parents[1]
SIZES = (100_000, 1_000_000)
MOST_GB, MOST_SLOWDOWN = 0.6, 1.3
ROUNDS = 5
# The peak that the kernel reports for a child includes its parent's, so the child reads its own.
_CHILD = """
import sys
from composer_loopprof.cli.main import main
status = main(sys.argv[1:])
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
sys.exit(status)
"""


class Command:
    """`loopprof` in a process of its own. Calling it returns the CPU seconds it took."""

    def __init__(self, *arguments, code=ROOT):
        self._code = code  # Python imports from its working directory first
        self._arguments = [sys.executable, "-c", _CHILD, *map(str, arguments)]
        self.peak_gb, self.output = 0.0, ""

    def __call__(self):
        before_s = _children_s()
        done = subprocess.run(self._arguments, capture_output=True, text=True, cwd=self._code)
        assert done.returncode == 0, done.stderr
        self.output = done.stdout
        self.peak_gb = max(self.peak_gb, int(done.stderr.split()[-1]) * 1024 / 1e9)
        return _children_s() - before_s


def _children_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def scaling_rows(name, unit, commands, most_gb):
    """`commands` holds a small and a large job's, by size."""
    seconds = interleaved(commands, ROUNDS)
    small, large = sorted(commands)
    growth = seconds.paired(lambda one: one[large] / one[small])
    most, peak = 1.2 * large / small, commands[large].peak_gb
    return [
        *((f"`{name}`, {size:,} {unit}", f"{seconds[size]:.2f} s", "", None) for size in (small, large)),
        (
            f"its time for {large // small} times the {unit}",
            f"{growth:.1f|x}",
            f"{most:g}x",
            growth.at_most(most),
        ),
        (f"its peak memory, {large:,} {unit}", f"{peak:.2f} GB", f"under {most_gb} GB", peak < most_gb),
    ]


def plant_two_findings(times):
    times["data"] += 0.01
    times["Callback2"][:, 50::100] += 1


def against(commit, run, scratch):
    """Gives the row that sets today's time for a run against a commit's."""
    archive = subprocess.check_output(["git", "archive", commit, "composer_loopprof"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    places = {"then": scratch, "now": ROOT}
    commands = {name: Command("report", run, "--format", "json", code=code) for name, code in places.items()}
    ratio = interleaved(commands, ROUNDS).paired(lambda one: one["now"] / one["then"])
    return f"its time against {commit}", f"{ratio:.2f|x}", f"{MOST_SLOWDOWN}x", ratio.at_most(MOST_SLOWDOWN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit's code on the larger run")
    commit = parser.parse_args().against
    with tempfile.TemporaryDirectory() as folder:
        runs = {steps: write_run(Path(folder, str(steps)), 1, steps, plant_two_findings) for steps in SIZES}
        commands = {steps: Command("report", run, "--format", "json") for steps, run in runs.items()}
        rows = scaling_rows("report", "steps", commands, MOST_GB)
        if commit:
            rows.append(against(commit, runs[max(SIZES)], folder))
    kinds = sorted(finding["kind"] for finding in json.loads(commands[max(SIZES)].output)["findings"])
    show([*rows, ("its findings", ", ".join(kinds), "the two planted", kinds == ["input_bound", "stalls"])])


if __name__ == "__main__":
    main()
