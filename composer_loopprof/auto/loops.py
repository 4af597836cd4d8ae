"""Inside a script under `loopprof run`: watching torch itself, for a loop that has no trainer.

No hook stays on the script's own objects, so they pickle, copy and script as they would without us.
The global module hook is on only between two calls of a model: its layers run as if there were none.
"""

import atexit
import functools
import inspect
import multiprocessing.util
import os
import queue
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info

from ..faults import Faults
from ..hosts.base.model_hooks import unwrapped
from ..hosts.base.workload import length_of, loader_facts
from ..record.labels import PHASE, SpanLabel
from ..record.timeline import Span
from .models import Method, Model, Models, methods_around, phase_of, stack_from, wrappers_around
from .spies import Ending, Spies
from .steps import TRAIN, Source, StepFinder

_DATA, _FORWARD, _BACKWARD, _OPTIMIZER = (PHASE[n] for n in ("data", "forward", "backward", "optimizer"))
# Torch numbers its hooks from 0, so ours takes no number from the script's.
_KEY = -1
_SOURCE = "_loopprof_source"


@dataclass(eq=False)
class _Call:
    """The outermost call of a model that is running."""

    span: Span
    hooked: Any = None  # the module that has our hook for the call's end
    method: tuple[type, str] | None = None
    is_compiled: bool = False


class _Update(NamedTuple):
    """The outermost update that is running."""

    frame: FrameType
    span: Span
    optimizer: Any


