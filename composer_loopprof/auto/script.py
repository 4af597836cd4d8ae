"""Inside a script under `loopprof run`: waiting for a trainer, or for a loop of its own.

Nothing heavy is imported before torch is, because a script may first set torch's variables.
"""

import atexit
import functools
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from ..faults import Faults, print_harmlessly
from . import trainers

VARIABLE = "LOOPPROF_RUN"
_PROFILER, _EVAL_FRAME = "composer_loopprof.profiler", "torch._dynamo.eval_frame"
NO_STEP = (
    "no step was found: the script created no trainer, and its main thread ran no torch.nn.Module, "
    "backward pass or optimizer in a loop. To name its steps, import composer_loopprof and write the "
    "loop's first line as `for batch in composer_loopprof.Profiler().iterate(batches):`."
)


class Launch(NamedTuple):
    """What the command tells the script and its children, in `VARIABLE`."""

    pid: int
    is_launcher: bool
    # The first process that finds something to profile removes this file.
    nothing_found: str
    config: str | None
    overrides: list[str]


def profiler_from(config: str | None, overrides: list[str]) -> Any:
    """Builds the Profiler that the command's options describe; None if the file's block is empty."""
    from ..profiler import Profiler

    if config is not None:
        return Profiler.from_yaml(config, overrides)
    if not overrides:
        return Profiler()
    from ..config.block import from_document
    from ..config.document import from_overrides

    return from_document(Profiler, from_overrides(overrides))


def watch() -> "_Script | None":
    return _Script(Launch(*json.loads(os.environ[VARIABLE]))) if VARIABLE in os.environ else None


class _Script:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._pid = launch, os.getpid()
        self._trainers = trainers.TrainerWatcher(self._new_profiler, self._give_way)
        self._loops: Any = None
        self._whole: Any = None
        self._is_building = self._has_found = False
        names = ["torch", _EVAL_FRAME, _PROFILER, *trainers.MODULES]
        for module in [sys.modules[name] for name in names if name in sys.modules]:
            self._imported(module)
        sys.meta_path.insert(0, _AfterImport(set(names), self._imported))
        atexit.register(self.at_exit)

    def _imported(self, module: ModuleType) -> None:
        with Faults().guard(f"watching {module.__name__}"):
            if module.__name__ == "torch":
                self._watch_torch()
            elif module.__name__ == _EVAL_FRAME:
                if self._loops:
                    self._loops.spies.hide_from(module)
            elif module.__name__ == _PROFILER:
                self._give_way_to(module.Profiler)
            else:
                self._trainers.imported(module)

    def _watch_torch(self) -> None:
        try:
            from .loops import LoopWatcher
            from .no_steps import WholeScript
        except ImportError:  # it is our own package that imports torch, so the script has a Profiler
            return
        self._loops = LoopWatcher(self._new_profiler, self._found)
        self._loops.start()
        if _EVAL_FRAME in sys.modules:
            self._loops.spies.hide_from(sys.modules[_EVAL_FRAME])
        if self._launch.pid == (os.getppid() if self._launch.is_launcher else os.getpid()):
            self._whole = WholeScript()
            atexit.register(self.at_exit)  # again, to run before what torch has registered

    def _give_way_to(self, kind: Any) -> None:
        construct = kind.__init__

        @functools.wraps(construct)
        def give_way_and_construct(*args: Any, **kwargs: Any) -> None:
            if not self._is_building:
                self._give_way()
            construct(*args, **kwargs)

        kind.__init__ = give_way_and_construct

    def _new_profiler(self) -> Any:
        self._is_building = True
        try:
            return profiler_from(self._launch.config, self._launch.overrides)
        finally:
            self._is_building = False

    def _give_way(self) -> None:
        self._found()
        loops, self._loops = self._loops, None
        if loops:
            loops.stop(gives_way=True)

    def _found(self) -> None:
        whole, self._whole = self._whole, None
        if whole and os.getpid() == self._pid:
            whole.stop()
        if not self._has_found:
            self._has_found = True
            with suppress(OSError):
                os.remove(self._launch.nothing_found)

    def at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._loops:
            self._loops.at_exit()
        whole, is_unfound = self._whole, os.path.exists(self._launch.nothing_found)
        if whole or self._pid == self._launch.pid:
            self._found()
            if is_unfound:
                trainers.tell(NO_STEP)
                with Faults().guard("sampling the script"):
                    if whole and (lines := whole.record(self._new_profiler(), NO_STEP)):
                        print_harmlessly("\n".join(lines), sys.stderr)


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
