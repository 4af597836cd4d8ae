"""Build a Composer job from a YAML file, and train. The file runs code, like a script."""

import logging
import sys
import warnings
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from ..faults import log
from .common import BadInput, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("overrides", nargs="*", metavar="dotted.key=value")


def run(arguments: Namespace) -> int:
    if find_spec("composer") is None:
        raise BadInput(
            "`train` needs Composer: install this package with its extra, composer_loopprof[composer]"
        )
    from ..config.job import read_job

    sys.path.insert(0, "")  # so that a _target_ can be in the user's own files, as under `python -m`
    warnings.filterwarnings("ignore", "The profiler is enabled")  # Composer's, about its own profiler's cost
    with users_input():
        trainer = read_job(arguments.file, arguments.overrides).build()
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    try:
        trainer.fit()
    finally:
        trainer.engine.close()
    return 0
