"""`loopprof report` on simulated runs of 100,000 and 1,000,000 steps with six callbacks."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from .measure import interleaved, show
from .released import ROOT
from .simulated import write_run

ROUNDS = 3
# The peak that the kernel reports for a child includes its parent's, so the child reads its own.
_CHILD = """
import sys
from composer_loopprof.cli.main import main
status = main(sys.argv[1:])
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
sys.exit(status)
"""


class Command:
    """`loopprof` in a process of its own. Calling it returns the seconds it took."""

    def __init__(self, *arguments, code=ROOT):
        self._code = code  # Python imports from its working directory first
        self._arguments = [sys.executable, "-c", _CHILD, *map(str, arguments)]
        self.peak_gb, self.output = 0.0, ""

    def __call__(self):
        began, pipe = time.perf_counter(), subprocess.PIPE
        with psutil.Popen(self._arguments, stdout=pipe, stderr=pipe, text=True, cwd=self._code) as process:
            while (printed := self._printed(process)) is None:
                self._note_memory(process)
        seconds = time.perf_counter() - began
        self.output, errors = printed
        assert process.returncode == 0, errors
        self.peak_gb = max(self.peak_gb, int(errors.split()[-1]) * 1024 / 1e9)
        return seconds

    @staticmethod
    def _printed(process):
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.5)

    def _note_memory(self, process):
        """Counts the processes that read a long record's parts, which the command's own peak leaves out."""
        with suppress(psutil.Error):
            together = sum(one.memory_info().rss for one in (process, *process.children()))
            self.peak_gb = max(self.peak_gb, together / 1e9)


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


def main():
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            steps: Command(
                "report",
                write_run(Path(folder, str(steps)), 1, steps, plant_two_findings),
                "--format",
                "json",
            )
            for steps in (100_000, 1_000_000)
        }
        rows = scaling_rows("report", "steps", commands, most_gb=1)
    kinds = sorted(finding["kind"] for finding in json.loads(commands[1_000_000].output)["findings"])
    show([*rows, ("its findings", ", ".join(kinds), "the two planted", kinds == ["input_bound", "stalls"])])


if __name__ == "__main__":
    main()
