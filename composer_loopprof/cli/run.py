"""Run a script, and profile the trainers that it creates."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from ..auto.trainers import VARIABLE
from .common import BadInput, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [--config FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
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
        if arguments.config is None or _turns_profiling_on(arguments.config):
            # The first process that attaches to a trainer removes it.
            handle, no_trainer_yet = tempfile.mkstemp(prefix="loopprof-run-")
            os.close(handle)
            config = arguments.config and os.path.abspath(arguments.config)
            environment[VARIABLE] = json.dumps([os.getpid(), no_trainer_yet, config])
            path = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        if sys.platform == "win32":  # its exec starts another process, and the exit status is lost
            signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and decides
            return subprocess.call(command, env=environment)
        os.execve(command[0], command, environment)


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


def _turns_profiling_on(config: str) -> bool:
    from ..profiler import Profiler

    return Profiler.from_yaml(config) is not None
