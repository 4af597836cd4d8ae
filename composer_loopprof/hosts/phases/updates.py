"""Times the optimizers, and what wraps them: a GradScaler, a library's own class, DeepSpeed's engine."""

import functools
import sys
import weakref
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ...record.labels import PHASE, SpanLabel
from ...record.timeline import Span
from .call_frames import FrameId
from .global_patches import OnReturn, Switch
from .loop import Loop
from .models import unwrapped, wrappers_around

if TYPE_CHECKING:
    from .watcher import PhaseWatcher

OPTIMIZER = PHASE["optimizer"]


class _Update(NamedTuple):
    """The outermost running update."""

    frame: FrameId
    span: Span
    optimizer: "weakref.ref[Any]"


class Updates:
    """The part of a `PhaseWatcher` that tells its loop of each update."""

    def __init__(self, watcher: "PhaseWatcher[Any]") -> None:
        self._watcher, patches = watcher, watcher.patches
        self.count = 0
        self._running: _Update | None = None
        self.is_in_wrapper = False
        # While a backward pass runs: the optimizers that its hooks have stepped.
        self._in_backward: list[Any] | None = None
        # The classes of the optimizers that have stepped, and of the wrappers around those.
        self._classes: set[type] = set()
        self._eager_only: list[Switch] = []  # the patches of functions that the compiler traces
        self._hooks = (
            (_global_optimizer_pre_hooks, patches.hook(self._starts)),
            (_global_optimizer_post_hooks, patches.hook(self._ends, self._ends_elsewhere)),
        )

    @property
    def is_updating(self) -> bool:
        return self._running is not None

    def start(self) -> None:
        watcher, patches = self._watcher, self._watcher.patches
        self._eager_only = [
            patches.patch(torch.optim.Optimizer, "zero_grad", lambda *_: watcher.timed(OPTIMIZER)),
            patches.patch(torch.amp.GradScaler, "step", self._scaled_update_starts),
        ]
        for table, _ in self._hooks:
            patches.undo.callback(table.pop, watcher.hook_key, None)
        patches.after_import("deepspeed.runtime.engine", self._watch_deepspeed)

    def switch(self, is_on: bool) -> None:
        """Puts in place all that compiled code would notice, or takes it away."""
        for switch in self._eager_only:
            switch(is_on)
        for table, hook in self._hooks:
            if is_on:
                table[self._watcher.hook_key] = hook
            elif len(table) == 1:  # otherwise torch may be looping over it, in one of the job's own hooks
                table.pop(self._watcher.hook_key, None)

    def forget_running(self) -> None:
        self._running, self.is_in_wrapper, self._in_backward = None, False, None

    def backward_starts(self) -> None:
        self._in_backward = []

    def backward_ends(self, loop: Loop) -> None:
        """Tells of the updates inside the pass, as if they had followed it."""
        updated, self._in_backward = self._in_backward, None
        for optimizer in updated or ():
            loop.update_ends(optimizer)

    def _starts(self, frame: FrameType, optimizer: Any, *_: Any) -> None:
        watcher = self._watcher
        # An update that raised has had no hook for its end, so only the stack shows that one is running.
        if self._running and self._running.frame.is_on_stack(frame.f_back):
            watcher.models.replace_optimizer(optimizer, by=self._running.optimizer())
            return
        if not (loop := watcher.started_loop()) or not loop.is_timed(OPTIMIZER):
            return
        watcher.leave_model(ends_module_call=False)
        self.count += 1
        if self._running:
            loop.timeline.leave(self._running.span)
        if type(optimizer) not in self._classes:
            wrappers = wrappers_around(frame) - self._classes
            self._classes |= {type(optimizer), *wrappers}
            for kind in wrappers:
                watcher.patches.patch(kind, "step", self._wrapper_starts)
        loop.update_starts(optimizer)
        self._running = _Update(FrameId.of(frame), loop.timeline.enter(OPTIMIZER), weakref.ref(optimizer))

    def _ends(self, frame: FrameType, optimizer: Any, *_: Any) -> None:
        self._end(FrameId.of(frame), optimizer)

    def _end(self, frame: FrameId, optimizer: Any) -> None:
        if self._running and self._running.frame == frame and (loop := self._watcher.loop):
            loop.timeline.leave(self._running.span)
            self._running = None
            if self._in_backward is None:
                loop.update_ends(optimizer)
                self._watcher.tell_if_back_in_script()
            else:
                self._in_backward.append(optimizer)

    def _ends_elsewhere(self, optimizer: Any, *_: Any) -> None:
        """On a GPU, a backward pass runs its hooks on autograd's thread."""
        if (updated := self._in_backward) is not None:
            updated.append(optimizer)

    def _wrapper_starts(self, args: Any, kwargs: Any, label: SpanLabel = OPTIMIZER) -> OnReturn | None:
        """Times a wrapper's `step`. It is no update yet: Accelerate's skips that while gradients add up."""
        if self.is_in_wrapper or not (leave := self._watcher.timed(label)):
            return None
        self.is_in_wrapper = True

        def ends(result: Any) -> None:
            self.is_in_wrapper = False
            leave(result)
            self._watcher.tell_if_back_in_script()

        return ends

    def _scaled_update_starts(self, args: Any, kwargs: Any) -> OnReturn:
        return self._as_one_update(args[1] if len(args) > 1 else kwargs.get("optimizer"))

    def _as_one_update(self, optimizer: Any) -> OnReturn:
        """Counts a patched call as one update, even if it skips the optimizer or steps it several times."""
        frame, optimizer = sys._getframe(3), unwrapped(optimizer)  # the stand-in's frame
        self._starts(frame, optimizer)
        identity = FrameId.of(frame)  # that frame holds what is returned here
        return lambda _: self._end(identity, optimizer)

    def _watch_deepspeed(self, module: ModuleType) -> None:
        """Its engine reduces gradients after the backward pass, and gathers the weights after an update."""
        patch, engine = self._watcher.patches.patch, module.DeepSpeedEngine
        patch(engine, "backward", functools.partial(self._wrapper_starts, label=PHASE["backward"]))
        patch(engine, "step", self._wrapper_starts)
        patch(engine, "_take_model_step", lambda args, _: self._as_one_update(args[0].optimizer))
