"""The text of the user's sampled lines and the loops around them, from the source of the code that runs.

People edit their files while a job runs. So the files are read early, and one that has changed since the
process began counts only for those functions in it that compile to the running code.
"""

import ast
import linecache
import os
import re
import warnings
import zipimport
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

import psutil

from ...masking import masked_line
from ...store.schema import Frame, Source
from ...text import valid_unicode
from ...whose_code import loaded_files
from .frames import CodeId, code_id
from .loops import loops_over_data

_MOST_READ_EARLY = 20 * 10**6  # characters, of all files
# Parsing holds the GIL, for about a second a megabyte.
_LONGEST_PARSED = 300_000
_UNPARSABLE = (SyntaxError, ValueError, RecursionError)
_COMPILED_AS = "<loopprof>"
# Taken at import, so that a forked child has the time of the parent that loaded its code.
_PROCESS_BEGAN = 0.0
with suppress(psutil.Error, OSError):
    _PROCESS_BEGAN = psutil.Process().create_time()


class SourceFiles:
    """Reads the user's files. Their storage may hang, so this is for a thread of its own."""

    def __init__(self) -> None:
        self._first: dict[str, _Version] = {}
        self._latest: dict[str, _Version] = {}

    def read_loaded(self) -> Iterator[None]:
        """Reads the user's modules that are loaded by now, and yields after each."""
        size = 0
        for file, package in loaded_files():
            if not package:
                size += len(self._read(file).text)
                if size > _MOST_READ_EARLY:
                    return
                yield

    def source(self, frame: Frame, code: CodeId) -> Source | None:
        """Describes a frame's line. Gives None if no text of the running code is to be had."""
        latest, first = self._read(frame.file), self._first[frame.file]
        if latest is not first or not first.is_as_loaded:
            for version in (first, latest):
                if (shift := version.shift_of(code)) is not None:
                    return version.source(frame, shift)
        # No text compiles to code that torch.compile or an import hook has rewritten.
        return first.source(frame, 0) if first.is_as_loaded else None

    def _read(self, file: str) -> "_Version":
        """Gives the file as it is now. The first version is kept too."""
        version = self._latest.get(file) or _Version()
        with suppress(OSError, ImportError, EOFError, zlib.error, *_UNPARSABLE):
            version = _cell(file, version) or _stored(file, version)
        self._first.setdefault(file, version)
        self._latest[file] = version
        return version


def _cell(file: str, known: "_Version") -> "_Version | None":
    """Gives a notebook's cell, which is in linecache with no time. That cache is the job's: only look."""
    match linecache.cache.get(file):
        case (_, None, lines, _):
            text = "".join(lines)
            return known if text == known.text else _Version(text, is_as_loaded=True)
    return None


def _stored(file: str, known: "_Version") -> "_Version":
    """Reads a file, which may lie in a zip archive, unless it is still as known."""
    archive = None if os.path.isfile(file) else zipimport.zipimporter(os.path.dirname(file))
    status = os.stat(archive.archive if archive else file)
    # A file that is copied or moved into place may keep its mtime.
    changed = max(status.st_mtime, status.st_ctime)
    if (stamp := (changed, status.st_size, status.st_ino)) == known.stamp:
        return known
    text = decode_source(archive.get_data(file) if archive else Path(file).read_bytes())
    # After a chdir, a relative name is another file's.
    return _Version(text, is_as_loaded=changed < _PROCESS_BEGAN and os.path.isabs(file), stamp=stamp)


class _Version:
    """A file's text at one time. `is_as_loaded` says that the job cannot have loaded an earlier one."""

    def __init__(self, text: str = "", is_as_loaded: bool = False, stamp: object = None) -> None:
        self.text, self.is_as_loaded, self.stamp = text, is_as_loaded, stamp

    def shift_of(self, code: CodeId) -> int | None:
        """Tells how many lines lower this text has the running code; None if it does not have it."""
        shifts = (one.first_line - code.first_line for one in self._codes if one.checksum == code.checksum)
        return min(shifts, key=abs, default=None)

    def source(self, frame: Frame, shift: int) -> Source | None:
        lines, number = self.text.split("\n"), frame.line + shift
        if not 0 < number <= len(lines):
            return None
        starts, loops = self._outline
        start = starts[at - 1] if (at := bisect_right(starts, number)) else number
        text = masked_line(valid_unicode("\n".join(lines[start - 1 : number])))
        around = [(first - shift, last - shift) for first, last in loops if first <= number <= last]
        return Source(frame.file, frame.line, text, around if starts else None)

    @cached_property
    def _outline(self) -> tuple[list[int], list[tuple[int, int]]]:
        """Gives the lines at which statements begin, and the first and last line of each loop over data."""
        if len(self.text) <= _LONGEST_PARSED:
            with suppress(*_UNPARSABLE), _without_syntax_warnings():
                nodes = list(ast.walk(ast.parse(self.text, _COMPILED_AS)))
                starts = sorted(one.lineno for one in nodes if isinstance(one, ast.stmt))
                return starts, loops_over_data(nodes)
        return [], []

    @cached_property
    def _codes(self) -> list[CodeId]:
        codes = []
        if len(self.text) <= _LONGEST_PARSED:
            with suppress(*_UNPARSABLE), _without_syntax_warnings():
                codes.append(compile(self.text, _COMPILED_AS, "exec", dont_inherit=True))
        for code in codes:  # it grows by the functions inside
            codes.extend(inner for inner in code.co_consts if isinstance(inner, CodeType))
        return [code_id(code) for code in codes]


@contextmanager
def _without_syntax_warnings() -> Iterator[None]:
    """Hides the warnings of our own compiles. `catch_warnings` would act on the job's threads too."""
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, ours := ("ignore", None, Warning, re.compile(_COMPILED_AS), 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # the job has reset its filters
            filters.remove(ours)