class LoopWatcher:
    """Times what torch is asked to do, and tells a `StepFinder`. The first such thing starts the recording.

    Args:
        new_profiler: Makes the Profiler.
        found: Is called when the first step has ended.
    """

    def __init__(self, new_profiler: Callable[[], Any], found: Callable[[], None]) -> None:
        self._new_profiler, self._found = new_profiler, found
        self.spies = spies = Spies(self._failed)
        self._models = Models()
        self._finder: StepFinder | None = None
        self._pid = os.getpid()
        self._call: _Call | None = None
        self._busy = 0  # fetches and backward passes: what runs inside them is theirs
        self._update: _Update | None = None
        # Classes whose `step` runs another optimizer's, and has none of torch's hooks itself.
        self._wrappers: set[type] = set()
        self._is_in_wrapper = False
        # Methods of models that are timed as forward, each with what undoes that; None for one that is not.
        self._methods: dict[tuple[type, str], ExitStack | None] = {}
        # The first call of such methods, which began before they were found.
        self._first_call: list[Method] = []
        self._background: Source | None = None
        self._counts = {"backward": 0, "update": 0}
        self._module_hook, self._end_hook = spies.hook(self._module_starts), spies.hook(self._module_ends)

    def start(self) -> None:
        spies, optimizer = self.spies, torch.optim.Optimizer
        spies.patch(DataLoader, "__iter__", self._loader_starts, self._loader_starts_elsewhere)
        spies.patch(dataloader._BaseDataLoaderIter, "__next__", self._fetch_starts)
        spies.patch(torch.autograd, "_engine_run_backward", self._backward_starts)
        spies.patch(optimizer, "__init__", lambda args, _: lambda _: self._models.add_optimizer(args[0]))
        spies.patch(optimizer, "zero_grad", lambda *_: self._timed(_OPTIMIZER))
        spies.patch(torch.amp.GradScaler, "step", self._scaled_update_starts)
        spies.patch(torch.serialization, "_save", self._save_starts)
        spies.patch(torch.jit._recursive, "create_script_module", lambda *_: self._free_methods())
        spies.replace(torch, "compile", self._watching_compile(torch.compile))
        spies.patches.enter_context(register_optimizer_step_pre_hook(spies.hook(self._update_starts)))
        spies.patches.enter_context(register_optimizer_step_post_hook(spies.hook(self._update_ends)))
        if hasattr(torch_module, "_has_any_global_hook"):  # or each call of a compiled model would warn
            spies.replace(torch_module, "_has_any_global_hook", _without_our_hook(torch_module))
        spies.patches.callback(self._free_methods)
        spies.patches.callback(torch_module._global_forward_pre_hooks.pop, _KEY, None)
        self._listen_to_modules()

    def stop(self, error: BaseException | None = None, gives_way: bool = False) -> None:
        """Leaves torch as it was, and ends the recording. One that gives way before it trained is removed."""
        self.spies.close()
        finder, self._finder = self._finder, None
        if finder and os.getpid() == self._pid:
            self._end_call()
            is_unwanted = gives_way and not finder.has_trained
            with finder.faults.guard("stopping the profiler"):
                finder.finish(GeneratorExit() if is_unwanted else error)
                if is_unwanted or not finder.definitions:
                    finder.recorder.discard()

    def _failed(self, error: Exception) -> None:
        faults = self._finder.faults if self._finder else Faults()
        faults.failed("finding the loop's steps", error, "Training goes on, and is no longer profiled.")
        self.stop(error)

    def _steps(self) -> StepFinder | None:
        """Returns the finder, unless this process is a loader's worker or a fork of one that records."""
        if self._finder is None and get_worker_info() is None:
            self._pid, self._finder = os.getpid(), StepFinder(self._new_profiler(), self._models, self._found)
            self._finder.record(TRAIN)
            atexit.register(self.at_exit)
            # A process that multiprocessing forks runs nothing of atexit's.
            multiprocessing.util.Finalize(None, self.at_exit, exitpriority=100)
        if self._finder and self._finder.is_recording:
            return self._finder
        self.spies.close()
        return None

    def at_exit(self) -> None:
        self.stop(getattr(sys, "last_value", None) or sys.exc_info()[1])

    def _timed(self, label: SpanLabel) -> Ending | None:
        if self._busy or not self._finder or not self._finder.is_recording:
            return None
        timeline = self._finder.timeline
        span = timeline.enter(label)
        return lambda _: timeline.leave(span)

    def _busy_with(self, steps: StepFinder, label: SpanLabel, then: Ending) -> Ending:
        span = steps.timeline.enter(label)
        self._busy += 1
        self._listen_to_modules()

        def ends(result: Any) -> None:
            self._busy -= 1
            self._listen_to_modules()
            steps.timeline.leave(span)
            if steps.is_recording:
                then(result)

        return ends

    # Data

    def _loader_starts(self, args: Any, kwargs: Any) -> Ending | None:
        if self._busy or not (steps := self._steps()):
            return None
        self._leave_model()
        steps.loader_starts()

        def ends(iterator: Any) -> None:
            if isinstance(iterator, dataloader._BaseDataLoaderIter):
                setattr(iterator, _SOURCE, _source_of(args[0]))

        return self._busy_with(steps, _DATA, ends)

    def _fetch_starts(self, args: Any, kwargs: Any) -> Ending | None:
        return self._fetch(args[0], Source)

    def _fetch(self, iterator: Any, new_source: Callable[[], Source]) -> Ending | None:
        if self._busy or not (steps := self._steps()):
            return None
        source = vars(iterator).get(_SOURCE) or vars(iterator).setdefault(_SOURCE, new_source())
        self._leave_model()
        steps.fetch_starts(source)

        def ends(batch: Any) -> None:
            if isinstance(batch, StopIteration):
                steps.loader_ends(source)
            elif not isinstance(batch, BaseException):
                steps.fetch_ends(source, batch)

        return self._busy_with(steps, _DATA, ends)

    def _loader_starts_elsewhere(self, args: Any, kwargs: Any) -> None:
        """A thread reads a loader. From now on, the loop's wait at a queue is a data wait."""
        is_first, self._background = self._background is None, _source_of(args[0])
        if is_first:
            self.spies.patch(queue.Queue, "get", self._queue_wait_starts)

    def _queue_wait_starts(self, args: Any, kwargs: Any) -> Ending | None:
        facts = self._background.facts if self._background else {}
        return None if self._call else self._fetch(args[0], lambda: Source(facts))

    def _save_starts(self, args: Any, kwargs: Any) -> Ending | None:
        if self._busy or not self._finder or not self._finder.is_recording:
            return None
        self._leave_model()
        return self._timed(PHASE["checkpoint"]) if self._finder.checkpoint_starts() else None

    # Models

    def _listen_to_modules(self) -> None:
        if self._call or self._busy or self.spies.thread is None:
            torch_module._global_forward_pre_hooks.pop(_KEY, None)
        else:
            torch_module._global_forward_pre_hooks[_KEY] = self._module_hook

    def _module_starts(self, frame: FrameType, module: Any, args: Any) -> None:
        model = self._models.get(module)
        label = _FORWARD if model else phase_of(module)
        if label is None or _is_exporting() or (label is not _FORWARD and self._finder is None):
            return
        if not (steps := self._steps()):
            return
        if label is _FORWARD and not self._is_in_first_call(frame):
            model = model or self._find_model(module, frame)
            steps.call_starts(model, args[0] if args else frame.f_locals.get("kwargs"))
        self._begin_call(_Call(steps.timeline.enter(label), hooked=module))
        module._forward_hooks[_KEY] = self._end_hook
        module._forward_hooks_always_called[_KEY] = True

    def _module_ends(self, frame: FrameType, module: Any, *_: Any) -> None:
        if self._call and self._call.hooked is module:
            self._end_call()
            if self._finder and not self._first_call and not self._update:
                self._finder.call_ends()

    def _begin_call(self, call: _Call) -> None:
        self._call = call
        self._listen_to_modules()

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call and call.hooked is not None:
            call.hooked._forward_hooks.pop(_KEY, None)
            call.hooked._forward_hooks_always_called.pop(_KEY, None)
        if call and self._finder:
            self._finder.timeline.leave(call.span)
        self._listen_to_modules()

    def _leave_model(self, ends_module_call: bool = True) -> None:
        """Notes work that no forward pass does. So a method that is running is a loop, or a whole step."""
        if self._first_call:
            running = list(stack_from(sys._getframe()))
            for method in self._first_call:
                if method.frame in running:
                    self._free_method((method.defined_in, method.name))
            self._first_call = []
        if (call := self._call) and call.method:
            self._free_method(call.method)
        # Ctrl-C skips the hook at a module's end.
        if call and not call.is_compiled and (call.method or ends_module_call):
            self._end_call()

    def _find_model(self, module: Any, frame: FrameType) -> Model:
        """Returns the model that a module's call stands for, and times that model's methods from now on."""
        model = self._models.add(module)
        methods = [
            m for m in methods_around(module, frame) if self._methods.get((m.defined_in, m.name), True)
        ]
        for method in methods:
            if (key := (method.defined_in, method.name)) not in self._methods:
                self._methods[key] = undo = ExitStack()
                self.spies.patch(*key, functools.partial(self._method_starts, key), stack=undo)
        self._first_call = methods
        return self._model_of(methods[-1].owner) if methods else model

    def _model_of(self, module: Any) -> Model:
        return self._models.get(module) or self._models.add(module)

    def _is_in_first_call(self, frame: FrameType) -> bool:
        if self._first_call and self._first_call[-1].frame not in stack_from(frame):
            self._first_call = []
        return bool(self._first_call)

    def _free_method(self, key: tuple[type, str]) -> None:
        if undo := self._methods.get(key):
            undo.close()
        self._methods[key] = None

    def _free_methods(self) -> None:
        for key in list(self._methods):
            self._free_method(key)

    def _method_starts(self, key: tuple[type, str], args: Any, kwargs: Any) -> Ending | None:
        if not args or not isinstance(args[0], torch.nn.Module) or self._is_in_first_call(sys._getframe()):
            return None
        return self._function_starts(self._model_of(args[0]), args[1:], kwargs, method=key)

    def _function_starts(self, model: Model, args: Any, kwargs: Any, **kind: Any) -> Ending | None:
        if self._call or self._busy or _is_exporting() or not (steps := self._steps()):
            return None
        if not model.is_an_update:
            steps.call_starts(model, args[0] if args else kwargs)
        call = _Call(steps.timeline.enter(_OPTIMIZER if model.is_an_update else _FORWARD), **kind)
        self._begin_call(call)

        def ends(result: Any) -> None:
            if self._call is call:
                self._end_call()
                if not self._update:
                    steps.call_ends()

        return ends

    def _watching_compile(self, compile_: Any) -> Any:
        """Returns a `torch.compile` whose functions tell of their calls. A compiled module does anyway."""

        @functools.wraps(compile_)
        def compile_and_watch(*args: Any, **kwargs: Any) -> Any:
            compiled = compile_(*args, **kwargs)
            original = args[0] if args else kwargs.get("model")
            if torch.compiler.is_dynamo_compiling() or original is None or not inspect.isfunction(compiled):
                return compiled
            owner = getattr(original, "__self__", None)
            starts = functools.partial(self._compiled_starts, Model(), owner)
            return self.spies.around(compiled, starts)

        return compile_and_watch

    def _compiled_starts(self, model: Model, owner: Any, args: Any, kwargs: Any) -> Ending | None:
        if isinstance(owner, torch.nn.Module):
            model = self._model_of(owner)
        model.is_an_update = model.is_an_update or isinstance(owner, torch.optim.Optimizer)
        if self._update or not (call_ends := self._function_starts(model, args, kwargs, is_compiled=True)):
            return None
        steps, call = self._finder, self._call
        assert steps and call
        versions, counts = self._models.weights_version(), dict(self._counts)

        def ends(result: Any) -> None:
            # The compiler may have traced the optimizer's hooks away, but not the change of the weights.
            now = zip(self._models.optimizers(), versions, self._models.weights_version(), strict=False)
            updated = [optimizer for optimizer, before, after in now if before != after]
            if updated and counts["backward"] == self._counts["backward"]:
                model.is_an_update, call.span.label = True, _OPTIMIZER
            for optimizer in updated if counts["update"] == self._counts["update"] else ():
                steps.update_starts(optimizer)
                steps.update_ends(optimizer)
            call_ends(result)

        return ends

    # Backward passes and updates

    def _backward_starts(self, args: Any, kwargs: Any) -> Ending | None:
        if not kwargs.get("accumulate_grad"):  # `autograd.grad`, which a forward pass may use as well
            steps = self._finder
            is_own_phase = steps and steps.is_recording and not (self._busy or self._call)
            return self._busy_with(steps, _BACKWARD, lambda _: None) if steps and is_own_phase else None
        if self._busy or not (steps := self._steps()):
            return None
        self._leave_model(ends_module_call=False)
        self._counts["backward"] += 1
        steps.backward_starts()

        def ends(result: Any) -> None:
            steps.backward_ends()
            self._back_in_script(steps)

        return self._busy_with(steps, _BACKWARD, ends)

    def _back_in_script(self, steps: StepFinder) -> None:
        if not (self._call or self._busy or self._update or self._is_in_wrapper):
            steps.call_ends()

    def _update_starts(self, frame: FrameType, optimizer: Any, *_: Any) -> None:
        # An update that raised has had no hook for its end, so only the stack shows that one is running.
        if self._update and self._update.frame in stack_from(frame):
            self._models.replace_optimizer(optimizer, by=self._update.optimizer)
            return
        if not (steps := self._steps()):
            return
        self._leave_model(ends_module_call=False)
        self._counts["update"] += 1
        if self._update:
            steps.timeline.leave(self._update.span)
        if not steps.has_trained:
            for kind in wrappers_around(frame) - self._wrappers:
                self._wrappers.add(kind)
                self.spies.patch(kind, "step", self._wrapper_starts)
        steps.update_starts(optimizer)
        self._update = _Update(frame, steps.timeline.enter(_OPTIMIZER), optimizer)

    def _update_ends(self, frame: FrameType, optimizer: Any, *_: Any) -> None:
        if self._update and self._update.frame is frame and (steps := self._finder):
            steps.timeline.leave(self._update.span)
            self._update = None
            steps.update_ends(optimizer)
            self._back_in_script(steps)

    def _wrapper_starts(self, args: Any, kwargs: Any) -> Ending | None:
        """This is no update yet: Accelerate's wrapper skips it while gradients accumulate."""
        if self._is_in_wrapper or not (steps := self._finder) or not (leave := self._timed(_OPTIMIZER)):
            return None
        self._is_in_wrapper = True

        def ends(result: Any) -> None:
            self._is_in_wrapper = False
            leave(result)
            if steps.is_recording:
                self._back_in_script(steps)

        return ends

    def _scaled_update_starts(self, args: Any, kwargs: Any) -> Ending:
        """A step that a GradScaler skips is a step too."""
        frame, optimizer = sys._getframe(2), args[1] if len(args) > 1 else kwargs.get("optimizer")
        optimizer = unwrapped(optimizer)
        self._update_starts(frame, optimizer)
        return lambda _: self._update_ends(frame, optimizer)


def _source_of(loader: Any) -> Source:
    # Once asked for its length, a loader of an iterable dataset warns if there are more batches.
    is_sized = not isinstance(getattr(loader, "dataset", None), IterableDataset)
    return Source(loader_facts(loader), length_of(loader) if is_sized else None)


def _is_exporting() -> bool:
    return bool(torch.jit.is_tracing() or torch.compiler.is_compiling())


def _without_our_hook(module: Any) -> Callable[[], bool]:
    has_any, hooks = module._has_any_global_hook, module._global_forward_pre_hooks

    def has_any_other() -> bool:
        if torch.compiler.is_dynamo_compiling() or _KEY not in hooks:
            return has_any()
        ours = hooks.pop(_KEY)
        try:
            return has_any()
        finally:
            hooks[_KEY] = ours

    return has_any_other
