"""Inside a script under `loopprof run`: sending the profiler along to Ray Train's workers.

A cluster's workers are no children of the script, so they inherit nothing from it. What they do get is the
training function. So that is wrapped in one that starts the profiler there.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..stand_ins import stand_in_for

MODULE = "ray.train.torch"
_FUNCTION = "train_loop_per_worker"


def watch_trainers(module: ModuleType, hand_over: Callable[[], list[Any]]) -> None:
    """Has each new TorchTrainer wrap its function. `hand_over` gives the fields of the workers' `Launch`."""
    construct = module.TorchTrainer.__init__

    @stand_in_for(construct)
    def wrap_and_construct(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        if args and callable(args[0]):
            args = (profiled(args[0], hand_over()), *args[1:])
        elif callable(kwargs.get(_FUNCTION)):
            kwargs[_FUNCTION] = profiled(kwargs[_FUNCTION], hand_over())
        construct(trainer, *args, **kwargs)

    module.TorchTrainer.__init__ = wrap_and_construct


def profiled(train: Callable[..., Any], launch: list[Any]) -> Callable[..., Any]:
    """Wraps a function that cloudpickle will send to another process."""

    # It is pickled with its code, and uses no name of this file, so a worker that lacks us still trains.
    @functools.wraps(train)
    def train_profiled(*args: Any, **kwargs: Any) -> Any:
        import sys
        from contextlib import nullcontext

        task: Any = nullcontext()
        try:
            from composer_loopprof.auto.script import start_task

            task = start_task(launch)
        except Exception as error:
            print(f"loopprof: this worker is not profiled: {error}.", file=sys.stderr)
        with task:
            try:
                return train(*args, **kwargs)
            except BaseException as error:  # this frame is left out, as Ray leaves out its own
                BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise

    return train_profiled
