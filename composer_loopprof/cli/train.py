"""Build a Composer job from a YAML file, and train. The file runs code, like a script."""

import logging
import sys
import warnings
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from ..faults import log
from .common import BadInput, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the job, such as yamls/quickstart.yaml")
    parser.add_argument(
        "overrides", nargs="*", default=(), metavar="dotted.key=value", help="changes to the file's values"
    )


def run(arguments: Namespace) -> int:
    if find_spec("composer") is None:
        raise BadInput(
            "`train` needs Composer: install this package with its extra, composer_loopprof[composer]"
        )
    from ..config.document import read_file

    with users_input():  # before Composer's import, which takes seconds
        document = read_file(arguments.file, arguments.overrides)
    from .job import build_trainer

    sys.path.insert(0, "")  # so that a _target_ can be in the user's own files, as under `python -m`
    warnings.filterwarnings("ignore", "The profiler is enabled")  # Composer's, about its own profiler's cost
    with users_input():
        trainer = build_trainer(document)
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    try:
        trainer.fit()
    finally:
        trainer.engine.close()  # trainer.close() adds a barrier, at which a failed rank would hang
    return 0
