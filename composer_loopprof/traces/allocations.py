"""The allocations of a trace's fullest step, each with its lifetime, part, module and line."""

import zlib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from operator import attrgetter

import msgspec
from msgspec import Struct, field, structs

from ..memory.allocations import BEFORE, Allocation, thinned
from ..memory.caching_allocator import could_hold
from .node import FRAME, Node
from .scopes import BACKWARD_STEP
from .tensors import Tensor, inputs_of
from .tree import Tree
from .weights import ACCUMULATE, Weights, outermost

_MOST_BYTES = 10**8  # of a StepMemory, once unpacked
_ABSURD_SIZE = 2**50
_CPU = 0
_DEVICES = {_CPU: "cpu", 1: "cuda", 6: "cuda", 12: "xpu", 13: "mps"}  # by c10::DeviceType; 6 is HIP
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::convolution")


class StepMemory(Struct):
    """One step's memory on one device. A trace does not tell what the bytes that stay throughout are."""

    device: str
    allocations: list[Allocation]
    # What stays throughout. A trace tells it only on a GPU.
    standing_bytes: int | None
    reserved_bytes: int | None
    # Of the parameters that got a gradient, and the name of their optimizer.
    trained_bytes: int
    optimizer: str
    # The first dimension of the model's input, and its bytes if it was on the device before the step.
    input_rows: int | None
    standing_input_bytes: int
    backward_passes: int
    is_recomputed: bool
    is_full_precision: bool
    module_types: dict[str, str]

    def pack(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self))

    @classmethod
    def unpack(cls, packed: bytes) -> "StepMemory":
        return msgspec.msgpack.decode(zlib.decompressobj().decompress(packed, _MOST_BYTES), type=cls)


class _Change(Struct, gc=False):
    """The arguments of a memory event."""

    size: int = field(name="Bytes")
    address: int = field(name="Addr")
    device_type: int = field(default=_CPU, name="Device Type")
    device_id: int = field(default=0, name="Device Id")
    allocated: int = field(default=0, name="Total Allocated")
    reserved: int = field(default=0, name="Total Reserved")


_decode_change = msgspec.json.Decoder(_Change).decode


def step_memory(tree: Tree) -> StepMemory | None:
    """Gives None if the trace has no allocations on the device that computes."""
    nodes, changes = _events(tree)
    if not changes:
        return None
    first, is_cpu = changes[0], changes[0].device_type == _CPU
    start, end = _fullest_step(tree, nodes, changes)
    step = _Step(tree, nodes, start, end)
    allocations = [
        step.allocation(*lifetime)
        for lifetime in _lifetimes(changes, is_cpu)
        if lifetime[1] < end and (lifetime[2] is None or lifetime[2] >= start)
    ]
    if is_cpu and not start:
        allocations += step.predecessors(allocations)
    before = [one for one in allocations if one.born == BEFORE]
    _name_after_successors(before, allocations)
    in_use = first.allocated - first.size + sum(change.size for change in changes[:start])
    model_input = step.model_input()
    is_copied = model_input and any(
        one.size >= model_input.bytes for one in allocations if BEFORE < one.born < step.forward_begins
    )
    return StepMemory(
        device="cpu" if is_cpu else f"{_DEVICES.get(first.device_type, 'gpu')}:{first.device_id}",
        allocations=thinned(allocations),
        standing_bytes=None if is_cpu else max(0, in_use - sum(one.size for one in before)),
        reserved_bytes=max(change.reserved for change in changes) or None,
        trained_bytes=step.trained_bytes(),
        optimizer=step.optimizer(),
        input_rows=model_input.shape[0] if model_input else None,
        standing_input_bytes=model_input.bytes if model_input and not is_copied else 0,
        backward_passes=len(step.backward_passes),
        is_recomputed=any(call.scope.is_recomputed for call in step.calls),
        is_full_precision=step.is_full_precision(),
        module_types={name: str(kind) for name, kind in tree.module_types.items()},
    )


