"""Seeing each cycle through after its export: finished by the helper, uploaded, and old ones removed."""

import posixpath
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from urllib.parse import urlparse

from ..faults import Faults
from .attempt import Attempt
from .cycles import JobFiles, Request
from .helper import Helper, HelperDied
from .names import Output, free_version, is_url, versioned

MAX_WAITING_CYCLES = 256
MAX_WAITING_BYTES = 4 * 10**9
PATIENCE_S = 300

Upload = Callable[[str, Path, bool], None]


@dataclass
class Waiting:
    files: JobFiles
    outputs: list[Output]
    size: int
    reason: str
    # Told of each output's position and path, before old files are removed.
    on_file: Callable[[int, Path], None]


class Saver:
    """Lives for one call, such as `fit()`. All its work is on its own thread."""

    def __init__(
        self, attempt: Attempt, upload: Upload | None, kept: defaultdict[int, deque[Path]], faults: Faults
    ) -> None:
        self._attempt, self._upload, self._kept, self._faults = attempt, upload, kept, faults
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._waiting: deque[Waiting] = deque()
        self._merged: dict[Path, Output] = {}
        self.helper: Helper | None = None
        self.saved = 0
        self._thread = threading.Thread(target=self._work, name="loopprof-saver", daemon=True)
        self._thread.start()

    @property
    def is_behind(self) -> bool:
        waiting = list(self._waiting)
        return len(waiting) >= MAX_WAITING_CYCLES or sum(cycle.size for cycle in waiting) >= MAX_WAITING_BYTES

    def holds(self, reason: str) -> bool:
        return any(cycle.reason == reason for cycle in list(self._waiting))

    def warm_up(self) -> None:
        self._orders.put(self._start_helper)

    def submit(self, cycle: Waiting) -> None:
        self._waiting.append(cycle)
        self._orders.put(self._save_next)

    def wait(self) -> None:
        """Until all that was submitted is saved, or nothing has moved for too long."""
        done = threading.Event()
        self._orders.put(done.set)
        before = len(self._waiting)
        while not done.wait(PATIENCE_S):
            if before == (before := len(self._waiting)):
                self._faults.warn(
                    "helper", "saving a trace takes too long; `loopprof report` will finish it."
                )
                while self._waiting:
                    self._waiting.pop().files.abandoned.touch()
                if self.helper:
                    self.helper.stop()
                return

    def close(self) -> None:
        self._orders.put(self._upload_last_files)
        self.wait()
        self._orders.put(None)
        if self.helper:
            self.helper.stop()
        self._thread.join(1)

    def _work(self) -> None:
        while True:
            try:
                if (order := self._orders.get(timeout=1)) is None:
                    return
                with self._faults.guard("saving a trace"):
                    order()
            except Empty:
                pass
            with self._faults.guard("an upload"):
                self._attempt.upload_record_if_due()

    def _start_helper(self) -> None:
        if not (self.helper and self.helper.is_alive):
            self.helper = Helper()

    def _save_next(self) -> None:
        if self._waiting:
            try:
                self._save(self._waiting[0])
            finally:
                with suppress(IndexError):
                    self._waiting.popleft()

    def _save(self, cycle: Waiting) -> None:
        self._start_helper()
        assert self.helper
        try:
            reply = self.helper.ask(Request(str(cycle.files.job), self._taken_remotely(cycle.outputs)))
        except HelperDied as error:
            self._faults.warn(
                "helper", f"the helper process died ({error}); `loopprof report` will finish its trace."
            )
            cycle.files.abandoned.touch()
            return
        if reply.storage_error:
            self._faults.storage(self._attempt.shown_folder, reply.storage_error)
        elif reply.error:
            self._faults.warn(
                "finish", f"cannot finish a trace ({reply.error}); its export is {cycle.files.export}."
            )
        else:
            self.saved += 1
        for index, name in enumerate(reply.paths):
            if name is not None:
                self._deliver(cycle, index, Path(name))

    def _taken_remotely(self, outputs: list[Output]) -> list[str]:
        taken: list[str] = []
        remote = self._attempt.remote
        with self._faults.guard("an upload"):
            for output in outputs:
                folder = Path(output.folder)
                if remote and folder.is_relative_to(remote.local) and not output.overwrite:
                    free = free_version(output.name, lambda name: remote.has(folder / name))  # noqa: B023
                    taken += [str(folder / versioned(output.name, version)) for version in range(1, free)]
        return taken

    def _deliver(self, cycle: Waiting, index: int, path: Path) -> None:
        output, remote = cycle.outputs[index], self._attempt.remote
        if output.kind == "merged":
            self._merged[path] = output  # uploaded once, or the work would be quadratic
            return
        cycle.on_file(index, path)
        self._upload_through_host(output, path, output.overwrite)
        if remote and path.is_relative_to(remote.local):
            with self._faults.guard("an upload"):
                remote.upload(path)
                _remove(path, output)
        elif output.keep >= 0:
            self._kept[index].append(path)
            while len(self._kept[index]) > output.keep:
                if (oldest := self._kept[index].popleft()) not in self._kept[index]:
                    _remove(oldest, output)

    def _upload_through_host(self, output: Output, path: Path, overwrite: bool) -> None:
        if self._upload and output.remote_name:
            name = urlparse(output.remote_name).path if is_url(output.remote_name) else output.remote_name
            # What took a new name here, to spare an earlier run's file, takes one there too.
            version = free_version(output.name, lambda name: Path(output.folder, name) != path)
            folder, name = posixpath.split(name.lstrip("/"))
            with self._faults.guard("an upload"):
                self._upload(posixpath.join(folder, versioned(name, version)), path, overwrite)

    def _upload_last_files(self) -> None:
        for path, output in self._merged.items():
            self._upload_through_host(output, path, overwrite=True)  # it grows with each call and rank


def _remove(path: Path, output: Output) -> None:
    path.unlink(missing_ok=True)
    if path.parent != Path(output.folder):
        with suppress(OSError):  # another rank's file may still be in it
            path.parent.rmdir()
