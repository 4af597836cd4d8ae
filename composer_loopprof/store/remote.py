"""A run folder that is an fsspec URL, or on a mount without append. It has a local copy."""

import atexit
import os
import shutil
import tempfile
from functools import cached_property
from pathlib import Path

from ..faults import Faults
from ..imports import own_imports
from ..subprocesses import HelperDied
from .destination import Action, Destination, open_in_job
from .names import RECORDS, is_url, shown_location
from .uploader import Reply, request_for, uploader


def check_url(argument: str, folder: object) -> None:
    if is_url(folder):
        try:
            with own_imports():
                import fsspec  # slow to import, and seldom needed

                fsspec.get_filesystem_class(str(folder).partition("://")[0].rpartition("::")[2])
        except (ImportError, ValueError) as error:
            raise ValueError(f"{argument} {shown_location(str(folder))} cannot be used: {error}") from None


def read_url(url: str) -> bytes:
    import fsspec

    files, path = fsspec.core.url_to_fs(url)
    return files.cat_file(path)


def download_records(url: str, local: Path) -> None:
    import fsspec

    files, root = fsspec.core.url_to_fs(url.rstrip("/"))
    (local / RECORDS).mkdir()
    files.invalidate_cache()
    for name in files.ls(f"{root}/{RECORDS}", detail=False):
        if name.endswith((".record", ".cycles")):
            files.get_file(name, str(local / RECORDS / Path(name).name))


class RemoteFolder:
    """A store that takes whole files only, and the local folder that stands for it, as a job writes them.

    The uploader process does the work, unless the store's file system exists in this process alone.
    """

    def __init__(self, url: str, local: Path) -> None:
        self.url = url.rstrip("/")
        self.local = local
        # Whether the store has all that was recorded, so that the local copy may go.
        self.is_complete = False
        self.is_closed = False
        self._uses_uploader = True

    def has(self, path: Path) -> bool:
        return self._do("has", path)

    def upload(self, path: Path) -> None:
        self._do("upload", path)

    def remove(self, path: Path) -> None:
        self._do("remove", path)

    def close(self) -> None:
        """Removes the local copy, or says where it is if the store lacks a part of it."""
        self.is_closed = True
        if self.is_complete or not any((self.local / RECORDS).glob("*.record")):
            shutil.rmtree(self.local, ignore_errors=True)
        else:
            message = f"{self.url} lacks the end of this run, which is kept in {self.local}"
            Faults().warn("upload", message, unmasked=self.local)

    def _do(self, action: Action, path: Path) -> bool:
        name = path.relative_to(self.local).as_posix()
        if self._uses_uploader:
            try:
                reply = self._ask_uploader(action, name)
            except HelperDied:  # it may have been killed along with the loader's workers
                reply = self._ask_uploader(action, name)
            if reply.error:
                raise OSError(reply.error)
            if reply.knows_store:
                return reply.result
            self._uses_uploader = False
        return self._in_job.do(action, name)

    def _ask_uploader(self, action: Action, name: str) -> Reply:
        if self.is_closed:  # a new uploader would outlive the job
            raise OSError("the process is exiting")
        request = request_for(self.url, self.local, action, name)
        return uploader.ask(request) if request else Reply(knows_store=False)

    @cached_property
    def _in_job(self) -> Destination:
        return Destination(*open_in_job(self.url), self.local)


# By the id of the process that made them: a forked child inherits this, and may run the exit's handlers too.
_copied: dict[int, list[RemoteFolder]] = {}


def with_local_copy(url: str) -> RemoteFolder:
    """Makes a folder on the local disk to stand for a store, until this process ends."""
    remote = RemoteFolder(url, Path(tempfile.mkdtemp(prefix="loopprof-")).absolute())
    _copied.setdefault(os.getpid(), []).append(remote)
    return remote


# Registered at import, so that it runs after the handlers that end a recording, which still need the copy.
@atexit.register
def _close_all() -> None:
    for remote in _copied.pop(os.getpid(), []):
        remote.close()
    uploader.kill()
