"""A run folder that is an fsspec URL, or on a mount without append. It has a local copy."""

from functools import cached_property
from pathlib import Path
from typing import Any

from .files import check_room
from .names import RECORDS, is_url


def check_url(argument: str, folder: object) -> None:
    if is_url(folder):
        import fsspec

        try:
            fsspec.get_filesystem_class(str(folder).partition("://")[0].rpartition("::")[2])
        except (ImportError, ValueError) as error:
            raise ValueError(f"{argument} {folder} cannot be used: {error}") from None


def read_url(url: str) -> bytes:
    import fsspec

    files, path = fsspec.core.url_to_fs(url)
    return files.cat_file(path)


class RemoteFolder:
    """A store that takes whole files only, and the local folder that stands for it."""

    def __init__(self, url: str, local: Path) -> None:
        self.url = url.rstrip("/")
        self.local = local

    @cached_property
    def _location(self) -> tuple[Any, str]:
        import fsspec  # slow to import, and seldom needed

        if is_url(self.url):
            return fsspec.core.url_to_fs(self.url)
        return fsspec.filesystem("file"), self.url

    @property
    def _files(self) -> Any:
        return self._location[0]

    @property
    def _root(self) -> str:
        return self._location[1]

    def _remote(self, path: Path) -> str:
        return f"{self._root}/{path.relative_to(self.local).as_posix()}"

    def has(self, path: Path) -> bool:
        self._files.invalidate_cache()
        return bool(self._files.exists(self._remote(path)))

    def upload(self, path: Path) -> None:
        if "file" in self._files.protocol:
            self._files.makedirs(self._remote(path.parent), exist_ok=True)
            check_room(Path(self._remote(path.parent)), path.stat().st_size)
        self._files.put_file(str(path), self._remote(path))

    def download_records(self) -> None:
        (self.local / RECORDS).mkdir()
        self._files.invalidate_cache()
        for name in self._files.ls(f"{self._root}/{RECORDS}", detail=False):
            if name.endswith((".record", ".cycles")):
                self._files.get_file(name, str(self.local / RECORDS / Path(name).name))
