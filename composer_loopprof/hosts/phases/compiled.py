"""Times compiled functions. A compiled module's wrapper is a module, and so needs none of this."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ...calls import stack_from
from ...record.labels import PHASE
from .call_frames import Call, FrameId
from .loop import Loop
from .models import Model

if TYPE_CHECKING:
    from .watcher import PhaseWatcher

FORWARD, OPTIMIZER = PHASE["forward"], PHASE["optimizer"]


def is_exporting() -> bool:
    return bool(torch.jit.is_tracing() or torch.compiler.is_compiling())


class CompiledCalls:
    """The part of a `PhaseWatcher` that sees compiled code begin and end."""

    def __init__(self, watcher: "PhaseWatcher[Any]") -> None:
        self._watcher = watcher
        self.run_elsewhere = False  # whether another thread has run compiled code
        self._functions: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        self._watcher.patches.after_import("torch._dynamo.eval_frame", self._watch_compiler)

    def _watch_compiler(self, eval_frame: ModuleType) -> None:
        """Patches a function that all compiled code calls on entry, even if it was compiled before us."""
        patches, starts = self._watcher.patches, functools.partial(self._starts, vars(eval_frame))
        patches.hide_from(eval_frame)
        patches.patch(eval_frame, "_callback_from_stance", starts, self._keep_hooks)

    def _keep_hooks(self, args: Any, kwargs: Any) -> None:
        """Leaves our hooks in place once another thread runs compiled code.

        A compile raises if they come or go under it. Autograd's threads run only while the loop waits.
        """
        if args[0] is not None and not self.run_elsewhere and torch._C._current_graph_task_id() == -1:
            with torch._dynamo.convert_frame.compile_lock:  # the loop itself may be compiling
                self.run_elsewhere = True
                self._watcher.switch_hooks()

    def _starts(self, eval_frame: dict[str, Any], args: Any, kwargs: Any) -> None:
        watcher = self._watcher
        if args[0] is None or watcher.call or watcher.opaque_spans:  # None is for `torch.compiler.disable`
            return
        frame = next(frame for frame in stack_from(sys._getframe()) if frame.f_globals is eval_frame)
        variables = frame.f_locals  # of torch's wrapper, which calls its `cleanups` however the call ends
        if "cleanups" not in variables:
            return
        loop = None if watcher.updates.is_updating or is_exporting() else watcher.started_loop()
        call = watcher.begin_call(Call(None, FrameId.of(frame), is_compiled=True))
        if loop:
            variables["cleanups"].append(self._time(loop, call, variables))
        variables["cleanups"].append(functools.partial(watcher.patches.tell, watcher.call_returns, call))

    def _time(self, loop: Loop, call: Call, variables: Any) -> Callable[[], None]:
        """Begins the call's span. Returns the function that looks for updates once the call has ended."""
        watcher, models = self._watcher, self._watcher.models
        original = inspect.unwrap(variables["fn"], stop=inspect.ismethod)
        owner = getattr(original, "__self__", None)
        if isinstance(owner, torch.nn.Module):
            model = models.of(owner)
        else:
            model = self._functions.setdefault(variables["self"], Model())
        model.is_an_update = model.is_an_update or isinstance(owner, torch.optim.Optimizer)
        label = OPTIMIZER if model.is_an_update else FORWARD
        if watcher.is_timed(loop, label, model.module()):
            if label is FORWARD:
                inputs = variables["args"][0] if variables["args"] else variables["kwargs"]
                watcher.tell_of_call(loop, model, inputs)
            call.span = loop.timeline.enter(label)
        versions, backwards, updates = models.weights_version(), watcher.backwards, watcher.updates.count

        def find_updates() -> None:
            # A compiled update runs no hook, but it does change the weights.
            now = zip(models.optimizers(), versions, models.weights_version(), strict=False)
            updated = [optimizer for optimizer, before, after in now if before != after]
            if updated and backwards == watcher.backwards and call.span:
                model.is_an_update, call.span.label = True, OPTIMIZER
            for optimizer in updated if updates == watcher.updates.count and loop.is_recording else ():
                loop.update_starts(optimizer)
                loop.update_ends(optimizer)

        return functools.partial(watcher.patches.tell, find_updates)
