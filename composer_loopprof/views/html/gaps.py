"""The stretches of a trace to which findings lead: the longest of each kind."""

from bisect import bisect_left
from collections.abc import Iterable

from ...traces.idle import LOADER
from ...traces.intervals import Interval, Intervals
from ...traces.tree import Tree

# A stretch, and what happens in it.
Gap = tuple[Interval, str]


def longest_gaps(tree: Tree) -> dict[str, Gap]:
    """Gives those that the trace has of idle, sync, data, copy and collective."""
    work = tree.device
    loading = Intervals.of(span for span in tree.spans if span.name.startswith(LOADER))
    if not work.all:
        return _longest(
            "data", "The loop waits for data", ((end - start, (start, end)) for start, end in loading)
        )
    first, last = work.all[0].start, max(one.end for one in work.all)
    idle = list(work.working.gaps(first, last))
    ours = (span for span in tree.spans if (span.cat, span.name) == ("phase", "profiler"))
    explained, ends = loading | Intervals.of(ours), [end for _, end in idle]

    def unexplained(gaps: Iterable[Interval]) -> Iterable[tuple[float, Interval]]:
        return ((gap[1] - gap[0] - explained.between(*gap), gap) for gap in gaps)

    waits = ((call, bisect_left(ends, call.end)) for call, _ in work.waits)
    after_waits = (idle[at] for call, at in waits if at < len(idle) and idle[at][0] <= call.end)
    from_the_start = work.working.gaps(min([first, *(step.start for step in tree.steps)]), last)
    copies = ((work.computing.outside(copy), (copy.start, copy.end)) for copy, _ in work.blocking_copies)
    collectives = ((work.computing.outside(one), (one.start, one.end)) for one in work.collectives)
    return {
        **_longest("idle", "The GPU is idle", unexplained(idle)),
        **_longest("sync", "The GPU is idle after the host has waited for it", unexplained(after_waits)),
        **_longest(
            "data", "The GPU is idle while a batch loads", ((loading.between(*g), g) for g in from_the_start)
        ),
        **_longest("copy", "A copy holds up the GPU", copies),
        **_longest("collective", "The collective that computing hides least", collectives),
    }


def _longest(kind: str, words: str, stretches: Iterable[tuple[float, Interval]]) -> dict[str, Gap]:
    """Each stretch comes with the part of its length that counts."""
    counted, stretch = max(stretches, default=(0.0, (0.0, 0.0)))
    return {kind: (stretch, words)} if counted > 0 else {}
