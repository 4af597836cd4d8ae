"""Join ranks and cycles into one timeline for Perfetto."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from ..text import counted
from .common import BadInput, add_numbers_option, standard_output, tell, users_input


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="PATH", help="a run folder, or trace files")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="gzipped if it ends in .gz")
    add_numbers_option(parser, "--ranks", "only these ranks of a run")
    add_numbers_option(parser, "--steps", "only the cycles of a run that hold one of these steps")
    parser.add_argument("--stream", help="only this stream's cycles")
    parser.add_argument("--run", type=int, metavar="N", help="which of the folder's runs (default: newest)")


def run(arguments: Namespace) -> int:
    from ..traces import trace_file
    from ..traces.merge import merge

    empty: set[str] = set()

    def read(path: str) -> trace_file.Trace:
        trace = trace_file.read(path)
        if not any(event.ph in ("X", "C") for event in trace.events):
            empty.add(path)
        return trace

    with users_input():
        paths = list(dict.fromkeys(p for source in arguments.sources for p in _traces(source, arguments)))
        if not paths:
            raise BadInput(f"no trace in {', '.join(arguments.sources)} matches")
        output = arguments.output
        if output and os.path.realpath(output) in map(os.path.realpath, paths):
            raise BadInput(f"{output} is one of the traces to merge")
        header, events = merge(paths, read)
        if output is None:
            with standard_output() as stdout:
                trace_file.write_to(stdout.buffer, header, events)
        elif output.is_symlink() or (output.exists() and not output.is_file()):  # a rename would replace it
            with trace_file.create(output, compress=output.suffix == ".gz") as file:
                trace_file.write_to(file, header, events)
        else:
            trace_file.write(output, header, events)
    for path in sorted(empty):
        tell(f"{path} holds no spans, so it adds nothing")
    tell(f"merged {counted(len(paths), 'trace')}")
    return 0


def _traces(source: str, arguments: Namespace) -> Iterator[str]:
    from ..traces.folder import traces_or_runs
    from ..traces.helper import finish_leftovers

    found = traces_or_runs(source)
    if isinstance(found, list):
        if arguments.ranks or arguments.steps or arguments.stream or arguments.run:
            raise BadInput(f"{source} is no run folder, so choose by naming the trace files")
        yield from (str(Path(file)) for file in found)
        return
    folder, chosen = found, found.run(arguments.run)
    folder.damage += finish_leftovers(folder.path, chosen)
    for note in folder.notes(chosen):
        if (
            (not arguments.ranks or note.rank in arguments.ranks)
            and (not arguments.steps or any(step in arguments.steps for step in note.steps))
            and arguments.stream in (None, note.stream)
            and (path := folder.locate(note))
        ):
            yield path
    for line in folder.damage:
        tell(line)