def _events(tree: Tree) -> tuple[list[Node], list[_Change]]:
    """Gives the events of the GPU that has most of them, or without a GPU those of the CPU, in order."""
    by_device = defaultdict(list)
    for node in sorted((one for one in tree.instants if one.name == "[memory]"), key=attrgetter("ts")):
        with suppress(msgspec.ValidationError):
            if 0 < abs((change := _decode_change(node.args)).size) < _ABSURD_SIZE:
                change.allocated, change.reserved = map(_clipped, (change.allocated, change.reserved))
                by_device[change.device_type, change.device_id].append((node, change))
    if tree.device.kernels or any(kind != _CPU for kind, _ in by_device):
        events = max((found for (kind, _), found in by_device.items() if kind != _CPU), key=len, default=[])
    else:
        events = max(by_device.values(), key=len, default=[])
    return [node for node, _ in events], [change for _, change in events]


def _clipped(size: int) -> int:
    return min(max(size, 0), _ABSURD_SIZE)


def _fullest_step(tree: Tree, nodes: list[Node], changes: list[_Change]) -> tuple[int, int]:
    """Gives the range of its events. Of equal steps it is the last, which knows what the one before left."""
    starts = sorted(bisect_left(nodes, step.ts, key=attrgetter("ts")) for step in tree.steps)
    totals = list(accumulate(change.size for change in changes))
    ranges = [(start, end) for start, end in pairwise([0, *starts[1:], len(nodes)]) if start < end]
    return max(reversed(ranges), key=lambda ends: max(totals[slice(*ends)]))


def _lifetimes(changes: list[_Change], is_cpu: bool) -> Iterator[tuple[int, int, int | None]]:
    """Yields each block's size, birth and death."""
    births: dict[int, int] = {}
    for moment, change in enumerate(changes):
        born = births.pop(change.address, None)
        if born is not None:  # also if its free was on a thread that is not traced
            yield changes[born].size, born, moment
        elif change.size < 0 and not is_cpu:  # on a CPU, such a size is left from an earlier trace
            yield -change.size, BEFORE, moment
        if change.size > 0:
            births[change.address] = moment
    yield from ((changes[born].size, born, None) for born in births.values())


def _name_after_successors(before: list[Allocation], allocations: list[Allocation]) -> None:
    """What a step finds and frees is taken to be like the block of that size which it leaves behind."""
    left = [one for one in allocations if one.born != BEFORE and one.died is None]
    left.sort(key=attrgetter("size"))
    for one in before:
        if one.died is not None and not one.phase and left:
            above = bisect_left(left, one.size, key=attrgetter("size"))
            near = range(max(0, above - 1), min(above + 1, len(left)))
            at = min(near, key=lambda at: abs(left[at].size - one.size))
            if could_hold(*sorted((one.size, left[at].size), reverse=True)):
                like = left.pop(at)
                one.part, one.scales, one.module, one.line = like.part, like.scales, like.module, like.line


