"""Run a script, and profile its trainer or its own loop."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from ..auto.script import VARIABLE, Launch, profiler_from
from ..store.names import is_url
from .common import BadInput, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--folder", metavar="DIR", help="the run folder (default: loopprof_run)")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="an argument of Profiler, such as schedule.active=2",
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file with a `profiler:` block")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", nargs=REMAINDER, metavar="SCRIPT", help="a script, or a launcher such as torchrun"
    )


def run(arguments: Namespace) -> int:
    """Replaces this process with the script's, so that signals and the exit status need no passing on."""
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    command, environment = _command(program, arguments.is_module), dict(os.environ)
    with users_input():
        overrides = _overrides(arguments.set, arguments.folder)
        if _needs_no_check(arguments) or profiler_from(arguments.config, overrides):
            handle, nothing_found = tempfile.mkstemp(prefix="loopprof-run-")
            os.close(handle)
            config = arguments.config and os.path.abspath(arguments.config)
            environment[VARIABLE] = json.dumps(
                Launch(os.getpid(), command[0] != sys.executable, nothing_found, config, overrides)
            )
            path = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        if sys.platform == "win32":  # its exec starts another process, and the exit status is lost
            signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and decides
            return subprocess.call(command, env=environment)
        os.execve(command[0], command, environment)


def _needs_no_check(arguments: Namespace) -> bool:
    """Whether the options are at most a plain local folder. A check imports torch, which takes seconds."""
    if arguments.config is not None or arguments.set:
        return False
    if (folder := arguments.folder) is None:
        return True
    path = os.path.abspath(os.path.expanduser(folder))
    return bool(folder) and not is_url(folder) and path.isprintable() and not set("{}") & set(path)


def _command(program: list[str], is_module: bool) -> list[str]:
    if not program:
        raise BadInput(f"name the {'module' if is_module else 'script'} to run")
    if is_module:
        return [sys.executable, "-m", *program]
    if os.path.isfile(program[0]) or os.path.isfile(os.path.join(program[0], "__main__.py")):
        return [sys.executable, "--", *program]
    if launcher := shutil.which(program[0]):
        return [launcher, *program[1:]]
    raise BadInput(f"there is no script {program[0]}")


def _overrides(settings: list[str], folder: str | None) -> list[str]:
    """Spells the options as changes to a YAML file."""
    overrides = [
        text if text.startswith(("profiler.", "variables.")) else f"profiler.{text}" for text in settings
    ]
    if folder is not None:
        # Absolute, because the script may change its directory before its first step.
        folder = folder if is_url(folder) or not folder else os.path.abspath(os.path.expanduser(folder))
        overrides.append(f"profiler.folder={json.dumps(folder, ensure_ascii=False)}")
    return overrides
