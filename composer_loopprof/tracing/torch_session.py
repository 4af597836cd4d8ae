"""One torch.profiler session, started and stopped by us. torch's own schedule is never used: it segfaults."""

import errno
import gc
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import ProfilerActivity

from ..faults import is_from_gpu, is_from_signal
from ..settings import TorchSettings

# A tenth of the cost of the public one.
Anchor = getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)

_STEP_COUNTER = "ProfilerStep"


def _step_counters() -> dict[str, int]:
    return getattr(autograd_profiler.KinetoStepTracker, "_step_dict", {})


def another_is_live() -> bool:
    if torch.autograd._profiler_enabled() or autograd_profiler._is_profiler_enabled:
        return True
    # One that is warming up sets no flag. The search is slow, so only when someone has made a session.
    if _STEP_COUNTER not in _step_counters():
        return False
    kinds = (torch.profiler.profile, autograd_profiler.profile)
    others = [other for other in gc.get_referrers(*kinds) if type(other) in kinds]
    if not others:  # the next one that is made puts the counter back
        autograd_profiler.KinetoStepTracker.erase_step_count(_STEP_COUNTER)
    return any(getattr(other, "entered", False) and not other.kineto_results for other in others)


def silence_in_forked_child() -> None:
    """A loader's worker inherits a live session, and would record into memory for as long as it lives."""
    if torch.autograd._profiler_enabled():
        torch.autograd._enable_record_function(False)


def _export_only() -> Any:
    """Gives the option with which torch 2.13 and later stop without building events for Python.

    The exported trace is the same, memory events included. Stacks do need those events.
    """
    config: Any = torch._C._profiler._ExperimentalConfig
    return config(trace_only=True) if hasattr(config, "trace_only") else None


def _ends_as_json(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16))
        return file.read().rstrip().endswith(b"}")


class TorchSession:
    """Two sessions crash torch, so `give_way` is called before another starts.

    A signal's exception may interrupt any of the methods, and `stop` still leaves torch's profiler off.
    """

    def __init__(
        self, settings: TorchSettings, cuda_device: int | None, give_way: Callable[[], None]
    ) -> None:
        self._cuda_device = cuda_device
        self._give_way = give_way
        # What the GPU reported as the session stopped. The trace can still be exported.
        self.device_error: str | None = None
        self._needs_stop = False
        self._prepare = autograd_profiler._prepare_profiler
        was_counted = _STEP_COUNTER in _step_counters()
        self._profile = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *([] if cuda_device is None else [ProfilerActivity.CUDA])],
            record_shapes=settings.record_shapes,
            profile_memory=settings.profile_memory,
            with_stack=settings.with_stack,
            with_flops=settings.with_flops,
            experimental_config=None if settings.with_stack else _export_only(),
        )
        # It refers back to the session, whose events and tensors would wait for the garbage collector.
        self._profile.action_map.clear()
        if not was_counted:
            autograd_profiler.KinetoStepTracker.erase_step_count(_STEP_COUNTER)

    def warm_up(self) -> None:
        prepare, give_way, owner = self._prepare, self._give_way, (threading.get_ident(), os.getpid())

        def prepare_ours(*args: Any, **kwargs: Any) -> Any:
            # torch sets its own flag earlier, and a stop between there and here would crash the process.
            self._needs_stop = True
            return prepare(*args, **kwargs)

        def prepare_after_we_stop(*args: Any, **kwargs: Any) -> Any:
            if (threading.get_ident(), os.getpid()) == owner:
                give_way()
            return prepare(*args, **kwargs)

        autograd_profiler._prepare_profiler = prepare_ours
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about cycles of torch's schedule, which we do not use
            self._profile.prepare_trace()
        autograd_profiler._prepare_profiler = prepare_after_we_stop

    def start(self) -> None:
        self._profile.start_trace()

    def stop(self) -> None:
        autograd_profiler._prepare_profiler = self._prepare
        if not (self._needs_stop and self._profile.profiler):
            return
        try:
            self._needs_stop = False
            if not torch.autograd._profiler_enabled():  # the only way to release one that has only warmed up
                self.start()
            # torch synchronizes the current device here, which has to be ours.
            with torch.cuda.device(-1 if self._cuda_device is None else self._cuda_device):
                self._profile.stop_trace()
        except BaseException as error:
            # A session that stays on crashes the process at its exit, so stop it without the device.
            if was_on := torch.autograd._profiler_enabled():
                self._profile.profiler.use_device = None
                self._profile.stop_trace()
            autograd_profiler._run_on_profiler_stop()
            if not (was_on and is_from_gpu(error)) or is_from_signal(error):
                raise
            self.device_error = str(error)

    def export(self, path: Path) -> None:
        """Raises OSError if the disk is full. Newer torch raises RuntimeError, and older torch nothing."""
        try:
            self._profile.export_chrome_trace(str(path))
        except RuntimeError as error:
            if "Failed to save trace" not in str(error):
                raise
        if not _ends_as_json(path):
            raise OSError(errno.ENOSPC, f"torch could not write a whole trace to {path.parent}; is it full?")
