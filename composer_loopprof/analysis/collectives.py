"""Collectives, matched between ranks. Only durations are compared, so the clocks need not agree.

A collective ends at about the same time on every rank. The rank that comes last waits for nobody, so its
duration is the transfer, and what any other rank takes beyond that is waiting.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..traces.collectives import Series
from .report import CollectiveRow


@dataclass(frozen=True)
class Match:
    """The calls of one collective in one step and process group. The arrays are ranks by calls."""

    name: str
    # The step's number, and how often it came before: an evaluation's numbers start again with each pass.
    step: tuple[str, int]
    ranks: list[int]
    phases: list[str]
    seconds: np.ndarray
    exposed_s: np.ndarray

    @property
    def wait_s(self) -> np.ndarray:
        return self.seconds - self.seconds.min(axis=0)

    @property
    def lost_s(self) -> np.ndarray:
        """The waiting that no computing hides."""
        return np.minimum(self.wait_s, self.exposed_s)


def match_collectives(traces: Iterable[tuple[int, list[Series]]]) -> list[Match]:
    """Matches calls by their order. Each trace is given with its rank, and a rank's are in order of time."""
    alike: dict[tuple[tuple[str, int], str, str, int], dict[int, Series]] = defaultdict(dict)
    repeats: Counter[tuple[int, str]] = Counter()
    for rank, of_trace in traces:
        for series in of_trace:
            step = (series.step, repeats[rank, series.step])
            alike[step, series.group, series.name, len(series.calls)][rank] = series
        repeats.update({(rank, series.step) for series in of_trace})
    return [_match(step, by_rank) for (step, *_), by_rank in alike.items() if len(by_rank) > 1]


def _match(step: tuple[str, int], by_rank: dict[int, Series]) -> Match:
    first = next(iter(by_rank.values()))
    calls = np.frombuffer(b"".join(series.calls for series in by_rank.values()), "<f8")
    phases, seconds, exposed_s = calls.reshape(len(by_rank), -1, 3).transpose(2, 0, 1)
    names = [first.phases[int(index)] for index in phases[0]]
    return Match(first.name, step, list(by_rank), names, seconds, exposed_s)


def collective_rows(matches: list[Match]) -> list[CollectiveRow] | None:
    """Gives a row for each name, longest first. The last rank is the one that caused most of the waiting."""
    rows: dict[str, CollectiveRow] = {}
    caused_s: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for match in matches:
        empty = CollectiveRow(name=match.name, count=0, transfer_s=0.0, wait_s=0.0, last_rank=0)
        row, waits = rows.setdefault(match.name, empty), match.wait_s.mean(axis=0)
        row["count"] += len(waits)
        row["transfer_s"] += float(match.seconds.min(axis=0).sum())
        row["wait_s"] += float(waits.sum())
        for last, wait in zip(match.seconds.argmin(axis=0), waits, strict=True):
            caused_s[match.name][match.ranks[last]] += wait
    for name, by_rank in caused_s.items():
        rows[name]["last_rank"] = max(by_rank, key=by_rank.__getitem__)
    return sorted(rows.values(), key=lambda row: -row["transfer_s"] - row["wait_s"]) or None


def lateness_at_collectives(matches: list[Match]) -> tuple[list[int], np.ndarray]:
    """Gives the ranks and, by rank and step, how much less each lost in waiting than the middle rank.

    It is NaN where a rank's step was not traced.
    """
    ranks = sorted({rank for match in matches for rank in match.ranks})
    by_step: dict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.full(len(ranks), np.nan))
    for match in matches:
        rows, lost = np.searchsorted(ranks, match.ranks), match.lost_s.sum(axis=1)
        late = by_step[match.step]
        late[rows] = np.nan_to_num(late[rows]) + np.quantile(lost, 0.5, method="higher") - lost
    return ranks, np.transpose(list(by_step.values()))
