"""What a rule is given, and what it gives back: a claim on the run's time, and a fix."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag
from functools import cache

import numpy as np

from ...traces.digest import Digest
from ...traces.operator_calls import OperatorCalls, operator_calls
from ..collectives import Match
from ..costs import Cost, costs_of
from ..cpu import CpuUse, cpu_use
from ..hangs import Hang
from ..memory.peak import Memory
from ..ranks import Peers
from ..report import Fix, Where
from ..samples import Line
from ..shortage import Shortage
from ..streams import Stream

# Less than this is not worth the reader's time. Rules' shares are of the run without start-up and profiler.
LEAST_S = 0.1
LEAST_SHARE = 0.05
_LEAST_STEPS = 2


class Side(Flag):
    """Whose work a fix removes from the usual steps. A GPU's idle time is the host's."""

    NEITHER = 0
    HOST = 1
    GPU = 2
    EITHER = 3


@dataclass(frozen=True)
class Prediction:
    """The step time before and after a fix."""

    step_s: float
    expected_step_s: float
    # What keeps the step from getting shorter still.
    limit: str | None

    @property
    def gain_s(self) -> float:
        return self.step_s - self.expected_step_s


@dataclass(frozen=True, eq=False)
class Claim:
    """Where a rule has found time, and how much. A rule need not know of the others: the ledger settles that.

    Attributes:
        stream: None for plain traces, and for time outside the streams.
        seconds: Over the whole run. It is 0 for a risk that has cost nothing yet, and None if not known.
        part: The part of the stream that it is about. Without one, it is about the whole stream.
        spread: Those of its seconds that lie in other parts.
        within_s: The time that it lies in, where that is more than the claim. With infinity, it is
            independent of earlier claims.
        share: The share that it has of that time.
        least_s: What earlier claims must leave of it, if it is to be reported. The default is half.
        saves: The share of it that a fix takes out of the steps. None if that is not known.
        is_one_line: Whether all of it is spent in the finding's line, and so in no other finding's.
        rows: The mask of the rows that it holds in, if not in all.
        calm_rows: The mask of those that they were set against.
        whole_s: What it is worded as a share of, if that is not the streams' time.
        operators: The share that a fix saves of each of these calls on a GPU, if that is where it lies.
        spares_launches: Whether that fix removes work of the host as well.
        prediction: The step to expect, where the rule knows more than its seconds tell.
    """

    stream: Stream | None
    seconds: float | None
    part: Cost | None = None
    spread: dict[Cost, float] = field(default_factory=dict)
    side: Side = Side.HOST
    within_s: float | None = None
    share: float = 1.0
    least_s: float | None = None
    saves: float | None = 1.0
    is_one_line: bool = False
    rows: np.ndarray | None = None
    calm_rows: np.ndarray | None = None
    whole_s: float | None = None
    operators: dict[OperatorCalls, float] = field(default_factory=dict)
    spares_launches: bool = False
    prediction: Prediction | None = None

    def by_part(self) -> dict[Cost | None, float]:
        """Gives its seconds in each part. Those under None lie somewhere in the stream."""
        rest_s = max(0.0, float(self.seconds or 0.0) - sum(self.spread.values()))
        return {self.part: rest_s, **self.spread}  # type: ignore[dict-item]


@dataclass(frozen=True)
class SampledLine:
    """The line that the stack samples blame, with its share of the claim if they can tell that."""

    line: Line
    share: float | None = None


@dataclass(frozen=True, eq=False)
class Finding:
    """One thing to fix. Its sentences say what its rule measured, and `wording` adds what was settled later.

    Attributes:
        evidence: A sentence without its end.
        remarks: Sentences that follow the evidence.
        fix: The change as data, where a program could make it.
        location: The line, where something other than the samples tells it.
        is_fatal: Whether it ends or stops the job. Such a finding leads, whatever it costs.
    """

    kind: str
    title: str
    subject: str
    claim: Claim
    evidence: str
    advice: str
    remarks: str = ""
    fix: Fix | None = None
    sampled: SampledLine | None = None
    location: Where | None = None
    module: str | None = None
    rank: int | None = None
    is_fatal: bool = False

    @property
    def stream(self) -> Stream | None:
        return self.claim.stream

    @property
    def where(self) -> Where | None:
        return self.sampled.line.where if self.sampled else self.location


class Context:
    """All that rules can look at. `digests`, `peers` and `collectives` are by stream.

    Plain trace files have no streams: they have a `trace`, and their collectives are under "".
    """

    def __init__(
        self,
        streams: list[Stream],
        digests: dict[str, Digest],
        peers: dict[str, Peers],
        trace: Digest | None = None,
        collectives: dict[str, list[Match]] | None = None,
        memory: Memory | None = None,
    ) -> None:
        timed = [stream for stream in streams if stream.step_count >= _LEAST_STEPS and stream.steady_s > 0]
        # A rollout's time is its work, and its length may change at will, so rules do not look at it.
        self.streams = [stream for stream in timed if not stream.is_rollout]
        self.all_streams = streams  # with those that are too short for a finding of their own
        self.digests, self.trace, self.memory = digests, trace, memory
        self.collectives = collectives or {}
        # By stream too. They are read once, so that claims on the same calls can be told.
        traced = {"": trace} if trace else digests
        self.operators = {name: digest.rows(operator_calls) for name, digest in traced.items()}
        self.peers = {name: one for name, one in peers.items() if one.can_be_compared}
        # What all streams took, without start-up and without the profiler.
        self.run_s = sum(stream.steady_s for stream in streams)
        # Reads another rank's record again.
        self.streams_of_rank: Callable[[int], list[Stream]] = lambda rank: []
        self.hang: Hang | None = None
        self.shortage: Shortage | None = None  # the lack of memory that ended the job, on any rank
        # What earlier rules have found, so that a rule need not name the same cause again.
        self.found: list[Finding] = []
        self._costs = [cost for stream in self.streams for cost in costs_of(stream, digests[stream.name])]
        for rollout in (stream for stream in timed if stream.is_rollout):
            self._costs += [
                cost for cost in costs_of(rollout, digests[rollout.name]) if cost.kind == "checkpoint"
            ]
        self.cpu_use: Callable[[Stream], CpuUse | None] = cache(cpu_use)

    def costs(self, *kinds: str) -> list[Cost]:
        """Gives every stream's parts of these kinds."""
        return [cost for cost in self._costs if cost.kind in kinds]

    def parts_of(self, stream: Stream | None) -> list[Cost]:
        return [cost for cost in self._costs if cost.stream is stream]

    def least_s(self, share: float = LEAST_SHARE) -> float:
        """Gives the least time that is worth a finding."""
        return max(LEAST_S, share * self.run_s)

    def matters(self, seconds: float, share: float = LEAST_SHARE) -> bool:
        return seconds >= self.least_s(share)
