"""Finishing a cycle's files. Runs in the helper process, or in a reader if the helper died.

Parsing a trace holds the GIL for several times as long as exporting it, hence a process and not a thread.
"""

import errno
import gc
import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec
from filelock import Timeout

from ..store import frames
from ..store.files import check_room, locked
from ..store.names import PENDING, TRACES, Output, free_version, is_inside, path_part, versioned
from ..store.runs import Run
from ..store.schema import CycleNote
from ..subprocesses import send_reply
from . import composer_json, trace_file
from .assemble import assemble
from .digest import digest
from .memory_timeline import write_memory_timeline
from .pending import PendingFiles, PendingTrace, Reply, Request
from .tree import Tree

# An idle helper leaves, so that the memory of its last trace goes back to the machine.
_IDLE_S = 60


def finish(
    files: PendingFiles, job: PendingTrace, taken: Collection[str] = (), is_retry: bool = False
) -> list[str | None]:
    """Writes each of the job's outputs and returns their paths."""
    export = trace_file.parse(files.export.read_bytes()) if job.has_export else None
    size = files.export.stat().st_size if job.has_export else 0
    trace, placed = assemble(job, export)
    get_digest = cache(lambda: digest(Tree(trace.header, trace.events)))
    paths: list[Path | None] = []
    for output in job.outputs:
        path: Path | None = _destination(output, taken)
        assert path is not None
        check_room(path.parent, size)
        if output.kind == "trace" and is_retry and (noted := _noted_trace(files)):
            path = noted  # a second note would count the cycle twice
        elif output.kind == "trace":
            trace_file.write(path, trace.header, trace.events)
            is_own = path.is_relative_to(files.run_folder)
            job.note.path = (path.relative_to(files.run_folder) if is_own else path).as_posix()
            job.note.digest = msgspec.to_builtins(get_digest())
            _add_note(files, job)
        elif output.kind == "events":
            composer_json.write_cycle(path, job, trace, placed)
        elif output.kind == "merged" and paths[-1]:
            path = composer_json.add_to_merged(output, paths[-1], job.attempt_started)
        elif output.kind == "memory" and (memory := get_digest().memory()):
            write_memory_timeline(path, memory[0])
        else:
            path = None
        paths.append(path)
    files.remove()
    return [str(path) if path else None for path in paths]


def _destination(output: Output, taken: Collection[str]) -> Path:
    def is_taken(name: str) -> bool:
        path = Path(output.folder, name)
        return not output.overwrite and (str(path) in taken or path.exists())

    return Path(output.folder, versioned(output.name, free_version(output.name, is_taken)))


def _noted_trace(files: PendingFiles) -> Path | None:
    """Gives the job's trace, if an earlier helper got as far as its note before it was killed."""
    with suppress(OSError, frames.DamagedFile):
        for note in frames.read(files.notes, CycleNote):
            if note.job == files.job.stem:
                return files.run_folder / note.path
    return None


def _add_note(files: PendingFiles, job: PendingTrace) -> None:
    job.note.job = files.job.stem
    try:
        frames.create(files.notes, job.note)
    except FileExistsError:
        frames.append(files.notes, job.note)


def finish_leftovers(run_folder: Path, run: Run) -> Iterator[str]:
    """Finishes the traces that a run left when it was killed, and yields a line for each that it cannot."""
    owners = {attempt.path.stem: attempt for launch in run.launches for attempt in launch}
    for files in map(PendingFiles, sorted((run_folder / PENDING).glob("*.job"))):
        owner = owners.get(files.notes.stem)
        if owner is None or (owner.is_alive() and not files.abandoned.exists()):
            continue
        used = (files.job, files.export, files.notes, files.lock)
        if not all(is_inside(path, run_folder) for path in used):
            yield f"{files.job} leads out of the folder"
            continue
        try:
            with _holding(files, timeout_s=60):  # its helper may still be at work
                job = files.read()
                # The job's own paths are not trusted here: the folder may be moved, or someone else's.
                name = "/".join(map(path_part, Path(job.outputs[0].name).parts[-2:]))
                job.outputs = [Output("trace", str(run_folder / TRACES), name)]
                if not is_inside(_destination(job.outputs[0], ()), run_folder):
                    raise ValueError("its trace would be written outside the folder")
                finish(files, job, is_retry=True)
        except Timeout:
            continue
        except (OSError, ValueError, IndexError, msgspec.DecodeError) as error:
            if files.job.exists():
                yield f"{files.job} could not be finished: {error}"


@contextmanager
def _holding(files: PendingFiles, timeout_s: float = -1) -> Iterator[None]:
    """Locks a job's files, and removes the lock's own file if the job is gone afterwards."""
    try:
        with locked(files.lock, timeout_s):
            yield
    finally:
        with suppress(OSError):
            if not files.job.exists():
                files.lock.unlink()


def _answer(request: Request) -> Reply:
    files = PendingFiles(Path(request.job))
    with _holding(files):
        try:
            return Reply(finish(files, files.read(), request.taken, request.is_retry))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                with suppress(OSError):
                    files.remove()  # the job's checkpoints need the space more
            return Reply(storage_error=str(error))
        except Exception as error:
            return Reply(error=f"{type(error).__name__}: {error}")


def serve() -> None:
    """Answers one request a line, until the training process closes the pipe or asks nothing for a while."""
    gc.set_threshold(1_000_000)
    while True:
        leave = threading.Timer(_IDLE_S, os._exit, (0,))
        leave.start()
        line = sys.stdin.buffer.readline()
        leave.cancel()
        if not line:
            return
        send_reply(_answer(msgspec.json.decode(line, type=Request)))
