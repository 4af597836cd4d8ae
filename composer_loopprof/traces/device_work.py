"""A trace's kernels and copies, and the calls in which the host waits for them."""

import re
from functools import cached_property
from itertools import pairwise

from .intervals import Intervals
from .nesting import tracks
from .node import Node

# NCCL and RCCL under all their names, and the collectives of vLLM, MSCCL, DeepEP and symmetric memory.
_COLLECTIVE = re.compile(
    r"[nr]ccl|msccl|cross_device_reduce|deep_ep::|all_?(reduce|gather)|reduce_?scatter", re.I
)
# Freeing memory waits for the device too.
_WAITS = re.compile(r"(cuda|cu|hip)(\w+Synchronize|Free$)")
_BETWEEN_HOST_AND_DEVICE = re.compile("HtoD|DtoH")
# A call may return while the last piece of its pageable copy is on its way.
_MOST_OF_A_COPY = 0.9


class DeviceWork:
    """The work on the GPU and the host's CUDA calls, each in the order in which they began."""

    def __init__(self, work: list[Node], calls: list[Node]) -> None:
        self.all, self.calls = work, calls
        self.kernels = [event for event in self.all if event.cat == "kernel"]
        names = {name for name in {kernel.name for kernel in self.kernels} if is_collective(name)}
        self.collectives = [kernel for kernel in self.kernels if kernel.name in names]
        self.computing = Intervals.of(kernel for kernel in self.kernels if kernel.name not in names)
        self.working = Intervals.of(self.all)
        # A graph's launch is there once, for all its kernels.
        self.launches = list(dict.fromkeys(one.launch for one in work if one.launch))

    def since_the_start(self) -> list[Node]:
        """Leaves out the work that was launched before the trace began. Correlation ids only grow."""
        first = min(filter(None, (call.ids().correlation for call in self.calls)), default=0)
        return [e for e in self.all if e.launch or (e.ids().correlation or first) >= first]

    @cached_property
    def blocking_copies(self) -> list[tuple[Node, Node]]:
        """The copies to or from the host that are pageable or that it waited for, each with its launch."""
        followed_by_wait = {
            call
            for track in tracks(self.calls).values()
            for call, following in pairwise(track)
            if "StreamSynchronize" in following.name
        }
        return [
            (copy, call)
            for copy in self.all
            if copy.cat == "gpu_memcpy" and _BETWEEN_HOST_AND_DEVICE.search(copy.name)
            if (call := copy.launch)
            if is_pageable(copy) or "Async" not in call.name or call in followed_by_wait
        ]

    @cached_property
    def waits(self) -> list[tuple[Node, float]]:
        """The calls that stop a launching thread, each with the microseconds of earlier work that it sat out.

        Most of the wait in `.item()` is in the copy's own call, and not in the synchronization after it.
        """
        threads = {call.thread for call in self.launches}
        waits = [(call, call.end) for call in self.calls if _WAITS.match(call.name)]
        waits += [(call, min(copy.start, call.end)) for copy, call in self.blocking_copies]
        copying = Intervals.of(copy for copy, _ in self.blocking_copies)
        return [
            (call, max(0.0, self.working.between(call.start, end) - copying.between(call.start, end)))
            for call, end in sorted(waits, key=lambda wait: wait[0].end)
            if call.thread in threads
        ]

    def lost_kernels(self) -> int:
        """Counts the launches whose kernel is not in the trace. One into a graph's capture runs nothing."""
        launched, lost, is_capturing = set(self.launches), 0, False
        for call in self.calls:
            if "BeginCapture" in call.name or "EndCapture" in call.name:
                is_capturing = "Begin" in call.name
            elif "LaunchKernel" in call.name or "GraphLaunch" in call.name:
                lost += not is_capturing and call not in launched
        return lost


def is_pageable(copy: Node) -> bool | None:
    """Tells whether a copy's memory on the host is pageable, or gives None if the trace does not show it."""
    call = copy.launch
    if not call or not call.name.startswith("hip"):
        return "Pageable" in copy.name
    # ROCm names all copies alike. But only one of pageable memory holds up a call that should return at once.
    return call.end > copy.start + _MOST_OF_A_COPY * copy.dur if "Async" in call.name else None


def is_collective(name: str) -> bool:
    """Goes by the function's name alone: a reduction's template arguments may name anything."""
    return bool(_COLLECTIVE.search(name.partition("<")[0]))
