"""Waiting for the job's imports, and keeping ours apart from its project's files, such as a `resource.py`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def after_import(names: list[str], then: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Calls `then` with each of these modules, now or once it is imported. Returns a way to stop that."""
    for module in [sys.modules[name] for name in names if name in sys.modules]:
        then(module)
    finder = _AfterImport(set(names) - set(sys.modules), then)
    if not finder.names:
        return lambda: None
    sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None


class _AfterImport:
    """Finds modules as the other finders do, and calls `then` once each of those named has run."""

    def __init__(self, names: set[str], then: Callable[[ModuleType], None]) -> None:
        self.names, self._then = names, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.names:
            return None
        later = [f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve a whole archive
                    self._then(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


@contextmanager
def own_imports(path: list[str] | None = None) -> Iterator[None]:
    """Makes the imports in a block find libraries. Afterwards, the project has its own names back.

    Args:
        path: The job's search path, if that is not `sys.path` yet.
    """
    path = sys.path if path is None else path
    first = path.index(_STANDARD_LIBRARY) if _STANDARD_LIBRARY in path else 1
    folders, libraries = _absolute(path[:first]), path[first:]
    # Past the script's own folder comes PYTHONPATH, which may well be meant to replace an installed library.
    shared = {
        name
        for folder in folders
        for name in _modules_in(folder)
        if (folder == folders[0] or name in sys.stdlib_module_names) and PathFinder.find_spec(name, libraries)
    }
    theirs = {name for name in shared if name not in sys.modules or _folder_of(sys.modules[name]) in folders}
    if not theirs:
        yield
        return
    hidden, finder = _unload(theirs), _LibraryFinder(theirs, libraries)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _unload(theirs)
        sys.modules.update(hidden)


class _LibraryFinder:
    def __init__(self, names: set[str], libraries: list[str]) -> None:
        self._names, self._libraries = names, libraries

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._libraries) if name in self._names else None


def _absolute(folders: list[str]) -> list[str]:
    with suppress(OSError):  # the working directory may have been removed
        return list(map(os.path.abspath, folders))
    return folders


def _modules_in(folder: str) -> Iterator[str]:
    """Lists a folder's modules. A package with an installed library's name is taken for its checkout."""
    with suppress(OSError):
        for entry in os.listdir(folder):
            if entry.endswith(".py") and entry[:-3].isidentifier():
                yield entry[:-3]
            elif entry in sys.stdlib_module_names and os.path.isfile(f"{folder}/{entry}/__init__.py"):
                yield entry


def _folder_of(module: ModuleType) -> str:
    file = getattr(module, "__file__", None) or ""
    return os.path.dirname(file.removesuffix(f"{os.sep}__init__.py"))


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
