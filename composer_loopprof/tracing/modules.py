"""A span in torch's trace around each call of an nn.Module, while a cycle records.

Hooks would not do: they turn off fused paths, go into copies of the model, and make torch.compile recompile.
torch sends every call through `_compiled_call_impl` if that is set, so the class gets one for a while.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ..text import storable
from ..traces.pending import MODULE_ANCHOR, NamedModule
from .torch_session import Anchor

_ROUTE = "_compiled_call_impl"
# Each span adds a frame to the stack, which would take a recursive model past Python's limit.
_MOST_NESTED = 20


class ModuleSpans:
    """Spans go by the module's id, and get their names once the cycle has ended. No module is kept alive."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model) if isinstance(model, Module) else lambda: None
        self._called: dict[int, weakref.ref[Module]] = {}
        self._open: dict[int, Any] = {}
        self._undo: list[Callable[[], None]] = []
        # By the module's id, and whether no other module's call was around it.
        self._counts: dict[tuple[int, bool], int] = {}

    @property
    def calls(self) -> int:
        """The calls that have ended. A rollout is recognized only once its first has begun."""
        return sum(self._counts.values()) - len(self._open)

    @property
    def most_repeats(self) -> int:
        """How often the job has called one and the same model."""
        return max((count for (_, is_outermost), count in self._counts.items() if is_outermost), default=0)

    def start(self) -> None:
        call = self._spanning_call()
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.eval_frame.skip_code(call.__code__)
        model = self._model()
        for module in model.modules() if model is not None else ():
            if compiled := vars(module).get(_ROUTE):  # by `module.compile()`
                self._undo.append(partial(vars(module).__setitem__, _ROUTE, compiled))
                vars(module)[_ROUTE] = partial(self._spanning_call(compiled), module)
        if dynamo and _is_route_guarded(dynamo):  # then only the compiled modules get spans
            self._undo.append(partial(_remove_route, dynamo.OptimizedModule))
            setattr(dynamo.OptimizedModule, _ROUTE, call)
        else:
            self._undo.append(partial(setattr, Module, _ROUTE, None))
            setattr(Module, _ROUTE, call)

    def _spanning_call(self, compiled: Callable[..., Any] | None = None) -> Callable[..., Any]:
        called, opened, undo, counts = self._called, self._open, self._undo, self._counts
        paused: list[bool] = []

        # It calls no Python function of ours, since dynamo would compile that.
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            run = compiled or module._call_impl
            if is_dynamo_compiling():
                return run(*args, **kwargs)
            if len(opened) >= _MOST_NESTED:  # no more spans until the outermost call has ended
                if vars(Module)[_ROUTE] is call:
                    paused.append(True)
                    setattr(Module, _ROUTE, None)
                return run(*args, **kwargs)
            called[id(module)] = weakref.ref(module)
            key = id(module), not opened
            counts[key] = counts.get(key, 0) + 1
            anchor = Anchor(f"{MODULE_ANCHOR}{id(module)}")
            anchor.__enter__()
            try:
                opened[id(anchor)] = anchor
                return run(*args, **kwargs)
            finally:
                if opened.pop(id(anchor), None) is not None:
                    anchor.__exit__(None, None, None)
                if paused and undo and not opened:
                    paused.clear()
                    setattr(Module, _ROUTE, call)

        return call

    def stop(self) -> None:
        """Leaves torch as it was. It must come before the session's end, which no open span may outlive."""
        for undo in self._undo:  # each may run twice, if a signal interrupts this
            undo()
        self._undo.clear()
        while self._open:
            self._open.popitem()[1].__exit__(None, None, None)

    def names(self) -> list[NamedModule]:
        """Names the modules that were called, and those that hold them, in the order of `named_modules()`.

        If the trainer has no model, the largest module that was called stands for it. Other modules with
        weights, such as a teacher, go under their class's name.
        """
        model = self._model()
        called = [module for known in list(self._called.values()) if (module := known()) is not None]
        children = {id(child) for module in called for child in module.children()}
        outermost = [module for module in called if id(module) not in children]
        roots = sorted(filter(_weights, outermost), key=_weights, reverse=True)
        named: dict[int, NamedModule] = {}
        hidden: set[int] = set()
        for root in roots if model is None else [model, *roots]:
            inner = _inside_wrappers(root)
            if id(inner) in named and id(root) not in named:  # the model is called through a wrapper
                named[id(root)] = NamedModule(id(root), named[id(inner)].name, named[id(inner)].type)
            elif id(root) not in named and id(root) not in hidden:
                _name_tree(root, _free_prefix(root, named), named, hidden)
        for module in filter(_is_compiled, called):
            if id(module) in named:
                for part in _inside_wrappers(module).modules():
                    if named.get(id(part), named[id(module)]).name != named[id(module)].name:
                        del named[id(part)]
        used = {one.name for key, one in named.items() if key in self._called}
        used |= {".".join(name.split(".")[:depth]) for name in used for depth in range(name.count(".") + 1)}
        return [one for one in named.values() if one.name in used]


def _remove_route(kind: type) -> None:
    if _ROUTE in vars(kind):
        delattr(kind, _ROUTE)


def _name_tree(root: Module, prefix: str, named: dict[int, NamedModule], hidden: set[int]) -> None:
    """Names a module and all in it. A compiled region is one row, so its parts are `hidden`."""
    for name, module in root.named_modules(prefix=prefix):
        if id(module) not in named and id(module) not in hidden:
            kind = type(getattr(module, "_orig_mod", module)).__name__
            named[id(module)] = NamedModule(id(module), storable(name), storable(kind))
            if _is_compiled(module):
                hidden.update(map(id, module.modules()))


def _free_prefix(root: Module, named: dict[int, NamedModule]) -> str:
    taken, kind = {one.name for one in named.values()}, type(_inside_wrappers(root)).__name__
    candidates = ("", kind, *(f"{kind}#{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in candidates if name not in taken)


def _inside_wrappers(module: Module) -> Module:
    """Looks through torch.compile, DDP and the like."""
    while len(module._modules) == 1 and module._modules.keys() & {"_orig_mod", "module"}:
        module = next(module.children())
    return module


def _is_compiled(module: Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get(_ROUTE) is not None


def _weights(module: Module) -> int:
    return sum(1 for _ in module.parameters())


def _is_route_guarded(dynamo: Any) -> bool:
    """Whether compiled code checks the attribute, as where a module in it has hooks or its own `__call__`."""
    codes = filter(None, (reference() for reference in dynamo.convert_frame.input_codes.seen))
    entries = (entry for code in codes for entry in dynamo.eval_frame._debug_get_cache_entry_list(code))
    return any(_ROUTE in str(entry.guard_manager) for entry in entries)
