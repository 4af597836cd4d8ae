"""Inside a script under `loopprof run`: waiting for a trainer, or for a loop of its own.

Nothing heavy is imported before torch is, because a script may first set torch's variables.
"""

import atexit
import json
import os
import sys
import threading
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from ..calls import is_clean_exit
from ..faults import Faults, print_harmlessly
from ..imports import after_import, own_imports
from ..stand_ins import Bracket, stand_in_for
from . import endings, ray_train, trainers
from .short import plan

VARIABLE = "LOOPPROF_RUN"
_PROFILER = "composer_loopprof.profiler"
# Watched from here, because it may be the very module that imports torch.
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
NO_STEP = (
    "no step was found: the script created no trainer, and ran no torch.nn.Module, "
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
    directory: str  # where the command was typed
    folder: str  # the Profiler's argument
    command: str  # an id


def profiler_from(config: str | None, overrides: list[str]) -> Any:
    """Builds the Profiler that the command's options describe; None if the file's block is empty."""
    from .. import Profiler

    if config is not None:
        return Profiler.from_yaml(config, overrides)
    if not overrides:
        return Profiler()
    with own_imports():
        from ..config.block import from_document
        from ..config.document import from_overrides

    return from_document(Profiler, from_overrides(overrides))


def watch() -> "_Script | None":
    if VARIABLE not in os.environ:
        return None
    launch = Launch(*json.loads(os.environ[VARIABLE]))
    if plan.VARIABLE in os.environ:
        with own_imports([os.path.dirname(sys.argv[0]), *sys.path]):  # Python adds the script's folder later
            from .short.start import start

        start(short := plan.Plan.of_this_process())
        if os.getppid() == short.pid:  # the command has stayed, so this is the process that it started
            launch = launch._replace(pid=os.getpid())
    return _Script(launch)


def start_task(launch: list[Any]) -> Bracket:
    """Watches a block that the script has sent to this process, which may be on another machine."""
    return (_Script.current or _Script(Launch(*launch))).task()


class _Script:
    current: "_Script | None" = None

    def __init__(self, launch: Launch) -> None:
        _Script.current = self
        self._launch, self._pid = launch, os.getpid()
        self._trainers = trainers.TrainerWatcher(self._new_profiler, self._trainer_is_built)
        self._loops: Any = None
        self._whole: Any = None
        self._start_up: Any = None
        self._is_building = self._has_found = self._expects_trainer = False
        self._exits = endings.ExitWatcher(lambda error: self._loops and self._loops.exiting(error))
        watched = ["torch", _PROFILER, _TORCHDATA, ray_train.MODULE, *endings.MODULES, *trainers.MODULES]
        after_import(watched, self._imported)
        atexit.register(self.at_exit)

    def _imported(self, module: ModuleType) -> None:
        with Faults().guard(f"watching {module.__name__}"):
            if module.__name__ == "torch":
                self._watch_torch()
            elif module.__name__ == _PROFILER:
                self._give_way_to(module.Profiler)
            elif module.__name__ == ray_train.MODULE:
                ray_train.watch_trainers(module, self._hand_over)
            elif module.__name__ == _TORCHDATA:
                if self._loops:
                    self._loops.watch_torchdata(module)
            elif module.__name__ in endings.MODULES:
                endings.watch_children(module, self._task_ends)
            else:
                self._trainers.imported(module)

    def _watch_torch(self) -> None:
        try:
            with own_imports():
                from .loops import LoopWatcher
                from .no_steps import WholeScript
                from .start_up import StartUpWatch
        except ImportError:  # it is our own package that imports torch, so the script has a Profiler
            return
        self._exits.script_runs()
        self._loops = LoopWatcher(self._new_profiler, self._found, self._exits.fatal_error)
        self._loops.start()
        is_the_script = self._launch.pid == (os.getppid() if self._launch.is_launcher else os.getpid())
        self._start_up = StartUpWatch(self._launch, is_the_script)
        if is_the_script:
            self._whole = WholeScript()
            atexit.register(self.at_exit)  # again, to run before what torch has registered

    def _give_way_to(self, kind: Any) -> None:
        construct = kind.__init__

        @stand_in_for(construct)
        def give_way_and_construct(*args: Any, **kwargs: Any) -> None:
            if not self._is_building:
                self._give_way()
            construct(*args, **kwargs)

        kind.__init__ = give_way_and_construct

    def _new_profiler(self) -> Any:
        self._is_building = True
        try:
            profiler = profiler_from(self._launch.config, self._launch.overrides)
        finally:
            self._is_building = False
        profiler._settings.directory = self._launch.directory
        profiler._settings.command = self._launch.command
        return profiler

    def _task_ends(self, error: BaseException | None) -> None:
        if loops := self._loops:
            loops.patches.tell(loops.end_task, error)

    def _hand_over(self) -> list[Any]:
        """Leaves the training to other processes, and gives the fields of their `Launch`."""
        self._found()
        if self._start_up:
            self._start_up.close()
        return list(self._launch._replace(pid=-1))  # another machine may have a process with this id

    def task(self) -> Bracket:
        """Brackets this thread's work. It ends the recording, as the process will be killed afterwards."""
        if self._start_up:
            self._start_up.watched = threading.get_ident()

        def ends(error: BaseException | None) -> None:
            with Faults().guard("recording the task's end"):
                self._task_ends(error)
                if self._start_up:
                    self._start_up.close()
                if not self._has_found and error is None:
                    trainers.tell(NO_STEP)
                elif not self._has_found and error is not None:
                    self._record_failure(error)

        return Bracket(ends)

    def _trainer_is_built(self) -> None:
        self._expects_trainer = True
        self._give_way()

    def _give_way(self) -> None:
        self._found()
        loops, self._loops = self._loops, None
        if loops:
            loops.stop(gives_way=True)

    def _found(self) -> None:
        self._exits.script_runs()
        whole, self._whole = self._whole, None
        if whole and os.getpid() == self._pid:
            whole.stop()
        if not self._has_found:
            self._has_found = True
            if self._start_up:
                self._start_up.has_found = True
            with suppress(OSError):
                os.remove(self._launch.nothing_found)

    def at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error = self._exits.fatal_error()
        if self._start_up:
            self._start_up.close()
        if self._loops:
            self._loops.at_exit()
        whole, is_unfound = self._whole, os.path.exists(self._launch.nothing_found)
        expects_trainer, self._expects_trainer = self._expects_trainer, False
        if whole or self._pid == self._launch.pid:
            self._found()
        else:
            is_unfound = False
        self._exits.close()
        with Faults().guard("recording the script's end"):
            if error is not None and not is_clean_exit(error):
                if is_unfound or expects_trainer:
                    self._record_failure(error)
            elif is_unfound:
                trainers.tell(NO_STEP)
                if whole and (lines := whole.record(self._new_profiler(), NO_STEP)):
                    print_harmlessly("\n".join(lines), sys.stderr)

    def _record_failure(self, error: BaseException) -> None:
        with own_imports():
            from ..record.process_life import has_recorded
            from .early_failure import record_failure

        if not has_recorded():
            record_failure(error, self._launch.folder, self._launch.directory, self._launch.command)
