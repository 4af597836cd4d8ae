"""Inside a script under `loopprof run`: attaching to each trainer as it is created.

Nothing heavy is imported until then, because a script may set torch's variables before it imports torch.
"""

import atexit
import functools
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from ..faults import print_harmlessly
from ..hosts import DESCRIBED, TRAINERS
from ..text import printable

VARIABLE = "LOOPPROF_RUN"
_COMPOSERS_PROFILER = "composer.profiler.profiler"


def tell(message: str) -> None:
    print_harmlessly(f"loopprof: {printable(message)}", sys.stderr)


def watch() -> None:
    if VARIABLE in os.environ:
        pid, no_trainer_yet, config = json.loads(os.environ[VARIABLE])
        watcher = _Watcher(no_trainer_yet, config)
        sys.meta_path.insert(0, _AfterImport({*TRAINERS, _COMPOSERS_PROFILER}, watcher.imported))
        atexit.register(_say_if_no_trainer_appeared, pid, no_trainer_yet)


def _say_if_no_trainer_appeared(pid: int, no_trainer_yet: str) -> None:
    if os.getpid() == pid:
        with suppress(OSError):
            os.remove(no_trainer_yet)
            tell(
                f"no trainer appeared, so nothing was profiled. The script must create {DESCRIBED}; "
                "a plain loop needs profiler.iterate()."
            )


class _AfterImport:
    """Finds modules as the other finders do, and calls `then` once each of those named has run."""

    def __init__(self, names: set[str], then: Callable[[ModuleType], None]) -> None:
        self._names, self._then = names, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._names:
            return None
        later = [f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve a whole archive
                    self._then(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


class _Watcher:
    def __init__(self, no_trainer_yet: str, config: str | None) -> None:
        self._no_trainer_yet, self._config = no_trainer_yet, config
        self._shared: Any = None

    def imported(self, module: ModuleType) -> None:
        if module.__name__ == _COMPOSERS_PROFILER:
            _stand_in_for(module.Profiler)
        elif kind := getattr(module, TRAINERS[module.__name__][0], None):
            self._attach_after_construction(kind)

    def _attach_after_construction(self, kind: Any) -> None:
        construct = kind.__init__

        @functools.wraps(construct)
        def construct_and_attach(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
            construct(trainer, *args, **kwargs)
            with suppress(OSError):
                os.remove(self._no_trainer_yet)
            try:
                self._attach(trainer)
            except Exception as error:
                tell(f"this {type(trainer).__name__} is not profiled: {error}")

        kind.__init__ = construct_and_attach

    def _attach(self, trainer: Any) -> None:
        from ..hosts.base.adapter import adapter_on

        if adapter_on(trainer):  # the script has given it a Profiler of its own
            return
        if hasattr(getattr(trainer, "state", None), "profiler"):  # each of Composer's Trainers is a run
            profiler = self._new_profiler()
        else:  # a trainer and its evaluators make one profile
            profiler = self._shared = self._shared or self._new_profiler()
        profiler.attach(trainer)
        if adapter := adapter_on(trainer):
            adapter.is_automatic = True

    def _new_profiler(self) -> Any:
        from ..profiler import Profiler

        return Profiler() if self._config is None else Profiler.from_yaml(self._config)


def _stand_in_for(composers: Any) -> None:
    """Its constructor returns ours, so the markers that the script asks it for are ours too."""

    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        from ..profiler import Profiler

        # A subclass has code of its own, and copy and pickle call this with no arguments.
        if kind is composers and (args or kwargs):
            try:
                return Profiler(*args, **kwargs)
            except (TypeError, ValueError) as error:
                tell(f"Composer's own Profiler stays: {error}")
        return object.__new__(kind)

    composers.__new__ = staticmethod(new)
