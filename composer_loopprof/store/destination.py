"""The fsspec file system that a run's files are uploaded to, and the few things that are done with it."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .files import check_room
from .names import is_url

Action = Literal["has", "upload", "remove"]


@dataclass
class Destination:
    """The folder `root` of a file system, which takes files from the folder `local`."""

    files: Any
    root: str
    local: Path

    def do(self, action: Action, name: str) -> bool:
        """Acts on the file with this name in both folders, and tells whether the store has it afterwards."""
        path, remote = self.local / name, f"{self.root}/{name}"
        if action == "has":
            self.files.invalidate_cache()
            return bool(self.files.exists(remote))
        if action == "remove":
            self.files.rm_file(remote)
            return False
        if "file" in self.files.protocol:
            Path(remote).parent.mkdir(parents=True, exist_ok=True)
            check_room(Path(remote).parent, path.stat().st_size)
        self.files.put_file(str(path), remote)
        return True


def open_in_job(url: str) -> tuple[Any, str]:
    """Gives a file system and the path in it, for use inside the training process.

    An asynchronous one gets an event loop of its own. Before 2025.3.2, a forked child inherits fsspec's
    shared loop without its thread, and waits for ever at its first read.
    """
    import fsspec

    if not is_url(url):
        return fsspec.filesystem("file"), url
    if fsspec.get_filesystem_class(url.partition("://")[0].partition("::")[0]).async_impl:
        return fsspec.core.url_to_fs(url, loop=_new_loop(), skip_instance_cache=True)
    return fsspec.core.url_to_fs(url)


def _new_loop() -> Any:
    import asyncio
    from concurrent.futures import Future, ThreadPoolExecutor

    class InPlace(ThreadPoolExecutor):
        """Runs each call at once. Host names are looked up in a pool, and Python closes pools before exit."""

        def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
            future: Future[Any] = Future()
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            return future

    loop = asyncio.new_event_loop()
    loop.set_default_executor(InPlace())
    threading.Thread(target=loop.run_forever, name="loopprof-uploads", daemon=True).start()
    return loop
