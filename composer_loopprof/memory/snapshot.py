"""A snapshot of torch's CUDA allocator, read as allocations: the live ones, and those of its history."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from ..text import storable, valid_unicode
from ..whose_code import is_users_file
from .allocations import BEFORE, Allocation, Line

# A small pickle can repeat one list a million times, so the limit on its size is not enough.
MAX_BLOCKS_AND_EVENTS = 5_000_000
_BACKWARD = {"backward", "unpack_hook", "_engine_run_backward"}
_MAKE_WEIGHTS = {"__init__", "_apply", "reset_parameters", "from_pretrained"}
_Bytes = Annotated[int, Meta(ge=0, le=2**62)]


class _Frame(Struct, frozen=True):
    filename: str
    line: int
    name: str


class _Block(Struct):
    size: _Bytes
    state: str
    requested_size: _Bytes | None = None
    frames: Any = None


class _Segment(Struct):
    address: int
    total_size: _Bytes
    blocks: Any
    device: int = 0


class _Event(Struct):
    action: str
    size: _Bytes = 0
    addr: int = 0
    device_free: _Bytes | None = None
    frames: Any = None


@dataclass(frozen=True)
class Failure:
    """The allocation that ended a history. `free` is what the card itself had left."""

    asked: int
    free: int | None
    phase: str | None
    line: Line | None


class Snapshot:
    """One device's part of a snapshot: by default the one that ran out, or else the fullest.

    If its history ends in a failure, everything is as of that moment. Until `sort_into_parts` has run, an
    allocation has only its size, moments, phase and line. Raises ValueError for anything but a snapshot.
    """

    def __init__(self, content: Any, device: int | None = None) -> None:
        self._places: dict[int, tuple[str, Line | None]] = {}  # by the id of a stack, which events share
        self.failure: Failure | None = None
        self.allocations: list[Allocation] = []
        # The unused bytes in segments that each line's blocks keep from going back to the card.
        self.stranded: Counter[Line] = Counter()
        try:
            self._read({"segments": content} if isinstance(content, list) else content, device)
        except ValidationError as error:
            raise ValueError(f"a part of it is not as torch writes it ({error})") from None

    @property
    def live(self) -> list[Allocation]:
        return [one for one in self.allocations if one.died is None]

    def _read(self, content: Any, device: int | None) -> None:
        if not isinstance(content, dict) or "segments" not in content:
            raise ValueError("it has no `segments`")
        segments = convert(content["segments"], list[_Segment])
        traces = convert(content.get("device_traces", []), list[Any])
        lists = [*traces, *(segment.blocks for segment in segments)]
        if sum(len(one) for one in lists if isinstance(one, list | tuple)) > MAX_BLOCKS_AND_EVENTS:
            raise ValueError(f"it has more than the limit of {MAX_BLOCKS_AND_EVENTS:,} blocks and events")
        histories = dict(enumerate(convert(traces, list[list[_Event]])))
        sizes: Counter[int] = Counter(dict.fromkeys(histories, 0))
        for segment in segments:
            sizes[segment.device] += segment.total_size
        if device is None:
            failed = [one for one in sizes if _failure_in(histories.get(one, [])) is not None]
            device = max(failed or sizes, key=sizes.__getitem__, default=0)
        self.device, self.reserved = device, sizes[device]
        events = histories.get(device, [])
        self.has_history = bool(events)
        self._has_stacks = any(event.frames for event in events)
        end = _failure_in(events)
        before, after = events[:end], [] if end is None else events[end:]
        live = self._follow(before)
        self._add_blocks([segment for segment in segments if segment.device == device], live)
        if after:
            self._go_back_to_failure(after, live)
        self._find_peak_of_reserved(before)

    def _follow(self, events: list[_Event]) -> dict[int, Allocation]:
        """Adds the history's allocations, and gives those that outlast it by their addresses."""
        live: dict[int, Allocation] = {}
        for moment, event in enumerate(events):
            if event.action == "alloc":
                # Autograd's own thread has no Python stack.
                phase, line = self._place(event.frames, "backward" * self._has_stacks)
                live[event.addr] = Allocation(event.size, moment, phase=phase, line=line)
                self.allocations.append(live[event.addr])
            elif event.action == "free_requested":
                if event.addr in live:
                    live.pop(event.addr).died = moment
                else:
                    self.allocations.append(Allocation(event.size, BEFORE, moment))
        return live

    def _add_blocks(self, segments: list[_Segment], live: dict[int, Allocation]) -> None:
        self.unused = 0
        for segment in segments:
            address, unused, own = segment.address, 0, []
            for block in convert(segment.blocks, list[_Block]):
                if block.state == "inactive":
                    unused += block.size
                elif block.state == "active_allocated":
                    if address not in live:
                        phase, line = self._place(block.frames, "")
                        live[address] = Allocation(block.requested_size or block.size, phase=phase, line=line)
                        self.allocations.append(live[address])
                    own.append(live[address])
                address += block.size
            self.unused += unused
            if own and (line := max(own, key=lambda one: one.size).line):
                self.stranded[line] += unused

    def _go_back_to_failure(self, events: list[_Event], live: dict[int, Allocation]) -> None:
        """Takes back what the exception has freed since."""
        for event in events:
            if event.action == "free_requested":
                self.unused -= event.size
                if event.addr not in live:
                    self.allocations.append(Allocation(event.size))
            self.unused -= _change_of_reserved(event)
            self.reserved -= _change_of_reserved(event)
        self.unused = max(0, self.unused)
        phase, line = self._place(events[0].frames, "backward" * self._has_stacks)
        if not events[0].frames:  # the call of `backward` is the last line that allocated
            born = [one for one in self.allocations if one.born != BEFORE and one.line]
            line = born[-1].line if born else None
        self.failure = Failure(events[0].size, events[0].device_free, phase or None, line)

    def _find_peak_of_reserved(self, events: list[_Event]) -> None:
        self.peak_reserved = reserved = self.reserved
        for event in reversed(events):
            reserved -= _change_of_reserved(event)
            self.peak_reserved = max(self.peak_reserved, reserved)

    def _place(self, frames: Any, phase_without_stack: str) -> tuple[str, Line | None]:
        """Gives a stack's phase, and the user's innermost line in it."""
        if not frames:
            return phase_without_stack, None
        if id(frames) not in self._places:
            stack = [frame for frame in convert(frames, list[_Frame]) if _is_python(frame.filename)]
            own = next((frame for frame in stack if _is_users(frame.filename)), None)
            line = (valid_unicode(own.filename), own.line, storable(own.name)) if own else None
            self._places[id(frames)] = _phase_of(stack), line
        return self._places[id(frames)]


