"""Times forward, loss, backward and the optimizer, by watching what torch is asked to do.

Nothing is put on the job's own objects, so they pickle, copy and script as they would without us.
The global module hook is on only between two calls of a model, so its layers run as if there were none.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, TypeVar

import torch
from torch.nn.modules import module as torch_module

from ...calls import stack_from
from ...record.labels import PHASE, SpanLabel
from ..generation.by_hand import OwnGenerate
from .call_frames import Call, FrameId, when_freed
from .compiled import CompiledCalls, is_exporting
from .global_patches import GlobalPatches, OnReturn
from .loop import Loop
from .models import Methods, Model, Models, phase_of
from .pipelines import Pipelines
from .updates import Updates

FORWARD, BACKWARD = PHASE["forward"], PHASE["backward"]
_MODULE_HOOKS = torch_module._global_forward_pre_hooks

SomeLoop = TypeVar("SomeLoop", bound=Loop)


class PhaseWatcher(Generic[SomeLoop]):
    """Opens a span for each phase of one thread's loop, from `start` until `close`."""

    def __init__(self, thread: int | None, models: Models, loop: SomeLoop | None = None) -> None:
        self.patches = GlobalPatches(thread, self._failed)
        self.models, self.loop = models, loop
        self.call: Call | None = None
        self.opaque_spans = 0  # fetches and backward passes: what runs inside them is theirs
        self.backwards = 0
        self._methods = Methods()
        self._is_between_calls = True  # whether the next module to be called begins a phase
        self.hook_key = -id(loop or self)  # torch numbers the job's hooks from 0
        self._module_hook = self.patches.hook(self._module_starts, self._module_starts_elsewhere)
        self.updates, self._compiled, self._pipelines = Updates(self), CompiledCalls(self), Pipelines(self)
        self._own_generate = OwnGenerate(self.patches, self.tell_if_back_in_script)

    def start(self) -> None:
        patches = self.patches
        patches.patch(
            torch.autograd, "_engine_run_backward", self._backward_starts, self._backward_starts_elsewhere
        )
        patches.patch(torch.serialization, "_save", self._save_starts)
        if hasattr(torch_module, "_has_any_global_hook"):  # or each call of a compiled model would warn
            patches.replace(torch_module, "_has_any_global_hook", _without_hook(self.hook_key))
        patches.undo.callback(_MODULE_HOOKS.pop, self.hook_key, None)
        self.updates.start()
        self._compiled.start()
        self._pipelines.start()
        self.switch_hooks()

    def close(self) -> None:
        """Leaves torch as it was."""
        self.patches.close()

    def forget_running(self) -> None:
        """Gives up the calls that have begun, as the recording or its thread does."""
        self.call, self.opaque_spans, self._pipelines.is_running = None, 0, False
        self._own_generate.running = None
        self.updates.forget_running()
        self.switch_hooks()

    def _failed(self, error: Exception) -> None:
        self.close()
        if self.loop:
            self.loop.faults.failed("timing the model and the optimizer", error)

    def recording_loop(self) -> SomeLoop | None:
        return self.loop if self.loop and self.loop.is_recording else None

    def started_loop(self) -> SomeLoop | None:
        """Returns the loop for work that only a loop does. A subclass may begin its recording here."""
        return self.recording_loop()

    def switch_hooks(self) -> None:
        """Puts our hooks into torch's tables, or takes them out while they are not wanted.

        Compiled code checks these tables and the functions that it has traced. If it found ours, it would be
        compiled again.
        """
        if self.patches.thread is None:
            return
        self._is_between_calls = not (self.call or self.opaque_spans)
        if self._is_between_calls or self._compiled.run_elsewhere:
            _MODULE_HOOKS[self.hook_key] = self._module_hook
        else:
            _MODULE_HOOKS.pop(self.hook_key, None)
        self.updates.switch(self._compiled.run_elsewhere or not (self.call and self.call.is_compiled))

    def is_timed(self, loop: Loop, label: SpanLabel, module: Any) -> bool:
        return self._pipelines.is_running or loop.is_timed(label, module)

    def timed(self, label: SpanLabel) -> OnReturn | None:
        if self.opaque_spans or not (loop := self.recording_loop()) or not loop.is_timed(label):
            return None
        span = loop.timeline.enter(label)
        return lambda _: loop.timeline.leave(span)

    def timed_as_a_whole(self, loop: Loop, label: SpanLabel, then: OnReturn) -> OnReturn:
        """Begins a span that also takes the time of the modules that run inside it."""
        span = loop.timeline.enter(label)
        self.opaque_spans += 1
        self.switch_hooks()

        def ends(result: Any) -> None:
            self.opaque_spans -= 1
            self.switch_hooks()
            loop.timeline.leave(span)
            if loop.is_recording:
                then(result)

        return ends

    def tell_if_back_in_script(self) -> None:
        is_in_optimizer = self.updates.is_updating or self.updates.is_in_wrapper
        is_in_torch = self.call or self.opaque_spans or is_in_optimizer or self._pipelines.is_running
        if not (is_in_torch or self._own_generate.running) and (loop := self.recording_loop()):
            loop.back_in_script()

    def _save_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        self.leave_model()
        return self.timed(PHASE["checkpoint"])

    # Models

    def _module_starts(self, frame: FrameType, module: Any, args: Any) -> None:
        if not self._is_between_calls:
            return
        label = FORWARD if self.models.get(module) else phase_of(module)
        if label is None or is_exporting():
            return
        if not (loop := self.started_loop() if label is FORWARD else self.recording_loop()):
            return
        self._end_call()
        is_generating = self._own_generate.goes_on(module, args)
        methods = self._methods.around(module, frame) if label is FORWARD and not is_generating else []
        if methods and self._own_generate.begins(loop.generations, methods, module, args):
            is_generating, methods = True, []  # each of its calls is to be seen
        owner, outermost = methods[-1] if methods else (module, frame)
        span = None
        if not is_generating and self.is_timed(loop, label, owner):
            if label is FORWARD:
                inputs = args[0] if args else frame.f_locals.get("kwargs")
                self.tell_of_call(loop, self.models.of(owner), inputs)
            span = loop.timeline.enter(label)
        call = self.begin_call(
            Call(span, FrameId.of(outermost), tuple(FrameId.of(method.frame) for method in methods))
        )
        when_freed(outermost, functools.partial(self.patches.tell, self.call_returns, call))

    def _module_starts_elsewhere(self, module: Any, args: Any) -> None:
        """Is told of the other threads' modules, for a subclass that looks for the loop there."""

    def tell_of_call(self, loop: Loop, model: Model, inputs: Any) -> None:
        if self._pipelines.is_running:
            self._pipelines.microbatch_starts(loop, inputs)
        else:
            loop.call_starts(model, inputs)

    def begin_call(self, call: Call) -> Call:
        self.call = call
        self.switch_hooks()
        return call

    def call_returns(self, call: Call) -> None:
        if self.call is not call or self.patches.thread is None:
            return
        if threading.get_ident() == self.patches.thread:
            self._end_call()
            self.tell_if_back_in_script()
        else:  # a thread that read the stack has freed the frame, so the next call must end this one
            self._is_between_calls, _MODULE_HOOKS[self.hook_key] = True, self._module_hook

    def _end_call(self) -> None:
        call, self.call = self.call, None
        if call and call.span and self.loop:
            self.loop.timeline.leave(call.span)
        self.switch_hooks()

    def leave_model(self, ends_module_call: bool = True) -> None:
        """Notes work that no forward pass does. So a method that is running is a loop, or a whole step."""
        self._own_generate.end_if_raised()
        if not (call := self.call):
            return
        for frame in stack_from(sys._getframe()) if call.methods else ():
            if FrameId.of(frame) in call.methods:
                self._methods.exclude(frame.f_code)
        is_over = call.methods or (ends_module_call and not call.is_compiled)
        # A traceback may hold the frame of a call that has ended.
        if is_over or not call.frame.is_on_stack(sys._getframe()):
            self._end_call()

    # Backward passes

    def _backward_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        is_for_weights = kwargs.get("accumulate_grad")  # or else `autograd.grad`, which a model may call
        if self.opaque_spans or (self.call and not is_for_weights):
            return None
        loop = self.started_loop() if is_for_weights else self.recording_loop()
        if not loop or not loop.is_timed(BACKWARD):
            return None
        if not is_for_weights:
            return self.timed_as_a_whole(loop, BACKWARD, lambda _: None)
        self.leave_model(ends_module_call=False)
        self.backwards += 1
        loop.backward_starts()
        self.updates.backward_starts()

        def ends(result: Any) -> None:
            loop.backward_ends()
            self.updates.backward_ends(loop)
            self.tell_if_back_in_script()

        return self.timed_as_a_whole(loop, BACKWARD, ends)

    def _backward_starts_elsewhere(self, args: Any, kwargs: Any) -> None:
        """Is told of the other threads' backward passes, likewise."""


def _without_hook(key: int) -> Callable[[], bool]:
    """Returns a version of torch's `_has_any_global_hook` that does not count our hook."""
    has_any = vars(torch_module)["_has_any_global_hook"]
    tables = [
        table
        for name, table in vars(torch_module).items()
        if name.startswith(("_global_forward", "_global_backward"))
    ]

    def has_any_other() -> bool:
        if torch.compiler.is_dynamo_compiling():
            return bool(has_any())
        return any(table.keys() - {key} for table in tables)  # any thread may ask, so ours must stay in

    return has_any_other
