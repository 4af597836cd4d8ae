"""Kernels that overlap stay on their stream."""

from composer_loopprof.traces.nesting import nest
from composer_loopprof.traces.trace_file import Event
from composer_loopprof.traces.tree import Tree


def kernels(*times):
    return [Event("X", "kernel", "kernel", 0, 7, start, length) for start, length in times]


def test_a_kernel_that_begins_early_ends_the_one_before_it():
    nest(events := kernels((0, 85), (83, 9)))
    assert [(event.tid, event.start, event.end) for event in events] == [(7, 0, 83), (7, 83, 92)]


def test_kernels_that_perfetto_needs_on_a_side_track_are_read_as_their_streams():
    nest(events := kernels((0, 85), (5, 90)))
    assert events[1].tid != 7
    assert [kernel.stream for kernel in Tree({}, events).device.kernels] == [7, 7]