def _failure_in(events: list[_Event]) -> int | None:
    """Finds the failure that ends a history. After one that the job has caught, it allocates again."""
    for at in reversed(range(len(events))):
        if events[at].action in ("oom", "alloc"):
            return at if events[at].action == "oom" else None
    return None


def _change_of_reserved(event: _Event) -> int:
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    return signs.get(event.action, 0) * event.size


def _is_python(file: str) -> bool:
    return file.endswith(".py") or file.startswith(("<string>", "<stdin>", "<ipython", "<eval_with_key>"))


_is_users = lru_cache(10_000)(is_users_file)


def _phase_of(stack: list[_Frame]) -> str:
    """Gives forward, backward, optimizer, other, or `set-up` for the making and moving of weights."""
    names = {frame.name for frame in stack}
    if not stack or names & _BACKWARD:
        return "backward"
    if names & {"forward", "_call_impl"}:
        return "forward"
    if any("/optim/" in frame.filename for frame in stack):
        return "optimizer"
    # A child of multiprocessing does all its work inside an `__init__`.
    makers = (frame for frame in stack if frame.name in _MAKE_WEIGHTS)
    return "set-up" if any("/multiprocessing/" not in frame.filename for frame in makers) else "other"


def bytes_by_line(allocations: Iterable[Allocation]) -> Counter[Line]:
    sizes: Counter[Line] = Counter()
    for one in allocations:
        if one.line:
            sizes[one.line] += one.size
    return sizes
