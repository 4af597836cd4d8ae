"""One account of a job's wall time, from its first process's start to its last one's end."""

from dataclasses import dataclass

import numpy as np

from ..store.reader import AttemptSpan
from ..store.schema import IN_TRAINING, Header, StartUp
from .streams import Stream

PARTS = ("start_up", "compile", "steps", "repeated", "evaluation", "checkpoint", "downtime", "other")
# These hosts count steps from 0 again if the user's own code restores the weights.
_HOSTS_WITHOUT_CHECKPOINTS = ("plain", "emloop", "fastai", "ignite")


@dataclass(frozen=True)
class AttemptAccount:
    """An attempt's seconds in each of PARTS. Its downtime is the wait before it."""

    parts: dict[str, float]
    start_up: StartUp
    first_step_s: float  # the part of start-up by which the first step was longer than usual
    repeated_steps: int
    follows_failure: bool


def accounts_of(streams: list[Stream]) -> list[AttemptAccount]:
    """Gives each attempt's account, or none for a record that does not say when its processes started."""
    if not streams:
        return []
    record = streams[0].record
    if any(attempt.header.start_up is None for attempt in record.attempts):
        return []
    rows = _Rows(streams)
    ends = [*record.attempt_starts[1:], len(record.rows)]
    accounts, earlier = [], None
    for attempt, first, last in zip(record.attempts, record.attempt_starts, ends, strict=True):
        assert attempt.header.start_up
        accounts.append(rows.account(attempt, attempt.header.start_up, slice(first, last), earlier))
        earlier = attempt
    return accounts


def counts_on(header: Header) -> bool:
    """Whether an attempt's step numbers can be compared with those of the attempts before it."""
    return header.resumed or header.host not in _HOSTS_WITHOUT_CHECKPOINTS


class _Rows:
    """The seconds that each of the record's rows gives to the parts. They are the host's, which add up."""

    def __init__(self, streams: list[Stream]) -> None:
        record = streams[0].record
        self._starts = record.rows["start"]
        names = ("compile", "checkpoint", "evaluation")
        self._parts = {name: np.zeros(len(record.rows), np.float32) for name in names}
        self._steps = np.zeros(len(record.rows), np.float32)
        self._first_step_s: dict[int, float] = {}  # by row: how much longer than usual a first step was
        self._is_step, self._is_repeated = np.zeros((2, len(record.rows)), bool)
        has_training = any(stream.trains and stream.step_count for stream in streams)
        for stream in streams:
            self._add(stream, is_main=stream.trains or not has_training)

    def _add(self, stream: Stream, is_main: bool) -> None:
        at, checkpoint = stream.positions, stream.host.phase("checkpoint")
        rest = (stream.host.seconds.astype(np.float32) - checkpoint - stream.host.phase("profiler")).clip(0)
        self._parts["checkpoint"][at] = checkpoint
        if compiles := list(map(stream.per_row, stream.calls("compile"))):
            self._parts["compile"][at] = compiling = np.minimum(rest, sum(compiles))
            rest -= compiling
        if stream.is_rollout and not is_main:
            self._steps[at], self._is_step[at] = rest * stream.is_step, stream.is_step
        elif not is_main:
            if (is_for_training := stream.quantity(IN_TRAINING)) is not None:
                self._steps[at] = rest * is_for_training
            self._parts["evaluation"][at] = rest - self._steps[at]
        elif stream.step_count:
            self._steps[at], self._is_step[at] = rest * stream.is_step, stream.is_step
            self._is_repeated[at] = _is_repeated(stream)
            for row in stream.attempts_first_steps:
                self._first_step_s[int(at[row])] = max(0.0, float(rest[row]) - stream.median_step_s)

    def account(
        self, attempt: AttemptSpan, start_up: StartUp, rows: slice, earlier: AttemptSpan | None
    ) -> AttemptAccount:
        began = attempt.start - start_up.before_profiler_s - start_up.before_call_s
        parts = {name: _sum(seconds[rows]) for name, seconds in self._parts.items()}
        steps, is_repeated = self._steps[rows], self._is_repeated[rows]
        first, first_began, first_step_s = len(steps), attempt.end, 0.0
        if self._is_step[rows].any():
            first = int(self._is_step[rows].argmax())
            first_began, first_step_s = (
                self._starts[rows.start + first],
                self._first_step_s.get(rows.start + first, 0.0),  # a first rollout may well be longer
            )
            steps[first] -= first_step_s
        before_s = sum(_sum(seconds[rows][:first]) for seconds in self._parts.values())
        parts["start_up"] = max(0.0, float(first_began - began - before_s)) + first_step_s
        parts["steps"], parts["repeated"] = _sum(steps[~is_repeated]), _sum(steps[is_repeated])
        parts["other"] = max(0.0, attempt.end - began - sum(parts.values()))
        # The clocks of two nodes may disagree.
        parts["downtime"] = max(0.0, began - earlier.end) if earlier else 0.0
        follows_failure = earlier is not None and not earlier.has_finished
        return AttemptAccount(parts, start_up, first_step_s, int(is_repeated.sum()), follows_failure)


def _sum(seconds: np.ndarray) -> float:
    return float(seconds.sum(dtype=np.float64))


def _is_repeated(stream: Stream) -> np.ndarray:
    """Marks the steps whose work was lost: a later attempt went back to before them."""
    record, is_repeated = stream.record, np.zeros(len(stream.rows), bool)
    for row in stream.attempts_first_steps:
        attempt = record.attempts[np.searchsorted(record.attempt_starts, stream.positions[row], "right") - 1]
        if counts_on(attempt.header):
            is_repeated[:row] |= stream.numbers[:row] >= stream.numbers[row]
    return is_repeated & stream.is_step


def total(accounts: list[AttemptAccount], *parts: str) -> float:
    """Sums the given parts over the attempts, or all of them."""
    return sum(account.parts[part] for account in accounts for part in parts or PARTS)
