"""Seeing each cycle through after its export: into the run folder, finished by the helper, and uploaded."""

import posixpath
import shutil
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from urllib.parse import urlparse

from msgspec import structs

from ..background import BackgroundThread
from ..faults import Faults
from ..store.attempt import Attempt
from ..store.files import check_room
from ..store.names import PENDING, TRACES, Output, free_version, is_url, versioned
from ..subprocesses import HelperDied
from ..traces.pending import PendingFiles, PendingTrace, Reply, Request
from .helper_process import helper

MAX_WAITING_CYCLES = 256
MAX_WAITING_BYTES = 4 * 10**9
_KEPT_FOR_UPLOAD = 8

Upload = Callable[[str, Path, bool], None]


@dataclass(eq=False)
class WaitingCycle:
    """A cycle that the loop is done with."""

    job: PendingTrace
    # On the local disk, with torch's file `export`. None if there is none.
    scratch: Path | None
    size: int
    # Told of each output's position and path, before old files are removed.
    on_file: Callable[[int, Path], None]
    files: PendingFiles | None = None  # once it is in the run folder


class Saver:
    """Lives for one attempt. All that touches the run folder runs on its own two threads.

    One moves each cycle into the folder at once, so that it outlives a kill however busy the helper is.
    """

    def __init__(self, attempt: Attempt, upload: Upload | None, faults: Faults) -> None:
        self._attempt, self._upload, self._faults = attempt, upload, faults
        self._mover = BackgroundThread("mover", faults)
        self._saver = BackgroundThread("saver", faults, attempt.upload_record_if_due)
        self._waiting: deque[WaitingCycle] = deque()
        self._kept: defaultdict[int, deque[Path]] = defaultdict(deque)
        self._merged: dict[Path, Output] = {}
        self._not_uploaded: deque[tuple[Path, Output]] = deque()
        self._numbers = count()
        self.saved = 0

    @property
    def is_behind(self) -> bool:
        waiting = list(self._waiting)
        return len(waiting) >= MAX_WAITING_CYCLES or sum(cycle.size for cycle in waiting) >= MAX_WAITING_BYTES

    def holds(self, reason: str) -> bool:
        """Tells whether a cycle that was taken for this reason is still waiting."""
        return any(cycle.job.note.reason == reason for cycle in list(self._waiting))

    def start(self) -> None:
        self.saved = 0
        if self._attempt.remote:
            self._attempt.remote.is_complete = False
        self._mover.start()
        self._saver.start()

    def warm_up(self) -> None:
        """Starts the helper, so that it is ready when the cycle ends."""
        self._saver.submit(helper.start)

    def submit(self, cycle: WaitingCycle) -> None:
        self._waiting.append(cycle)
        self._mover.submit(lambda: self._move_in(cycle))

    def wait(self, limit_s: Callable[[], float]) -> None:
        """Waits until all that was submitted is saved. `limit_s` gives the time that is left."""
        if not self._waiting:
            return
        if not self._mover.run(lambda: None, limit_s()):
            self._faults.storage(self._attempt.shown_folder, "it does not answer")
            for cycle in list(self._waiting):
                if cycle.scratch:
                    shutil.rmtree(cycle.scratch, ignore_errors=True)
        elif not self._saver.run(lambda: None, limit_s()):
            self._faults.warn("helper", "saving a trace takes too long; `loopprof report` will finish it.")

    def upload_last_files(self, limit_s: float) -> None:
        """Uploads the files that grow: the record, and JSONTraceHandler's merged trace."""
        if (self._attempt.remote or self._merged) and not self._saver.run(self._upload_last_files, limit_s):
            self._attempt.warn_of_upload("an upload takes too long")

    def stop(self) -> None:
        self._mover.stop()
        self._saver.stop()

    def _move_in(self, cycle: WaitingCycle) -> None:
        try:
            self._attempt.opened.wait()
            cycle.job.attempt_started = self._attempt.created
            cycle.job.outputs = [self._placed(output) for output in cycle.job.outputs]
            cycle.files = files = self._new_files()
            check_room(files.job.parent, cycle.size)
            if cycle.scratch:
                shutil.move(cycle.scratch / "export", files.export, shutil.copyfile)
            files.write(cycle.job)
        except Exception as error:
            self._waiting.remove(cycle)
            self._faults.storage(self._attempt.shown_folder, error)
            with suppress(OSError):
                if cycle.files:
                    cycle.files.remove()
        else:
            cycle.job.marks = []
            self._saver.submit(lambda: self._finish(cycle, files))
        finally:
            if cycle.scratch:
                shutil.rmtree(cycle.scratch, ignore_errors=True)

    def _new_files(self) -> PendingFiles:
        pending = self._attempt.folder / PENDING
        pending.mkdir(exist_ok=True)  # a run folder that the user has removed stays removed
        return PendingFiles(pending / f"{self._attempt.name}.{next(self._numbers):06d}.job")

    def _placed(self, output: Output) -> Output:
        """Fills in the default folder, which is known only once the attempt is open."""
        return output if output.folder else structs.replace(output, folder=str(self._attempt.folder / TRACES))

    def _finish(self, cycle: WaitingCycle, files: PendingFiles) -> None:
        try:
            reply = self._ask_helper(files, cycle.job.outputs)
            if reply.storage_error:
                self._faults.storage(self._attempt.shown_folder, reply.storage_error)
            elif reply.error:
                self._faults.warn(
                    "finish", f"cannot finish a trace ({reply.error}); `loopprof report` will try again."
                )
            else:
                self.saved += 1
            for index, name in enumerate(reply.paths):
                if name is not None:
                    self._deliver(cycle, index, Path(name))
            with suppress(OSError):
                if files.job.exists():
                    files.abandoned.touch()
        finally:
            self._waiting.remove(cycle)

    def _ask_helper(self, files: PendingFiles, outputs: list[Output]) -> Reply:
        request = Request(str(files.job), self._taken_remotely(outputs))
        try:
            try:
                return helper.ask(request)
            except HelperDied:  # it may have been idle and just left, or been killed along with the workers
                request.is_retry = True
                return helper.ask(request) if files.job.exists() else Reply()
        except (HelperDied, OSError) as error:
            return Reply(error=f"the helper process died: {error}")

    def _taken_remotely(self, outputs: list[Output]) -> list[str]:
        taken: list[str] = []
        remote = self._attempt.remote
        with suppress(Exception):  # the upload that follows will say what is wrong
            for output in outputs:
                folder = Path(output.folder)
                if remote and folder.is_relative_to(remote.local) and not output.overwrite:
                    free = free_version(output.name, lambda name: remote.has(folder / name))  # noqa: B023
                    taken += [str(folder / versioned(output.name, version)) for version in range(1, free)]
        return taken

    def _deliver(self, cycle: WaitingCycle, index: int, path: Path) -> None:
        output, remote = cycle.job.outputs[index], self._attempt.remote
        if output.kind == "merged":
            self._merged[path] = output  # uploaded once, or the work would be quadratic
            return
        cycle.on_file(index, path)
        self._upload_through_trainer(output, path, output.overwrite)
        if remote and path.is_relative_to(remote.local):
            self._not_uploaded.append((path, output))
            self._upload_traces()
        elif output.keep >= 0:
            self._kept[index].append(path)
            while len(self._kept[index]) > output.keep:
                if (oldest := self._kept[index].popleft()) not in self._kept[index]:
                    _remove(oldest, output)

    def _upload_traces(self) -> None:
        """Copies traces to the remote folder. While that fails, only the newest few are kept for later."""
        while self._not_uploaded and self._attempt.upload(self._not_uploaded[0][0]):
            _remove(*self._not_uploaded.popleft())
        while len(self._not_uploaded) > _KEPT_FOR_UPLOAD:
            _remove(*self._not_uploaded.popleft())

    def _upload_through_trainer(self, output: Output, path: Path, overwrite: bool) -> None:
        if self._upload and output.remote_name:
            name = urlparse(output.remote_name).path if is_url(output.remote_name) else output.remote_name
            # What took a new name here, to spare an earlier run's file, takes one there too.
            version = free_version(output.name, lambda name: Path(output.folder, name) != path)
            folder, name = posixpath.split(name.lstrip("/"))
            with self._faults.guard("an upload"):
                self._upload(posixpath.join(folder, versioned(name, version)), path, overwrite)

    def _upload_last_files(self) -> None:
        has_record = self._attempt.upload_record()
        self._upload_traces()
        if self._attempt.remote:
            self._attempt.remote.is_complete = has_record and not self._not_uploaded
        while self._merged:
            path, output = self._merged.popitem()
            self._upload_through_trainer(output, path, overwrite=True)  # it grows with each call and rank


def _remove(path: Path, output: Output) -> None:
    with suppress(OSError):
        path.unlink()
        if path.parent != Path(output.folder):
            path.parent.rmdir()  # unless another rank's file is still in it
