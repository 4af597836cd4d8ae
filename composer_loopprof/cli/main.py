"""Arguments, and the exit status: 0, 1 for a failed gate, 2 for bad input or output."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from . import capture, compare, merge, report, run, status, train, tune
from .common import BadInput, emit, tell

_COMMANDS = (train, run, tune, report, compare, merge, status, capture)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(f"{message} (see `{self.prog} --help`)")
        self.exit(2)

    def _print_message(self, message: str, file: object = None) -> None:
        emit(message.rstrip(), None)  # the help or the version; argparse's own would hide a failing stdout


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns the exit status."""
    command = None
    try:
        arguments = _parsed(list(sys.argv[1:] if argv is None else argv))
        command = arguments.command
        return int(command.run(arguments))
    except KeyboardInterrupt:
        return 130
    except BadInput as error:
        tell(str(error))
    except Exception as error:
        if command is train:  # the user's own code ran, and they need its traceback
            raise
        if isinstance(error, BrokenPipeError):  # as under `| head`
            return 0
        is_memory = isinstance(error, MemoryError)
        tell("out of memory; try a machine that has more" if is_memory else f"unexpected {error!r}")
    return 2


def _parsed(words: list[str]) -> argparse.Namespace:
    """DeepSpeed's launcher puts `--local_rank` in front of all arguments. It is meant for the script."""
    if words[1:2] != ["run"] or not re.fullmatch(r"--local[-_]rank=\d+", words[0]):
        return _parser().parse_args(words)
    arguments = _parser().parse_args(words[1:])
    arguments.program.insert(2 if arguments.program[:1] == ["--"] else 1, words[0])
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="loopprof", description="Where a PyTorch training loop's time goes.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command)
    return parser