class _Step:
    """The events from `start` to `end`, and the operators around them."""

    def __init__(self, tree: Tree, nodes: list[Node], start: int, end: int) -> None:
        self._tree, self._nodes, self._start, self._end = tree, nodes, start, end
        begun = max((step.ts for step in tree.steps if start and step.ts <= nodes[start].ts), default=0.0)
        ended = min((step.ts for step in tree.steps if step.ts > nodes[end - 1].ts), default=float("inf"))
        operators = sorted((call for call in tree.calls if call.cat == "cpu_op"), key=attrgetter("ts"))
        self.calls = [call for call in operators if begun <= call.ts < ended]
        self._optimizers = [
            s for s in tree.spans if s.name.startswith("Optimizer.") and begun <= s.ts < ended
        ]
        self._weights = Weights(self.calls)
        # The starts of all that is not backward, which tell where a backward pass has ended.
        self._resumes = sorted(one.ts for one in (*operators, *self._optimizers) if not one.scope.is_backward)
        passes = defaultdict(list)
        for call in self.calls:
            if call.name.startswith(BACKWARD_STEP) or call.name == ACCUMULATE:
                passes[bisect_right(self._resumes, call.ts)].append(call)
        self.backward_passes = list(passes.values())
        first_forward = next((call for call in self.calls if call.scope.modules), None)
        self.forward_begins = self._moment(first_forward.ts) if first_forward else start
        self._backward_ends = self._moment(self.backward_passes[-1][-1].ts) if passes else start

    def _moment(self, time: float) -> int:
        return bisect_left(self._nodes, time, key=attrgetter("ts"))

    def allocation(self, size: int, born: int, died: int | None) -> Allocation:
        one = Allocation(
            size, born if born >= self._start else BEFORE, died if (died or 0) < self._end else None
        )
        if born == BEFORE:
            return one
        node = self._nodes[born]
        is_backward, is_update = node.scope.is_backward, self._tree.is_update(node)
        one.phase = node.place[0] or "forward"
        if node.place[0] in ("", "other") and (is_backward or is_update):
            one.phase = "optimizer" if is_update else "backward"
        if is_update:
            one.part = "optimizer" if one.died is None else "other"
        elif is_backward and not node.scope.is_recomputed and self._outlasts_backward(node, died):
            one.part = "gradients"
        else:
            is_loss = one.phase == "other" and self.forward_begins <= born < self._backward_ends
            is_models = node.scope.modules or is_backward or is_loss or one.phase in ("forward", "loss")
            one.part, one.scales = "activations" if is_models else "other", True
        one.module = node.module or ("" if node.scope.modules else None)
        if frame := FRAME.fullmatch(node.line):
            one.line = (frame["file"], int(frame["line"]), frame["function"])
        operator = outermost(node.scope.forward or node)
        one.operator = operator.name if operator else ""
        if one.scales and self._weights.claims(node, size):
            one.scales = False
        return one

    def _outlasts_backward(self, node: Node, died: int | None) -> bool:
        at = bisect_right(self._resumes, node.ts)
        return died is None or (at < len(self._resumes) and self._nodes[died].ts >= self._resumes[at])

    def predecessors(self, allocations: list[Allocation]) -> list[Allocation]:
        """Adds what the step before left behind: on a CPU, a trace lacks the frees of older blocks.

        Gradients go at `zero_grad`, and anything else once its successor has taken its variable.
        """
        backward = self.backward_passes[0][0].ts if self.backward_passes else 0.0
        cleared = min([backward, *(span.ts for span in self._optimizers if ".zero_grad#" in span.name)])
        return [
            structs.replace(
                one, born=BEFORE, died=self._moment(cleared) if one.part == "gradients" else one.born + 1
            )
            for one in allocations
            if one.died is None and one.part != "optimizer"
        ]

    def model_input(self) -> Tensor | None:
        """Gives the first tensor that the model computes with and that is no weight."""
        for call in self.calls:
            if call.scope.modules and not call.scope.is_backward:
                weight = self._weights.of(call)
                inputs = inputs_of(call)
                if weight in inputs:
                    inputs.remove(weight)
                if inputs:
                    return inputs[0] if 0 < inputs[0].shape[0] <= inputs[0].bytes < _ABSURD_SIZE else None
        return None

    def trained_bytes(self) -> int:
        sums = (
            sum(tensor.bytes for call in calls if call.name == ACCUMULATE for tensor in inputs_of(call))
            for calls in self.backward_passes
        )
        return _clipped(max(sums, default=0))

    def optimizer(self) -> str:
        names = (span.name for span in self._optimizers if span.name.startswith("Optimizer.step#"))
        return next(names, "").removeprefix("Optimizer.step#").removesuffix(".step")

    def is_full_precision(self) -> bool:
        """Whether its products are in fp32. Under autocast, a call of the same name inside has the casts."""
        casting = {call.caller for call in self.calls if call.caller and call.caller.name == call.name}
        products = (call for call in self.calls if call.name in _PRODUCTS and call not in casting)
        types = Counter(call.dtypes[0] for call in products if call.dtypes)
        return 2 * types["float"] > types.total()
