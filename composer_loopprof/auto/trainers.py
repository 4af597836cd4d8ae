"""Inside a script under `loopprof run`: attaching to each trainer as it is created."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..faults import print_harmlessly
from ..hosts import TRAINERS
from ..imports import own_imports
from ..stand_ins import stand_in_for
from ..text import printable

_COMPOSERS_PROFILER = "composer.profiler.profiler"
MODULES = {*TRAINERS, _COMPOSERS_PROFILER}


def tell(message: str) -> None:
    print_harmlessly(f"loopprof: {printable(message)}", sys.stderr)


class TrainerWatcher:
    """Is told when one of `MODULES` has been imported. It calls `found` before a trainer is created."""

    def __init__(self, new_profiler: Callable[[], Any], found: Callable[[], None]) -> None:
        self._new_profiler, self._found = new_profiler, found
        self._shared: Any = None

    def imported(self, module: ModuleType) -> None:
        if module.__name__ == _COMPOSERS_PROFILER:
            _replace_composers(module.Profiler)
        elif kind := getattr(module, TRAINERS[module.__name__][0], None):
            self._attach_after_construction(kind)

    def _attach_after_construction(self, kind: Any) -> None:
        construct = kind.__init__

        @stand_in_for(construct)
        def construct_and_attach(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
            self._found()
            construct(trainer, *args, **kwargs)
            try:
                self._attach(trainer)
            except Exception as error:
                tell(f"this {type(trainer).__name__} is not profiled: {error}")

        kind.__init__ = construct_and_attach

    def _attach(self, trainer: Any) -> None:
        with own_imports():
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


def _replace_composers(composers: Any) -> None:
    """Its constructor returns ours, so the markers that the script asks it for are ours too."""

    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        from .. import Profiler

        # A subclass has code of its own, and copy and pickle call this with no arguments.
        if kind is composers and (args or kwargs):
            try:
                return Profiler(*args, **kwargs)
            except (TypeError, ValueError) as error:
                tell(f"Composer's own Profiler stays: {error}")
        return object.__new__(kind)

    composers.__new__ = staticmethod(new)
