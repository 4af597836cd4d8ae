"""Finding the job's list, dict or running sum that grows with every step, and the line that adds to it.

It reads only the attributes of objects, so none of the job's code runs, and it keeps none of them.
"""

import dis
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from ...calls import line_at, stack_from, variables_of
from ...faults import ignoring
from ...store.schema import Holder
from ...text import storable, valid_unicode
from ...whose_code import package_of
from .state import bytes_of

# The search goes outwards from the loop's variables, and this many objects take some tens of milliseconds.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 50
_CONTAINERS = (list, dict, deque, set)
_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray)
_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "STORE_SUBSCR", "+="}
_SUMMING = {"+", "+=", "add_", "BINARY_ADD", "INPLACE_ADD"}

# By a container's id, or by the number of the first addition of a sum.
Lengths = dict[tuple[str, int], int]


class _Found(NamedTuple):
    name: str  # of the variable or attribute
    value: Any
    owner: type | None  # the class whose attribute it is


def lengths_of_containers() -> Lengths:
    """Gives the length of each container and each running sum that the running loop can reach."""
    return dict(filter(None, (_key_and_length(one.value) for one in _reachable())))


def keeper(earlier: Lengths, device: torch.device, grown_bytes: int) -> Holder | None:
    """Names the variable whose new items explain much of the growth since `earlier`, if there is one."""
    everything, sizes = list(_reachable()), []
    for one in everything:
        if (now := _key_and_length(one.value)) and (added := now[1] - earlier.get(*now)) > 0:
            if not _is(one.value, _CONTAINERS):
                sizes.append((_size([one.value], device, grown_bytes), one))
            elif newest := _newest(one.value, min(added, _MOST_ITEMS)):
                sizes.append((_size(newest, device, grown_bytes) * added // len(newest), one))
    size, found = max(sizes, key=lambda pair: pair[0], default=(0, None))
    if found is None or 4 * size < grown_bytes:
        return None
    methods = [one for one in vars(found.owner).values() if _is(one, FunctionType)] if found.owner else []
    functions = [*methods, *(one.value for one in everything if _is(one.value, FunctionType))]
    codes = [one.__code__ for one in functions if _is_users(one.__code__, one.__globals__)]
    codes += [frame.f_code for frame in _users_frames()]
    adding = _ADDING if _is(found.value, _CONTAINERS) else _SUMMING
    line = next((line for code in codes for line in _lines_that_add(code, found.name, adding)), None)
    return Holder(min(size, grown_bytes), line, storable(found.name))


def _is(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)  # `isinstance` would ask a proxy for its class


def _base(container: Any) -> Any:
    return next(kind for kind in (*_CONTAINERS, tuple) if _is(container, kind))


def _key_and_length(value: Any) -> tuple[tuple[str, int], int] | None:
    """A sum such as `total += loss` is as long as the chain of additions in its graph."""
    if _is(value, _CONTAINERS):
        return ("container", id(value)), int(_base(value).__len__(value))
    nodes: list[Any] = [value.grad_fn] if type(value) is torch.Tensor and value.numel() == 1 else []
    first, length = None, 0
    while length < _MOST_OBJECTS and (sums := [one for one in nodes if type(one).__name__ == "AddBackward0"]):
        first, length = min(sums, key=lambda one: one._sequence_nr()), length + 1
        nodes = [node for node, _ in first.next_functions]
    return (("sum", first._sequence_nr()), length) if first else None


def _newest(container: Any, count: int) -> list[Any]:
    with ignoring(RuntimeError):  # another thread has changed it
        if _is(container, dict):
            return list(islice(reversed(dict.values(container)), count))
        base = _base(container)
        return list(islice(getattr(base, "__reversed__", base.__iter__)(container), count))
    return []


def _is_users(code: CodeType, names: dict[str, Any]) -> bool:
    return not package_of(code.co_filename, str(names.get("__name__") or ""))


def _users_frames() -> list[FrameType]:
    return [frame for frame in stack_from(sys._getframe()) if _is_users(frame.f_code, frame.f_globals)]


def _reachable() -> Iterator[_Found]:
    scopes = [names for frame in _users_frames() for names in (variables_of(frame), frame.f_globals)]
    return _walk(one for names in scopes for one in _named(names, None))


def _named(names: dict[Any, Any], owner: type | None) -> list[_Found]:
    pairs = list(islice(dict.items(names), _MOST_OBJECTS))
    return [_Found(name, value, owner) for name, value in pairs if type(name) is str and name[:2] != "__"]


def _walk(roots: Iterable[_Found]) -> Iterator[_Found]:
    """Yields the nearest objects first. An item goes by its container's name."""
    queue, seen = deque(roots), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        found = queue.popleft()
        if id(value := found.value) in seen:
            continue
        seen.add(id(value))
        yield found
        inner: list[_Found] = []
        if _is(value, (*_CONTAINERS, tuple)):
            inner = [found._replace(value=item) for item in _newest(value, _MOST_ITEMS)]
        elif _is(value, MethodType):
            inner = [found._replace(value=value.__self__)]
        elif _is(value, FunctionType):
            if _is_users(value.__code__, value.__globals__):
                inner = _named(value.__globals__, None) if id(value.__globals__) not in seen else []
                seen.add(id(value.__globals__))
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    with ignoring(ValueError):  # it is empty
                        inner.append(_Found(name, cell.cell_contents, None))
        elif not _is(value, (*_LEAVES, type, ModuleType)):
            with ignoring(AttributeError, TypeError):
                inner = _named(object.__getattribute__(value, "__dict__"), type(value))
        queue.extend(inner)


def _size(items: list[Any], device: torch.device, graph_bytes: int) -> int:
    """Sums what the items hold on a device. What a tensor's graph holds is unseen, and is estimated."""
    values = [one.value for one in islice(_walk(_Found("", item, None) for item in items), 1_000)]
    tensors = [value for value in values if _is(value, torch.Tensor)]
    size = bytes_of(tensors, device, set()) + graph_bytes // 2 * any(one.grad_fn for one in tensors)
    if device.type == "cpu":
        size += sum(value.nbytes for value in values if _is(value, np.ndarray))
        size += sum(sys.getsizeof(value) for value in values if type(value) in (bytes, bytearray, str, list))
    return size


def _lines_that_add(code: CodeType, name: str, adding: set[str]) -> Iterator[tuple[str, int, str]]:
    """Yields the lines of some code, and of the functions in it, that name a variable and add to one."""
    if name in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars):
        for line, group in groupby(dis.get_instructions(code), lambda one: line_at(code, one.offset)):
            words = {word for one in group for word in (one.opname, *one.argrepr.split())}
            if line and name in words and words & adding:
                yield valid_unicode(code.co_filename), line, storable(code.co_name)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines_that_add(inner, name, adding)
