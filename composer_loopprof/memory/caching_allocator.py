"""A model of torch's CUDA allocator with its default settings, after c10/cuda/CUDACachingAllocator.cpp."""

from bisect import bisect_left, insort

MIB = 2**20
# Blocks up to this size have a pool of their own, and a smaller rest is not split off a larger block.
SMALL = MIB
_BLOCK_STEP, _SEGMENT_STEP = 512, 2 * MIB
# A request under the first size gets a segment of the second.
_SHARES_A_SEGMENT, _SHARED_SEGMENT = 10 * MIB, 20 * MIB


class DoesNotFit(Exception):
    pass


def rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def could_hold(block: int, size: int) -> bool:
    """Tells whether a block may be the one that was given for a request of `size` bytes."""
    return 0 <= block - size <= (SMALL if size > SMALL else _BLOCK_STEP - 1)


class LargePool:
    """The pool of blocks over SMALL. A segment goes back to the device only once all of it is free.

    Of equal free blocks, torch takes the one at the lowest address. The driver chooses where a segment lies,
    so `grows_down` says whether a new one lies below the others.
    """

    def __init__(self, limit: float, grows_down: bool) -> None:
        self._limit, self._grows_down = limit, grows_down
        self.reserved = self._extent = 0
        self._segments: dict[int, int] = {}  # sizes by address, as in the next two
        self._used: dict[int, int] = {}
        self._free: dict[int, int] = {}
        self._free_ending_at: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        """Gives the address of the smallest free block that is large enough. Raises DoesNotFit."""
        size = rounded_up(size, _BLOCK_STEP)
        if (at := bisect_left(self._by_size, (size,))) < len(self._by_size):
            length, address = self._by_size[at]
            self._take(address)
        else:
            length = _SHARED_SEGMENT if size < _SHARES_A_SEGMENT else rounded_up(size, _SEGMENT_STEP)
            address = self._new_segment(length)
        if length - size > SMALL:
            self._put(address + size, length - size)
            length = size
        self._used[address] = length
        return address

    def free(self, address: int) -> None:
        length = self._used.pop(address)
        if address + length in self._free:
            length += self._take(address + length)
        if (earlier := self._free_ending_at.get(address)) is not None:
            address, length = earlier, length + self._take(earlier)
        self._put(address, length)

    def _new_segment(self, length: int) -> int:
        if self.reserved + length > self._limit:
            for address in [at for at, free in self._free.items() if self._segments.get(at) == free]:
                self.reserved -= self._take(address)
                del self._segments[address]
            if self.reserved + length > self._limit:
                raise DoesNotFit
        self._extent += length + 1  # the gap keeps the blocks of two segments from merging
        address = -self._extent if self._grows_down else self._extent - length
        self._segments[address] = length
        self.reserved += length
        return address

    def _put(self, address: int, length: int) -> None:
        self._free[address], self._free_ending_at[address + length] = length, address
        insort(self._by_size, (length, address))

    def _take(self, address: int) -> int:
        length = self._free.pop(address)
        del self._free_ending_at[address + length]
        del self._by_size[bisect_left(self._by_size, (length, address))]
        return length
