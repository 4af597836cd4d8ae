"""Arguments, and the exit status: 0, 1 for a failed gate, 2 for bad input."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..words import printable
from . import capture, compare, merge, report, run, status, train
from .common import BadInput

_COMMANDS = (train, run, report, compare, merge, status, capture)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="loopprof", description="Where a PyTorch training loop's time goes.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except BadInput as error:
        print(f"loopprof: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
