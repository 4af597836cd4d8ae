"""The peak of some allocations, the model of torch's allocator, and the batch that fits."""

from random import Random

import pytest

from composer_loopprof.memory.allocations import Allocation, peak_of, sources_of, thinned
from composer_loopprof.memory.batches import largest_batch
from composer_loopprof.memory.caching_allocator import MIB, DoesNotFit, LargePool

LINE = ("train.py", 7, "forward")
# At this batch of 2, the update is the fullest moment. From 7 on, backward is.
STEP = [
    Allocation(100 * MIB, part="parameters"),
    Allocation(200 * MIB, part="optimizer"),
    Allocation(30 * MIB, 0, 2, "activations", True, "forward", "head", LINE),
    Allocation(100 * MIB, 1, 5, "gradients", False, "backward", "head", LINE),
    Allocation(100 * MIB, 3, 4, "other", False, "optimizer"),
]


def test_the_peak_has_its_phase_parts_and_sources():
    peak = peak_of(STEP)
    assert (peak.bytes, peak.phase) == (500 * MIB, "optimizer")
    assert [size // MIB for size in peak.parts.values()] == [100, 100, 200, 0, 100]
    assert sources_of(peak.held) == [(100 * MIB, "head", LINE)]
    assert peak_of([]).bytes == 0


def test_very_many_allocations_are_thinned_and_keep_their_peak():
    random, every = Random(0), []
    for step in range(
        5000
    ):  # as in a recurrent model: each saves a block for backward, and frees one at once
        born = 3 * step
        every.append(Allocation(random.randint(1, 900), born, 20_000 - step, "activations", True, "forward"))
        every.append(Allocation(random.randint(1, 900), born + 1, born + 2, "other", True, "forward"))
    before, after = peak_of(every), peak_of(few := thinned(every))
    assert len(few) < len(every) / 3 and (after.parts, after.moment) == (before.parts, before.moment)


def test_the_peak_moves_as_the_batch_grows():
    assert largest_batch(STEP, 2, 1000 * MIB, is_cached=False) == (970 - 400) // 15
    assert largest_batch(STEP, 2, 499 * MIB, is_cached=False) == 0
    assert largest_batch(STEP[:2], 2, 1000 * MIB) is None


def test_state_that_lands_in_the_segment_of_an_activation_costs_room():
    assert 0 < largest_batch(STEP, 2, 1000 * MIB) < largest_batch(STEP, 2, 1000 * MIB, is_cached=False)


@pytest.mark.parametrize("grows_down", [True, False])
def test_a_segment_goes_back_only_when_all_of_it_is_free(grows_down):
    pool = LargePool(150 * MIB, grows_down)
    pool.free(pool.allocate(100 * MIB))
    first, second = pool.allocate(30 * MIB), pool.allocate(30 * MIB)
    pool.free(first)
    assert pool.reserved == 100 * MIB
    with pytest.raises(DoesNotFit):
        pool.allocate(60 * MIB)
    pool.free(second)
    pool.allocate(119 * MIB)
    pool.allocate(2 * MIB)
    assert pool.reserved == 140 * MIB
