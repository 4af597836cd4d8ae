"""How a script under `loopprof run` ends: by an exception, an exit or its last line, in its loop or later."""

import dis
import sys
import threading
from _sitebuiltins import Quitter
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType, SimpleNamespace
from typing import Any, cast

from ..calls import Exit, RawFrame, calls_from, calls_left_by, cause_of, line_at, stack_from
from ..stand_ins import drop_frame, stand_in_for
from .functions import loops_in

MODULES = {"multiprocessing.pool", "multiprocessing.process"}
UNKNOWN_STATUS = "unknown"


class ExitWatcher:
    """Finds out at exit whether a SystemExit ended the script. Python has disposed of it by then.

    Args:
        exiting: Is called with the exception as the script calls `sys.exit`.
    """

    def __init__(self, exiting: Callable[[BaseException], None]) -> None:
        self._exiting = exiting
        self._latest: Exit | None = None
        self._script: FrameType | None = None  # it holds only the script's globals, which live anyway
        sys.exit = self._noting(sys.exit)
        Quitter.__call__ = self._noting(Quitter.__call__)  # type: ignore[method-assign]

    def _noting(self, exit_: Any) -> Any:
        @stand_in_for(exit_)
        def note_and_exit(*args: Any, **kwargs: Any) -> None:
            try:
                exit_(*args, **kwargs)
            except SystemExit as error:
                if _is_main_thread():
                    cause = cause_of(error)
                    calls = calls_from(sys._getframe(1)) if cause is error else calls_left_by(cause)
                    self._latest = Exit(error.code, type(cause).__name__, calls)
                    self._exiting(error)
                drop_frame(error)
                raise

        return note_and_exit

    def script_runs(self) -> None:
        """Notes that the script is going on, and looks for its own frame."""
        self._latest = None
        for frame in stack_from(sys._getframe()):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                self._script = frame

    def fatal_error(self) -> BaseException | None:
        """Returns what is ending the process; None if the script has run to its end."""
        if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
            return cast(BaseException, error)
        script = self._script
        if script is None or script in stack_from(sys._getframe()):  # as in a child of multiprocessing
            return self._latest
        code, offset = script.f_code, script.f_lasti
        instruction = dis.opname[code.co_code[offset]]
        if instruction.startswith("RETURN"):  # the script has caught any earlier exit
            return None
        # Of a `raise SystemExit`, only the script's own line is known. The usual last line is such a raise.
        status = None if instruction.startswith("RAISE") else UNKNOWN_STATUS
        return self._latest or Exit(status, "SystemExit", [(code, offset, script.f_globals)])

    def close(self) -> None:
        """Lets go of the script's globals, so that Python frees them when it otherwise would."""
        self._script = self._latest = None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class LoopLines:
    """The lines of the loops in which steps were seen."""

    def __init__(self) -> None:
        self._lines: dict[tuple[CodeType, int], set[int]] = {}  # by a call that was running in a step

    def add(self, calls: list[RawFrame]) -> None:
        for code, offset, names in reversed(calls):
            if names.get("__package__") == "multiprocessing":  # the rest is the parent's, or the pool's
                return
            if (code, offset) not in self._lines:
                self._lines[code, offset] = _lines_of_loops_around(code, offset)

    def hold(self, calls: list[RawFrame]) -> bool:
        """Tells whether one of the calls is made from such a loop."""
        return any(
            known == code and line_at(code, offset) in lines
            for code, offset, _ in calls
            for (known, _), lines in self._lines.items()
        )

    def lead_to(self, call: RawFrame) -> bool:
        """Tells whether steps were seen beneath this very call."""
        return call[:2] in self._lines


def _lines_of_loops_around(code: CodeType, offset: int) -> set[int]:
    """This goes by lines, as Python moves handlers past a loop's end."""
    lines: set[int] = set()
    for body in loops_in(code):
        if offset in body:
            known = [line for start, _, line in code.co_lines() if line and start in body]
            lines.update(range(min(known, default=0), max(known, default=0) + 1))
    return lines


def watch_children(module: ModuleType, task_ends: Callable[[BaseException | None], None]) -> None:
    """Has `task_ends` called when a child of multiprocessing has done its work, with that work's exception.

    A pool kills its workers as soon as it has their results, so they are told before they send one.
    """
    if module.__name__ == "multiprocessing.pool":
        work = module.worker

        @stand_in_for(work)
        def worker(tasks: Any, results: Any, *args: Any) -> Any:
            def put(result: Any) -> None:
                has_succeeded, value = result[2]
                task_ends(None if has_succeeded else getattr(value, "exc", value))
                results.put(result)

            told = SimpleNamespace(put=put, _reader=results._reader) if _is_main_thread() else results
            return work(tasks, told, *args)

        module.worker = worker  # type: ignore[attr-defined]
        return
    run = module.BaseProcess.run

    @stand_in_for(run)
    def run_and_tell(process: Any) -> None:
        try:
            run(process)
        except BaseException as error:
            if process is module.current_process():
                task_ends(error)
            drop_frame(error)
            raise

    module.BaseProcess.run = run_and_tell
