"""The uploader: a process that copies a job's files to remote storage, and the requests that it takes.

A store's client does not belong in the training process. Its thread pools are closed before the exit's last
upload, and a loader's worker that is forked meanwhile inherits its event loop and its locks, and hangs.
"""

import os
import pickle
import re
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import msgspec
from msgspec import Struct

from ..subprocesses import Helper, send_reply
from ..text import printable
from .destination import Action, Destination
from .files import locked
from .names import PENDING, RECORDS, TRACES

# How long the uploader goes on once the job is gone.
_OUTLIVE_S = 20
_PROTOCOL = re.compile(r"(?:^|::)([a-z]\w*)(?=://|::)")
# Another process has another memory, and the local disk needs no client.
_IN_JOB = {"memory", "file", "local"}


class Request(Struct):
    action: Action
    name: str
    url: str
    local: bytes  # a path need not be valid text
    # A pickled _Settings. They are sent each time, since a job may set or renew its credentials at any time.
    settings: bytes


class Reply(Struct):
    result: bool = False
    error: str = ""
    # False if the uploader cannot make the file system that the job would.
    knows_store: bool = True


class _Settings(Struct):
    """What decides, in the training process, how a URL is opened."""

    classes: dict[str, str]  # by protocol
    options: dict[str, object]  # fsspec.config.conf
    environment: dict[str, str]
    directory: str  # the options and variables may name files relative to it


uploader = Helper(f"from {__name__} import answer_requests; answer_requests()", Reply)


def request_for(url: str, local: Path, action: Action, name: str) -> Request | None:
    """Makes a request in the training process. Gives None if no other process could carry it out."""
    import fsspec
    from fsspec.registry import known_implementations

    protocols = set(_PROTOCOL.findall(url))
    if not protocols or not protocols <= known_implementations.keys() - _IN_JOB:
        return None
    classes, directory = {protocol: _class_name(protocol) for protocol in protocols}, os.sep
    with suppress(OSError):
        directory = os.getcwd()
    settings = _Settings(classes, fsspec.config.conf, dict(os.environ), directory)
    try:
        return Request(action, name, url, os.fsencode(local), pickle.dumps(settings))
    except Exception:  # the options hold a live object, such as a session
        return None


def _class_name(protocol: str) -> str:
    import fsspec

    kind = fsspec.get_filesystem_class(protocol)
    return f"{kind.__module__}.{kind.__qualname__}"


def answer_requests() -> None:
    """Is the uploader's program. A job that exits kills it, so the pipe closes only if the job died."""
    lines: SimpleQueue[bytes] = SimpleQueue()

    def read_until_the_job_is_gone() -> None:
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                lines.put(line)
        lines.put(b"")
        time.sleep(_OUTLIVE_S)
        os._exit(1)  # an upload hangs

    threading.Thread(target=read_until_the_job_is_gone, daemon=True).start()
    folders: dict[bytes, _Folder] = {}
    while line := lines.get():
        request = msgspec.json.decode(line, type=Request)
        reply = folders.setdefault(request.local, _Folder()).answer(request)
        with suppress(BrokenPipeError):
            send_reply(reply)
    for folder in reversed(folders.values()):
        with suppress(Exception):  # nobody is left to tell, and the local copy stays
            folder.upload_the_rest()


class _Folder:
    """One run folder, inside the uploader."""

    def __init__(self) -> None:
        self._settings = b""
        self._destination: Destination | None = None

    def answer(self, request: Request) -> Reply:
        import fsspec

        try:
            if request.settings != self._settings:
                if not _adopt(request.settings):
                    return Reply(knows_store=False)
                files, root = fsspec.core.url_to_fs(request.url)
                self._destination = Destination(files, root, Path(os.fsdecode(request.local)))
                self._settings = request.settings
            assert self._destination
            return Reply(self._destination.do(request.action, request.name))
        except Exception as error:  # each file system has its own
            return Reply(error=printable(str(error)) or type(error).__name__)

    def upload_the_rest(self) -> None:
        """Uploads what a job that was killed has left in the local copy, and removes the copy."""
        if self._destination is None:
            return
        local = self._destination.local
        self._upload_all(f"{RECORDS}/*.record")
        for lock in list((local / PENDING).glob("*.lock")):
            with locked(lock):  # waits for the helper process, which is finishing a trace
                pass
        self._upload_all(f"{TRACES}/**/*")  # those that were uploaded have been removed
        self._upload_all(f"{RECORDS}/*.cycles")
        shutil.rmtree(local)

    def _upload_all(self, pattern: str) -> None:
        assert self._destination
        for path in filter(Path.is_file, self._destination.local.glob(pattern)):
            self._destination.do("upload", path.relative_to(self._destination.local).as_posix())


def _adopt(pickled: bytes) -> bool:
    """Takes on the job's settings, and tells whether this process has the same file systems as the job."""
    import fsspec

    try:
        settings: _Settings = pickle.loads(pickled)
        os.environ.clear()
        os.environ.update(settings.environment)
        fsspec.config.conf.clear()
        fsspec.config.conf.update(settings.options)
        with suppress(OSError):
            os.chdir(settings.directory)
        for protocol in settings.classes:  # an earlier client would keep its credentials
            fsspec.get_filesystem_class(protocol).clear_instance_cache()
        return all(_class_name(protocol) == name for protocol, name in settings.classes.items())
    except Exception:  # they name a class that only the job can import
        return False
