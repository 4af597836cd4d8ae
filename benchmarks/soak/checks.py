"""What must hold of a profiled job, against its twin and in its run folder."""

import json
import re
import signal
from pathlib import Path

from composer_loopprof import load

from .plan import CYCLES, EPOCHS, STEPS, STORAGE_FAULTS, Fault, Plan

_LOST_BY_THE_JOB = "soak: the job lost its signal"
_DELAYS_S = (0, 0.1, 0.3, 0.9)
# Transformers prints its own speed.
_TIMING = re.compile(r"(_runtime|_per_second)': '?[\d.e+-]+")
# Words of the warnings that own up to a missing trace.
_LOST_TRACE = ("cannot write to", "cannot finish a trace")


class Judge:
    """Plays rounds. Each twin runs once, since its result depends only on the job and the signal."""

    def __init__(self, runner):
        self._runner = runner
        self._twins = {}
        self.replays = []  # where a job lost a signal in a finalizer that is not the profiler's

    def play(self, plan):
        """Gives the round's problems, which should be none, and the job's output."""
        twin = self._twin(plan.job, None)
        statuses = self._twin(plan.job, plan.signal).statuses
        job, problems = self._run(plan, lambda job: [*harm(job, twin, statuses), *dishonesty(job)])
        return problems, job.output

    def _twin(self, name, signal_name):
        if (name, signal_name) not in self._twins:
            faults = (Fault(signal_name, STEPS // 2),) if signal_name else ()
            twin, _ = self._run(Plan(name, faults, is_profiled=False), lambda job: [])
            if any(twin.statuses) != bool(signal_name):
                raise RuntimeError(f"the twin ({twin.plan}) ended with {twin.statuses}:\n{twin.output}")
            self._twins[name, signal_name] = twin
        return self._twins[name, signal_name]

    def _run(self, plan, check):
        """Runs a plan. If the job's own code loses the signal, it runs again with a later one."""
        for delay_s in _DELAYS_S:
            with self._runner.finished(plan.delayed(delay_s)) as job:
                lost = [line for line in job.output.splitlines() if line.startswith(_LOST_BY_THE_JOB)]
                if not lost or delay_s == _DELAYS_S[-1]:
                    return job, check(job)
                self.replays.append(lost[0])


def harm(job, twin, twin_statuses):
    """Yields each way in which the job differs from its twin."""
    if job.has_hung:
        yield "it hung"
    if job.statuses != twin_statuses:
        yield f"its exit status is {job.statuses}, and the twin's {twin_statuses}"
    for rank, (ours, theirs) in enumerate(zip(job.weights, twin.weights, strict=True)):
        if ours != (theirs[: len(ours)] if job.plan.signal else theirs):
            yield f"rank {rank}'s weights are not the twin's"
    for rank, printed in enumerate(zip(job.stdouts, twin.stdouts, strict=True)):
        ours, theirs = (_TIMING.sub("", text) for text in printed)
        if ours != (theirs[: len(ours)] if job.plan.signal else theirs):
            yield f"rank {rank}'s stdout is not the twin's: {ours[-200:]!r}"
    for line in job.output.splitlines():
        if line.startswith("loopprof: ") and " failed (" in line:
            yield f"the profiler swallowed a fault of its own: {line}"


def dishonesty(job):
    """Yields what the run folder lacks without saying so, or for no reason."""
    has_storage_fault = job.plan.has(*STORAGE_FAULTS)
    for rank, weights in enumerate(job.weights):
        steps_done = len(weights) - 1
        may_lose_steps = has_storage_fault or job.statuses[rank] == -signal.SIGTERM
        try:
            report = load(job.place.run_folder, rank=rank).to_dict()
        except ValueError as error:
            # The job may have ended before anything could be written.
            is_explained = job.plan.signal or "loopprof: cannot write to" in job.output
            if _has_record(job, rank) or not (is_explained and (may_lose_steps or steps_done == 0)):
                yield f"rank {rank}'s record does not open: {error}"
            continue
        yield from _missing_steps(job, report, steps_done, may_lose_steps)
        yield from _missing_traces(job, report, rank)
        yield from _false_hangs(job, report)


def _false_hangs(job, report):
    """No job here hangs. But a signal may end one rank first, and the other then fails in a collective."""
    for finding in report["findings"]:
        if finding["kind"] == "hang" and not (finding["subject"] == "died" and job.plan.signal):
            yield f"the report finds a hang: {finding['evidence']}"
    if "has been stuck" in job.output:
        yield "its log says that it is stuck"


def _has_record(job, rank):
    return any(path.stat().st_size for path in job.place.run_folder.glob(f"*/rank{rank:05d}-*.record"))


def _missing_steps(job, report, steps_done, may_lose_steps):
    steps = report["streams"].get("train", {}).get("steps", 0)
    leeway = 1 if job.plan.signal else 0  # the step that the signal cut may count or not
    owns_up = report["damage"] or any("breaks off" in warning for warning in report["warnings"])
    is_short = steps < steps_done - leeway
    if steps > steps_done + leeway or (is_short and not (may_lose_steps and owns_up)):
        yield f"the record has {steps} of {steps_done} steps, and says {_remarks(report)}"


def _missing_traces(job, report, rank):
    traces = [trace["path"] for trace in report["traces"] if trace["rank"] == rank]
    for path in traces:
        try:
            json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            yield f"{path} does not open: {error}"
    owns_up = any(words in remark for remark in _remarks(report) for words in (*_LOST_TRACE, "breaks off"))
    may_lose = job.plan.has(*STORAGE_FAULTS, "helper kills") and (owns_up or report["damage"])
    if len(traces) != CYCLES and not (job.plan.signal or may_lose):
        yield f"rank {rank} has {len(traces)} of {CYCLES} traces, and the report says {_remarks(report)}"


def _remarks(report):
    return report["warnings"] + report["damage"]


def keeps_its_traces(job):
    """Tells whether a job with `cyclic_schedule()` left a finished trace of each epoch, and no warning."""
    on_disk = list(job.place.run_folder.rglob("*.pt.trace.json"))  # first, since `load` finishes leftovers
    report = load(job.place.run_folder).to_dict()
    return job.statuses == [0] and len(on_disk) == len(report["traces"]) == EPOCHS and not _remarks(report)
