"""Inside a script under `loopprof run`: recording a loop that has no trainer, on whichever thread it runs."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import _global_parameter_registration_hooks
from torch.utils.data import get_worker_info

from ..calls import is_clean_exit
from ..faults import Faults
from ..hosts.generation.stream import GenerateStream
from ..hosts.generation.transformers import TransformersGenerate
from ..hosts.phases.global_patches import OnReturn
from ..hosts.phases.models import Models, phase_of
from ..hosts.phases.watcher import FORWARD, PhaseWatcher
from .environments import CLASSES, Environments
from .loaders import Loaders
from .passes import TRAIN
from .steps import StepFinder
from .threads import when_thread_ends

# What a pool's worker may spend on ending a call after each of its tasks.
_LEAST_ENDING_S, _MOST_ENDING_SHARE = 5.0, 0.05


class LoopWatcher(PhaseWatcher[StepFinder]):
    """Also watches the loaders, and tells a `StepFinder`. The first work of a loop starts the recording.

    Args:
        new_profiler: Makes the Profiler.
        found: Is called when the first step of a pass has ended.
        fatal_error: Tells at exit what has ended the process.
    """

    def __init__(
        self,
        new_profiler: Callable[[], Any],
        found: Callable[[], None],
        fatal_error: Callable[[], BaseException | None],
    ) -> None:
        super().__init__(threading.main_thread().ident, Models())
        self._new_profiler, self._found, self._fatal_error = new_profiler, found, fatal_error
        self._is_between_tasks = False
        self._began, self._ending_s = time.monotonic(), 0.0
        self._pid = os.getpid()
        self._loaders, self._environments = Loaders(self), Environments(self)
        self._has_weights = self._has_moved = False

    def start(self) -> None:
        super().start()
        self._loaders.start()
        patches = self.patches
        patches.patch(torch.optim.Optimizer, "__init__", self._optimizer_starts, self._optimizer_starts)
        weights_hook = patches.hook(self._weights_are_made, self._weights_are_made)
        _global_parameter_registration_hooks[self.hook_key] = weights_hook
        patches.undo.callback(_global_parameter_registration_hooks.pop, self.hook_key, None)
        for name in CLASSES:
            patches.after_import(name, self._environments.watch)
        TransformersGenerate(patches, self._generate_starts, self._is_generating).start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def watch_torchdata(self, module: ModuleType) -> None:
        self.patches.tell(self._loaders.watch_torchdata, module)

    def _weights_are_made(self, *_: Any) -> None:
        self._has_weights = True

    def _optimizer_starts(self, args: Any, kwargs: Any) -> OnReturn:
        def ends(_: Any) -> None:
            self.models.add_optimizer(args[0])
            if steps := self.recording_loop():
                steps.optimizer_is_built()
            elif not self._is_recording:  # the thread that builds it most likely trains too
                self._move_here()

        return ends

    @property
    def has_model(self) -> bool:
        return self._has_weights or self.loop is not None or bool(self.models.optimizers())

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def _is_recording(self) -> bool:
        return self.loop is not None and not self._is_between_tasks

    @property
    def is_training(self) -> bool:
        return self.loop is not None and self.loop.has_run_backward

    def _after_fork(self) -> None:
        if self.patches.thread is not None:
            self.patches.thread = threading.get_ident()

    def stop(self, error: BaseException | None = None, gives_way: bool = False) -> None:
        """Leaves torch as it was, and ends the recording. One that gives way before it trained is removed."""
        self.close()
        finder, self.loop = self.loop, None
        if finder and os.getpid() == self._pid:
            is_unwanted = gives_way and not finder.has_trained
            with finder.faults.guard("stopping the profiler"):
                has_failed = self._finish(finder, GeneratorExit() if is_unwanted else error)
                if is_unwanted or not (finder.definitions or has_failed or self._is_between_tasks):
                    finder.recorder.discard()
                else:
                    self._found()

    def _finish(self, finder: StepFinder, error: BaseException | None) -> bool:
        """Ends the call, and tells whether an error has ended it."""
        self.forget_running()
        if not self._is_between_tasks:
            finder.timeline.thread = threading.get_ident()  # its own may have ended, or be left behind
            finder.finish(error)
        return error is not None and not is_clean_exit(error)

    def end_task(self, error: BaseException | None) -> None:
        """Ends the call of a thread or of a child of multiprocessing, which may be killed from now on."""
        if not (finder := self.loop) or os.getpid() != self._pid or self._is_between_tasks:
            return
        began = time.monotonic()
        if self._finish(finder, error) or finder.definitions:
            self._is_between_tasks = True
            self._found()
        else:
            self.loop = None
            finder.recorder.discard()
        self._ending_s += time.monotonic() - began
        if self._ending_s > max(_LEAST_ENDING_S, _MOST_ENDING_SHARE * (began - self._began)):
            finder.faults.warn(
                "tasks", "this worker's tasks are too short to profile; its later ones are not."
            )
            self.stop()

    def exiting(self, error: BaseException) -> None:
        if self.loop and self.loop.is_recording:
            self.loop.timeline.note_error(error, is_shown_again=False)

    def _failed(self, error: Exception) -> None:
        faults = self.loop.faults if self.loop else Faults()
        faults.failed("finding the loop's steps", error, "Training goes on, and is no longer profiled.")
        self.stop(error)

    def started_loop(self) -> StepFinder | None:
        """Returns the finder, unless this process is a loader's worker or a fork of one that records."""
        if self.loop is None and get_worker_info() is None:
            if os.getpid() != self._pid:
                self._pid, self._began = os.getpid(), time.monotonic()
            self.loop = StepFinder(self._new_profiler(), self.models, self._found)
            self.loop.watch_environments = self._environments.switch
            self._record(self.loop)
            atexit.register(self.at_exit)
            # A process that multiprocessing forks runs nothing of atexit's.
            multiprocessing.util.Finalize(None, self.at_exit, exitpriority=100)
        elif self.loop and self._is_between_tasks and os.getpid() == self._pid:
            self._is_between_tasks = False
            self._record(self.loop)
        if self.loop and self.loop.is_recording:
            return self.loop
        self.close()
        return None

    def _record(self, finder: StepFinder) -> None:
        finder.record(TRAIN)
        if finder.is_recording:
            self._loaders.catch_up(finder)

    def at_exit(self) -> None:
        self.stop(self._fatal_error() or sys.exc_info()[1])

    def _save_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        if self.opaque_spans or not (steps := self.recording_loop()):
            return None
        self.leave_model()
        return super()._save_starts(args, kwargs) if steps.checkpoint_starts() else None

    def _generate_starts(self) -> GenerateStream | None:
        """Begins the recording if need be: a generation may be the script's first work."""
        steps = self.started_loop()
        return steps.generations if steps else None

    def _is_generating(self, is_running: bool) -> None:
        self.opaque_spans += 1 if is_running else -1
        self.switch_hooks()
        self.tell_if_back_in_script()

    # The watch goes to the thread that trains, and back to the main thread when that one ends.

    def _module_starts_elsewhere(self, module: Any, args: Any) -> None:
        if self.is_training or not (self.models.optimizers() or self._loaders.is_reading):
            return
        if not self._is_recording:
            is_the_loop = phase_of(module) is FORWARD
        else:  # only once, or two threads would take the watch from each other until one has trained
            is_the_loop = not self._has_moved and torch.is_grad_enabled() and self.models.is_optimized(module)
        if is_the_loop:
            self._move_here()

    def _backward_starts_elsewhere(self, args: Any, kwargs: Any) -> None:
        if not kwargs.get("accumulate_grad") or torch._C._current_graph_task_id() != -1:
            return  # the second is one of autograd's threads, in a checkpoint's backward pass
        if not self.is_training:
            self._move_here()
        elif self.loop:
            self.loop.faults.warn(
                "threads",
                "more than one thread trains, and only the first is timed. To time another, give it a "
                "Profiler of its own and loop over profiler.iterate(loader).",
            )

    def _move_here(self) -> None:
        """Takes the watch, unless its thread is in our code or in a trace, which no other can stop."""
        thread, recording = threading.get_ident(), self.loop and self.loop.recording
        if thread == self.patches.thread or (self.is_forked and self.loop):
            return
        if recording and (self.patches.listening > 1 or recording.tracer.cycle):
            return
        self._has_moved = self._has_moved or self._is_recording
        self.patches.thread = thread
        self.end_task(None)
        self.forget_running()
        if threading.current_thread() is not threading.main_thread():
            when_thread_ends(lambda error: self.patches.tell(self._thread_ends, error))

    def _thread_ends(self, error: BaseException | None) -> None:
        if self.patches.thread == threading.get_ident():
            self.end_task(error)
            self._has_moved = False
            self.patches.thread = self.patches.thread and threading.main_thread().ident
