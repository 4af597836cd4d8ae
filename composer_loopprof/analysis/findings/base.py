"""What a rule is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from ...text import duration
from ...traces.digest import Digest
from ..collectives import Match
from ..costs import Cost, costs_of
from ..cpu import CpuUse, cpu_use
from ..ranks import Peers
from ..report import FindingRow, Where
from ..streams import Stream

# Less than this is not worth the reader's time.
LEAST_S = 0.1
LEAST_SHARE = 0.05
_LEAST_STEPS = 2


@dataclass(frozen=True)
class Prediction:
    """A stream's mean step, with the time between steps spread over them, before and after a fix."""

    step_s: float
    expected_step_s: float
    # What keeps the step from getting shorter still.
    limit: str | None = None

    def __str__(self) -> str:
        gain = 1 - self.expected_step_s / self.step_s
        text = f"Once fixed, expect a mean step of {duration(self.expected_step_s)}, which is {gain:.0%} less"
        return f"{text}: {self.limit} then sets the pace." if self.limit else f"{text}."


@dataclass(frozen=True, eq=False)
class Finding:
    """One thing to fix."""

    kind: str
    title: str
    stream: Stream | None
    subject: str
    seconds: float
    # A sentence without its end: merging changes `seconds`, so `row` adds the share of the run.
    evidence: str
    advice: str
    # Sentences that follow the evidence.
    remarks: str = ""
    rank: int | None = None
    # The line and the module that the time was spent in, if they are known.
    where: Where | None = None
    module: str | None = None
    # The part whose time it claims, and in which rows. One part gives one finding.
    cost: Cost | None = None
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    # Gives the seconds of a part that are only an echo of this finding.
    echo_s: Callable[[Cost], float] | None = None
    # False if its seconds lie outside the stream's `steady_s`, or if the cure is to run fewer steps.
    shortens_steps: bool = True
    # What its seconds are a share of, if that is not the streams' time.
    whole_s: float | None = None
    # Added once all rules have run, unless its rule knows better.
    prediction: Prediction | None = None

    @classmethod
    def about(
        cls, cost: Cost, kind: str, title: str, seconds: float, evidence: str, advice: str, **rest: Any
    ) -> "Finding":
        """Makes a finding that claims time of one part, which is also its subject by default."""
        subject = rest.pop("subject", cost.name)
        return cls(kind, title, cost.stream, subject, seconds, evidence, advice, cost=cost, **rest)

    def including(self, other: "Finding") -> "Finding":
        """Gives this finding together with a smaller one that has the same cause."""
        remark = f" That includes the same in {other.subject} ({duration(other.seconds)})."
        return replace(self, seconds=self.seconds + other.seconds, remarks=self.remarks + remark)

    def row(self, wall_s: float = 0.0) -> FindingRow:
        """Gives its entry in the report. `wall_s` is what the whole run took, if that is known."""
        wall_s = self.whole_s or wall_s
        share = f": {self.seconds / wall_s:.0%} of the run" if self.seconds and wall_s else ""
        return FindingRow(
            kind=self.kind,
            stream=self.stream.name if self.stream else None,
            subject=self.subject,
            rank=self.rank,
            seconds=float(self.seconds),
            evidence=f"{self.evidence}{share}.{self.remarks}",
            advice=f"{self.advice} {self.prediction}" if self.prediction else self.advice,
            where=self.where,
            module=self.module,
            expected_step_s=self.prediction.expected_step_s if self.prediction else None,
        )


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
    ) -> None:
        self.streams = [
            stream for stream in streams if stream.step_count >= _LEAST_STEPS and stream.steady_s > 0
        ]
        self.all_streams = streams  # with those that are too short for a finding of their own
        self.digests, self.trace = digests, trace
        self.collectives = collectives or {}
        self.peers = {name: one for name, one in peers.items() if one.can_be_compared}
        # What all streams took, without start-up and without the profiler.
        self.run_s = sum(stream.steady_s for stream in streams)
        # Reads another rank's record again.
        self.streams_of_rank: Callable[[int], list[Stream]] = lambda rank: []
        # The findings of the rules so far, one for each cause.
        self.found: list[Finding] = []
        self._costs = [cost for stream in self.streams for cost in costs_of(stream, digests[stream.name])]
        self.cpu_use: Callable[[Stream], CpuUse | None] = cache(cpu_use)

    def costs(self, *kinds: str) -> list[Cost]:
        """Gives every stream's parts of these kinds."""
        return [cost for cost in self._costs if cost.kind in kinds]

    def matters(self, seconds: float, share: float = LEAST_SHARE) -> bool:
        """Whether so much time is worth a finding."""
        return seconds >= max(LEAST_S, share * self.run_s)

    def explained_s(self, stream: Stream) -> float:
        """The seconds of a stream that earlier rules have claimed."""
        return sum(finding.seconds for finding in self.found if finding.stream is stream)
