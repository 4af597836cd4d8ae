"""Keeps a short run from changing the user's files. Python's file functions are sent through an `Overlay`.

So the script can save, load, rotate and link its checkpoints as always, and none of it outlasts the run.
"""

import builtins
import errno
import getpass
import hashlib
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .overlay import Overlay, Place
from .patches import wrap, wrap_on_import
from .plan import Plan

OVERLAY, TEMPORARY, RENDEZVOUS = "files", "tmp", "rendezvous"

# Downloads and compiled kernels, which each run would else fetch or build again.
_CACHES = ("huggingface", "torch", "torch_extensions", "matplotlib")
_CACHE_VARIABLES = {
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR"), ("",)),
    **dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), ("",)),
}
_READS = ("stat", "lstat", "access", "readlink", "statvfs", "chdir", "listxattr", "getxattr")
_SETS_METADATA = ("chmod", "chown", "utime", "setxattr")
# Code in C++ and Rust, which opens files itself: the position of the path, and its name.
_NATIVE_WRITERS = {
    "torch:_C.PyTorchFileWriter.__init__": (1, ""),
    "torch:serialization._open_zipfile_writer_file.__init__": (1, "name"),
    "torch:_C.ScriptModule.save": (1, "filename"),
    "torch:_C.ScriptFunction.save": (1, "filename"),
    "torch:autograd.profiler.profile.export_chrome_trace": (1, "path"),
    "safetensors:serialize_file": (1, "filename"),
    "tokenizers:Tokenizer.save": (1, "path"),
    "tokenizers:models.Model.save": (1, "folder"),
}
_NATIVE_READERS = {
    "torch:_C.PyTorchFileReader.__init__": (1, ""),
    "torch:_C.import_ir_module": (1, ""),
    "torch:UntypedStorage.from_file": (0, "filename"),
    "safetensors:safe_open": (0, "filename"),
    "pyarrow:memory_map": (0, "path"),
    "tokenizers:Tokenizer.from_file": (0, "path"),
}
# The audit events that change a file, with the positions of their paths.
_CHANGES = {
    **dict.fromkeys(("open", "os.remove", "os.rmdir", "os.truncate"), (0,)),
    "os.rename": (0, 1),
    "os.symlink": (1,),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _caches() -> Iterator[str]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    yield from (f"{home}/{name}" for name in _CACHES)
    for variable in filter(os.environ.get, _CACHE_VARIABLES):
        yield from (os.path.join(os.environ[variable], name) for name in _CACHE_VARIABLES[variable])
    yield os.path.expanduser("~/.triton")
    with suppress(KeyError, OSError):  # a container's user may have no name
        yield f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class FileGuard:
    """The profiler's own threads go past it, to write the run folder."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        here = pathlib.Path.cwd()
        caches = (cache for cache in _caches() if not here.is_relative_to(os.path.realpath(cache)))
        self._view = Overlay(str(plan.path(OVERLAY)), [plan.scratch, plan.logs, *caches])
        self._thread = threading.local()

    def install(self) -> None:
        functions: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_READS, self._read),
            **dict.fromkeys(_SETS_METADATA, self._set_metadata),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace", "link"), self._rename),
            **{"mkdir": self._mkdir, "symlink": self._symlink, "truncate": self._truncate},
            **{"open": self._open_descriptor, "listdir": self._list, "scandir": self._list},
        }
        for name in filter(partial(hasattr, os), functions):
            follows = getattr(os, name) in os.supports_follow_symlinks
            wrap(os, name, partial(self._call, functions[name]))
            if follows:
                os.supports_follow_symlinks.add(getattr(os, name))
        wrap(os, "getcwd", lambda getcwd: self._view.as_seen(getcwd()))
        wrap(io, "open", partial(self._call, self._open))
        builtins.open = io.open
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 has taken the functions
            for name in filter(partial(hasattr, accessor), functions):
                setattr(accessor, name, getattr(io if name == "open" else os, name))
        # The other `rmtree` goes by file descriptors.
        vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])
        wrap(tempfile, "_sanitize_params", self._place_temporary_file)
        for targets, writes in ((_NATIVE_WRITERS, True), (_NATIVE_READERS, False)):
            for target, place in targets.items():
                wrap_on_import(target, partial(self._call, partial(self._native, *place, writes)))
        wrap_on_import("h5py:File.__init__", partial(self._call, self._open_hdf5))
        wrap_on_import("torch:distributed.FileStore.__init__", self._note_rendezvous)
        sys.addaudithook(self._refuse_changes)

    def _is_our_thread(self) -> bool:
        return threading.current_thread().name.startswith("loopprof-")

    def _call(self, route: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Has `route` make the call. The functions that it uses meanwhile are the real ones."""
        has_descriptor = any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd"))
        if has_descriptor or getattr(self._thread, "is_routing", False) or self._is_our_thread():
            return original(*args, **kwargs)
        self._thread.is_routing = True
        try:
            return route(original, *args, **kwargs)
        finally:
            self._thread.is_routing = False

    def _find(self, path: Any, follows: bool = True) -> Place:
        return self._view.find(os.fsdecode(path), follows)

    def _for_reading(self, path: Any, follows: bool = True) -> Any:
        """Returns the job's own argument where that will do, so that names and messages stay the same."""
        if not _is_path(path):
            return path
        seen, real = self._find(path, follows)
        if real != seen and _is_folder(real) and _is_folder(seen):
            real = seen  # native code, and imports after a `chdir`, should find the files that it had
        return path if real == os.path.abspath(path) and not self._is_in_a_copy() else real

    def _is_in_a_copy(self) -> bool:
        return str(vars(os.getcwd)["__wrapped__"]()).startswith(self._view.folder)

    def _for_writing(self, path: Any, **how: bool) -> Any:
        return self._view.writable(self._find(path), **how) if _is_path(path) else path

    def _read(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        follows = function.__name__ not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
        return function(self._for_reading(path, follows), *args, **kwargs)

    def _set_metadata(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_path(path):
            path = self._find(path, kwargs.get("follow_symlinks", True)).real
            if os.path.lexists(path) and not self._view.is_unguarded(path):
                return None  # not worth a copy
        return function(path, *args, **kwargs)

    def _remove(self, function: Any, path: Any, **_: None) -> None:
        self._view.remove(self._find(path, False), is_folder=function.__name__ == "rmdir")

    def _rename(self, function: Any, src: Any, dst: Any, **_: Any) -> None:
        change = self._view.link if function.__name__ == "link" else self._view.rename
        change(self._find(src, False), self._find(dst, False))

    def _mkdir(self, function: Any, path: Any, mode: int = 0o777, **_: None) -> None:
        self._view.make_folder(self._find(path, False), mode)

    def _symlink(self, function: Any, src: Any, dst: Any, *_: Any, **__: Any) -> None:
        function(src, self._view.new(self._find(dst, False)))

    def _truncate(self, function: Any, path: Any, length: int) -> None:
        function(self._for_writing(path, creates=False), length)

    def _open_descriptor(self, function: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if not flags & _WRITE_FLAGS:
            return function(self._for_reading(path), flags, *args, **kwargs)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return function(self._view.new(self._find(path, False)), flags, *args, **kwargs)
        real = self._for_writing(path, keeps_content=not flags & os.O_TRUNC, creates=bool(flags & os.O_CREAT))
        return function(real, flags, *args, **kwargs)

    def _open(self, function: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wax+"):
            file = self._for_reading(file)
        elif mode in ("a", "at") and _is_path(file) and self._is_new_log(place := self._find(file)):
            file = place.real
        elif "x" in mode and _is_path(file) and not kwargs.get("opener"):
            file = self._view.new(self._find(file, False))
        else:
            file = self._for_writing(file, keeps_content="w" not in mode, creates="r" not in mode)
        self._thread.is_routing = False  # an `opener` is the job's code
        return function(file, mode, *args, **kwargs)

    def _is_new_log(self, place: Place) -> bool:
        """Tells whether text may really be appended to a file, because it holds nothing of the user's."""
        if place.real != place.path or not os.path.isdir(os.path.dirname(place.path)):
            return False
        if not (os.path.exists(place.path) and os.path.getsize(place.path)):
            self._mark_of_log(place.path).touch()
        return self._mark_of_log(place.path).exists()

    def _mark_of_log(self, path: str) -> pathlib.Path:
        return pathlib.Path(self._plan.logs, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _list(self, function: Any, path: Any = ".") -> Any:
        if not _is_path(path):
            return function(path)
        if (place := self._find(path)).real == place.path and self._for_reading(path) is path:
            return function(path)
        names: list[Any] = self._view.names_in(place)
        names = list(map(os.fsencode, names)) if isinstance(path, bytes) else names
        return names if function.__name__ == "listdir" else _Entries(_Entry(path, name) for name in names)

    def _native(self, at: int, name: str, writes: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        real = partial(self._for_writing, keeps_content=False) if writes else self._for_reading
        if len(args) > at:
            args = (*args[:at], real(args[at]), *args[at + 1 :])
        elif name in kwargs:
            kwargs[name] = real(kwargs[name])
        return function(*args, **kwargs)

    def _open_hdf5(
        self, construct: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        if mode == "r":
            name = self._for_reading(name)
        else:
            name = self._for_writing(name, keeps_content=mode != "w", creates=mode != "r+")
        construct(file, name, mode, *args, **kwargs)

    def _place_temporary_file(self, sanitize: Any, *args: Any) -> Any:
        """Moves temporary files into the scratch folder, as the run ends without removing them."""
        prefix, suffix, folder, kind = sanitize(*args)
        if folder == tempfile.gettempdir() and not self._is_our_thread():
            folder = str(self._plan.path(TEMPORARY))
        return prefix, suffix, folder, kind

    def _note_rendezvous(self, construct: Any, store: Any, file_name: str, *args: Any, **kwargs: Any) -> None:
        """The ranks meet in a real file. The command removes it, since torch does not get to."""
        if not os.path.exists(file_name):
            with self._plan.path(RENDEZVOUS).open("a") as paths:
                print(os.path.abspath(file_name), file=paths)
        construct(store, file_name, *args, **kwargs)

    def _refuse_changes(self, event: str, args: Any) -> None:
        """Stops a change that has come past the stand-ins, as through `io.FileIO`."""
        if event not in _CHANGES or (event == "open" and not args[2] & _WRITE_FLAGS) or self._is_our_thread():
            return
        was_routing, self._thread.is_routing = getattr(self._thread, "is_routing", False), True
        try:
            for path in (os.fsdecode(args[at]) for at in _CHANGES[event] if _is_path(args[at])):
                if not self._may_change(path, event == "open", args[-1]):
                    raise PermissionError(errno.EACCES, "loopprof keeps a short run from changing this", path)
        finally:
            self._thread.is_routing = was_routing

    def _may_change(self, path: str, is_opened: bool, last_argument: Any) -> bool:
        if not is_opened and isinstance(last_argument, int) and last_argument >= 0:  # a folder's descriptor
            path = os.path.join(f"/proc/self/fd/{last_argument}", path)
        if "__pycache__/" in path or (is_opened and path.startswith(("/dev/std", "/dev/fd/"))):
            return True
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if is_opened else os.path.join(os.path.realpath(folder), name)
        is_special = os.path.exists(real) and not os.path.isfile(real)
        is_log = is_opened and last_argument & os.O_APPEND and self._mark_of_log(real).exists()
        return bool(self._view.is_unguarded(real) or (is_opened and is_special) or is_log)


class _Entry:
    """Is `os.DirEntry`, for a folder that the job has changed."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries:
    """Is what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *exception: object) -> None: ...

    __exit__ = close
