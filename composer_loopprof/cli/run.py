"""Run a script, and profile its trainer or its own loop."""

import json
import os
import signal
import subprocess
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from tempfile import TemporaryDirectory

from ..auto.script import profiler_from
from ..auto.short.plan import Plan
from ..store.names import is_url
from ..text import counted
from .common import BadInput, tell, users_input
from .launch import add_program, check_short_runs, command_of, watched_environment

# A short run that was sent Ctrl-C gets this long to save its profile.
_TIME_TO_STOP_S = 10
_LISTED = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--folder", metavar="DIR", help="the run folder (default: loopprof_run)")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="an argument of Profiler, such as schedule.active=2",
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file with a `profiler:` block")
    parser.add_argument(
        "--steps",
        type=_steps,
        metavar="N",
        help="end after N steps of training, and change no file of yours",
    )
    add_program(parser)


def _steps(text: str) -> int:
    if not text.isdecimal() or not 0 < len(text.lstrip("0")) < 19:
        raise ArgumentTypeError(f"expected a number of 1 or more, not {text!r}")
    return int(text)


def run(arguments: Namespace) -> int:
    """Replaces this process with the script's, so that signals and the exit status need no passing on."""
    command, environment = command_of(arguments), dict(os.environ)
    with users_input():
        overrides = _overrides(arguments.set, arguments.folder)
        folder = _checked_folder(arguments, overrides)
        if arguments.steps:
            return _run_briefly(command, folder, overrides, arguments)
        if folder:
            environment = watched_environment(command, folder, arguments.config, overrides)
        if sys.platform == "win32":  # its exec starts another process, and the exit status is lost
            signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and decides
            return subprocess.call(command, env=environment)
        os.execve(command[0], command, environment)


def _run_briefly(command: list[str], folder: str | None, overrides: list[str], arguments: Namespace) -> int:
    """Stays beside the script, to end its processes and to remove what it has written."""
    check_short_runs()
    from ..tuning.short_run import ShortRun, handling

    if folder is None:
        raise BadInput(f"--steps needs the profiler to count them, and {arguments.config} turns it off")
    with TemporaryDirectory(prefix="loopprof-run-") as scratch:
        environment = watched_environment(command, folder, arguments.config, overrides, scratch)
        with (
            ShortRun(command, environment, Plan(arguments.steps, is_traced=True, logs=scratch)) as job,
            handling(lambda number, _: job.process.send_signal(number), (signal.SIGTERM, signal.SIGHUP)),
        ):
            try:
                status = job.wait()
            except KeyboardInterrupt:  # a terminal has sent it to the script too
                job.wait(_TIME_TO_STOP_S)
                raise
            if changed := [os.path.relpath(path) for path in job.changed_files()]:
                names = ", ".join(changed[:_LISTED]) + ", ..." * (len(changed) > _LISTED)
                tell(f"the script's changes to {counted(len(changed), 'file')} were not kept: {names}")
    return status or 0


def _checked_folder(arguments: Namespace, overrides: list[str]) -> str | None:
    """Checks the options, and returns their run folder; None if they turn profiling off."""
    if _needs_no_check(arguments):
        return str(arguments.folder or "{run_name}")
    profiler = profiler_from(arguments.config, overrides)
    return str(profiler._settings.folder) if profiler else None


def _needs_no_check(arguments: Namespace) -> bool:
    """Whether the options are at most a plain local folder. A check imports torch, which takes seconds."""
    if arguments.config is not None or arguments.set:
        return False
    if (folder := arguments.folder) is None:
        return True
    return bool(folder) and not is_url(folder) and folder.isprintable() and not set("{}") & set(folder)


def _overrides(settings: list[str], folder: str | None) -> list[str]:
    """Spells the options as changes to a YAML file."""
    overrides = [
        text if text.startswith(("profiler.", "variables.")) else f"profiler.{text}" for text in settings
    ]
    if folder is not None:
        overrides.append(f"profiler.folder={json.dumps(folder, ensure_ascii=False)}")
    return overrides
