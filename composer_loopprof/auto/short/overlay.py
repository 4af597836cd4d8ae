"""A copy-on-write view of the file system: changes go to a folder of their own, and reads see them.

The copy of `/a/b` is `<folder>/a/b`. All state is on disk, so a job's processes share one view. A file that
was removed or renamed is not copied: a link with a special target says where its content is, if anywhere.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

_IS_AT = "/loopprof/is-at"
_NOWHERE = "/loopprof/nowhere"
_MOST_LINKS = 40
MOST_COPIED_BYTES = 2**30


class Place(NamedTuple):
    path: str  # as the job sees it: absolute, and without links
    real: str  # where its content is


class Overlay:
    """Its methods need the real functions of `os`. The folders in `unguarded` are written for real."""

    def __init__(self, folder: str, unguarded: Iterable[str]) -> None:
        self.folder = os.path.realpath(folder)
        self._unguarded = tuple(f"{os.path.realpath(one)}/" for one in unguarded)

    def is_unguarded(self, path: str) -> bool:
        return f"{path}/".startswith(self._unguarded) or _is_device(path)

    def as_seen(self, real: str) -> str:
        """Gives the path that a copy stands for. The job meets copies in the names of its open files."""
        return real.removeprefix(self.folder) if real.startswith(f"{self.folder}/") else real

    def find(self, path: str, follows: bool = True) -> Place:
        """Resolves a path part by part, as the kernel would. `follows` is about a link at its end."""
        parts = self.as_seen(path if os.path.isabs(path) else f"{os.getcwd()}/{path}").split("/")[::-1]
        seen, real, may_have_copy, links = "", "", True, 0
        while parts:
            if (part := parts.pop()) in ("", "."):
                continue
            if part == "..":
                parts += seen.split("/")[-2::-1]
                seen, real, may_have_copy = "", "", True
                continue
            folder, seen = seen, f"{seen}/{part}"
            if _is_device(seen):
                return Place(*["/".join([seen, *parts[::-1]])] * 2)
            target = _target_of(self.folder + seen) if may_have_copy else None
            if may_have_copy := target is not None:
                real = self.folder + seen
            else:
                real, target = seen, _target_of(seen)
            if target and target.startswith(_IS_AT):
                real = target.removeprefix(_IS_AT)
                return Place("/".join([seen, *parts[::-1]]), "/".join([real, *parts[::-1]]))
            if target and (follows or any(parts)):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                parts += self.as_seen(os.path.join(f"{folder}/", target)).split("/")[::-1]
                seen, real, may_have_copy = "", "", True
        return Place(seen, seen) if self.is_unguarded(seen) else Place(seen or "/", real or "/")

    def writable(self, place: Place, *, keeps_content: bool = True, creates: bool = True) -> str:
        """Returns the real path at which to change a file, which is copied there first."""
        copy, exists = self.folder + place.path, os.path.lexists(place.real)
        if self.is_unguarded(place.path) or place.real == copy or not (exists or creates):
            return place.real
        mode = os.lstat(place.real).st_mode if exists else 0
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            return place.real
        if stat.S_ISREG(mode) and keeps_content and os.path.getsize(place.real) > MOST_COPIED_BYTES:
            problem = "loopprof would have to copy more than 1 GiB to protect it; open it for reading only"
            raise PermissionError(errno.EACCES, problem, place.path)
        self._clear(place)
        if stat.S_ISDIR(mode):
            os.makedirs(copy, exist_ok=True)
        elif stat.S_ISLNK(mode) or (exists and keeps_content):
            shutil.copy2(place.real, copy, follow_symlinks=False)
        elif exists:
            open(copy, "wb").close()
        return copy

    def new(self, place: Place) -> str:
        """Returns the real path at which to create a file that must not exist yet."""
        if os.path.lexists(place.real):
            raise _error(errno.EEXIST, place.path)
        return self.writable(place)

    def names_in(self, place: Place) -> list[str]:
        names = os.listdir(place.real)
        if place.real == place.path:
            return names
        with suppress(OSError):
            names += os.listdir(place.path)
        return [name for name in set(names) if _target_of(f"{place.real}/{name}") != _IS_AT + _NOWHERE]

    def make_folder(self, place: Place, mode: int = 0o777) -> None:
        copy = self.new(place)
        if self.is_unguarded(place.path):
            os.makedirs(copy, mode)  # a cache's parent may be only in the view
            return
        os.mkdir(copy, mode)
        for name in os.listdir(place.path) if os.path.isdir(place.path) else ():  # it was removed before
            os.symlink(_IS_AT + _NOWHERE, f"{copy}/{name}")

    def remove(self, place: Place, is_folder: bool = False) -> None:
        if stat.S_ISDIR(os.lstat(place.real).st_mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, place.path)
        if is_folder and self.names_in(place):
            raise _error(errno.ENOTEMPTY, place.path)
        if self.is_unguarded(place.path):
            (os.rmdir if is_folder else os.remove)(place.real)
            return
        if is_folder:
            shutil.rmtree(self.folder + place.path, ignore_errors=True)
        copy = self._clear(place)
        if os.path.lexists(place.path):
            os.symlink(_IS_AT + _NOWHERE, copy)

    def rename(self, old: Place, new: Place) -> None:
        is_folder = stat.S_ISDIR(os.lstat(old.real).st_mode)
        if old.path == new.path:
            return
        if self.is_unguarded(old.path) and self.is_unguarded(new.path):
            os.replace(old.real, new.real)
            return
        if new.path.startswith(f"{old.path}/"):
            raise _error(errno.EINVAL, new.path)
        if os.path.lexists(new.real):
            self.remove(new, is_folder)
        new = self.find(new.path, follows=False)
        if is_folder:
            self.make_folder(new)
            for name in self.names_in(old):
                self.rename(*(self.find(f"{one.path}/{name}", follows=False) for one in (old, new)))
        else:
            self.link(old, new)
        self.remove(old, is_folder)

    def link(self, old: Place, new: Place) -> None:
        """Gives a file a second name. A real file gets none, as a write through that would change it."""
        is_link = stat.S_ISLNK(os.lstat(old.real).st_mode)
        real = self.new(new)
        if is_link or self.is_unguarded(old.path) or self.is_unguarded(new.path):
            shutil.copy2(old.real, real, follow_symlinks=False)
        elif old.real == self.folder + old.path:
            os.link(old.real, real)
        else:
            os.symlink(_IS_AT + old.real, real)

    def changed_files(self) -> Iterator[str]:
        """Lists the files that the job has written or removed."""
        for folder, _, names in os.walk(self.folder):
            yield from (self.as_seen(f"{folder}/{name}") for name in sorted(names))

    def _clear(self, place: Place) -> str:
        """Makes room for a copy, and returns its path."""
        if not os.path.isdir(self.find(os.path.dirname(place.path)).real):
            raise _error(errno.ENOENT, place.path)
        os.makedirs(os.path.dirname(copy := self.folder + place.path), exist_ok=True)
        if os.path.islink(copy) or os.path.isfile(copy):
            with suppress(FileNotFoundError):  # another rank was quicker
                os.remove(copy)
        return copy


def _is_device(path: str) -> bool:
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm")


def _target_of(real: str) -> str | None:
    """Gives a link's target, "" for any other file, and None if there is none."""
    try:
        return os.readlink(real)
    except OSError as error:
        return "" if error.errno == errno.EINVAL else None


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
