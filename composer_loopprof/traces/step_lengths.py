"""How long each step of a trace took."""

from bisect import bisect_right

from .tree import Tree


def step_lengths(tree: Tree) -> list[float]:
    """Gives each step's seconds, up to the end of the last work that it launched.

    The host runs ahead of a GPU, so its own span of a step may be much shorter or longer than that.
    """
    steps = sorted(tree.steps, key=lambda step: step.start)
    starts, ends = [step.start for step in steps], [step.end for step in steps]
    own, free_at = set(tree.device.since_the_start()), 0.0
    for work in tree.device.all:
        index = bisect_right(starts, (work.launch or work).start) - 1
        if work not in own or index < 0:
            free_at = max(free_at, work.end)
        elif (work.launch or work).start <= steps[index].end:
            ends[index] = max(ends[index], work.end)
    lengths = []
    for start, end in zip(starts, ends, strict=True):
        lengths.append(max(0.0, end - max(start, free_at)) / 1e6)
        free_at = max(free_at, end)
    return lengths
