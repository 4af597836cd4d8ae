"""Try the fixes that a short run's findings propose, and measure each. No file of yours is changed."""

import signal
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..store.names import is_url
from ..views.json import render_json
from .common import BadInput, emit, tell, users_input
from .launch import add_program, check_short_runs, command_of, watched_environment

_INTERRUPTED = 130


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--folder", metavar="DIR", default="loopprof_tune", help="for the runs (default: %(default)s)"
    )
    parser.add_argument(
        "--change-rounding", action="store_true", help="also try TF32, bf16 and torch.compile"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    add_program(parser)


def run(arguments: Namespace) -> int:
    check_short_runs()
    from ..tuning.jobs import Job, RunFailed
    from ..tuning.search import Search
    from ..tuning.short_run import handling
    from ..views.tuning import render_tuning

    command, stopped, status = command_of(arguments), None, 0
    if not arguments.folder or is_url(arguments.folder):
        raise BadInput(f"--folder must be a local folder, not {arguments.folder!r}")
    with users_input(), TemporaryDirectory(prefix="loopprof-tune-") as scratch:

        def environment(folder: str) -> dict[str, str]:
            return watched_environment(command, folder, None, [], scratch)

        job = Job(command, environment, Path(arguments.folder).expanduser(), scratch)
        search = Search(job, arguments.change_rounding, tell)
        try:
            with handling(signal.default_int_handler):
                search.run()
        except KeyboardInterrupt:
            stopped, status = "tuning was interrupted", _INTERRUPTED
        except RunFailed as error:
            if search.result()["step_s"] is None:
                raise BadInput(f"the script cannot be tuned: {error}") from None
            stopped, status = f"a run that had worked before failed: {error}", 2
    result = search.result(stopped)
    emit(render_json(result) if arguments.format == "json" else render_tuning(result), None)
    return status
