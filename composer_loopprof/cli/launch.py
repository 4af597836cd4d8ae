"""How `run` and `tune` start the user's script, with our watcher inside."""

import json
import os
import shutil
import sys
import tempfile
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from uuid import uuid4

from ..auto.script import VARIABLE, Launch
from .common import BadInput


def add_program(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", nargs=REMAINDER, metavar="SCRIPT", help="a script, or a launcher such as torchrun"
    )


def command_of(arguments: Namespace) -> list[str]:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise BadInput(f"name the {'module' if arguments.is_module else 'script'} to run")
    if arguments.is_module:
        return [sys.executable, "-m", *program]
    if os.path.isfile(program[0]) or os.path.isfile(os.path.join(program[0], "__main__.py")):
        return [sys.executable, "--", *program]
    if launcher := shutil.which(program[0]):
        return [launcher, *program[1:]]
    raise BadInput(f"there is no script {program[0]}")


def check_short_runs() -> None:
    if sys.platform == "win32":
        raise BadInput("a short run cannot protect your files on Windows; use WSL")


def watched_environment(
    command: list[str], folder: str, config: str | None, overrides: list[str], scratch: str | None = None
) -> dict[str, str]:
    """Returns the variables under which a command's Python processes are profiled."""
    handle, nothing_found = tempfile.mkstemp(prefix="loopprof-run-", dir=scratch)
    os.close(handle)
    place = os.getpid(), command[0] != sys.executable, nothing_found
    launch = Launch(*place, config and os.path.abspath(config), overrides, os.getcwd(), folder, uuid4().hex)
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {**os.environ, VARIABLE: json.dumps(launch), "PYTHONPATH": os.pathsep.join(filter(None, path))}
