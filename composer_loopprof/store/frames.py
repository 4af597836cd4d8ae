"""The container of the run record: a versioned, append-only file of compressed frames."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

import msgspec
from zlib_ng import zlib_ng

FORMAT = 1
_MAGIC = b"LOOPPROF"
_PREAMBLE = struct.Struct("<8sI")
# The length twice, once inverted, tells a damaged length from a frame that a kill cut short.
_LENGTH = struct.Struct("<II")
_ALL_BITS = 0xFFFFFFFF
_MAX_FRAME_BYTES = 500 * 10**6  # once unpacked; a larger one counts as damage
_LEVEL = 2  # as small as zlib's level 1, in 60% of its time
_HIGHEST_RATIO = 1032  # of the deflate format
_BUFFER_BYTES = 2**16

T = TypeVar("T")
# zlib-ng inflates in two thirds of zlib's time. Its stub takes this class for an instance.
_InflateError = cast(type[Exception], zlib_ng.error)


class DamagedFile(ValueError):
    pass


def frame(content: object) -> bytes:
    """Packs one piece of content as it stands in the file."""
    packed = zlib_ng.compress(msgspec.msgpack.encode(content), _LEVEL)
    return _LENGTH.pack(len(packed), len(packed) ^ _ALL_BITS) + packed


def create(path: Path, first: object) -> None:
    """Starts a file. One that cannot be written whole is removed."""
    file = path.open("xb")
    try:
        with file:
            file.write(_PREAMBLE.pack(_MAGIC, FORMAT) + frame(first))
    except OSError:
        path.unlink()
        raise


def append(path: Path, content: object) -> None:
    write_at(path, path.stat().st_size, frame(content))


def write_at(path: Path, size: int, frames: bytes | bytearray) -> None:
    """Adds frames after the file's first `size` bytes. A write that fails leaves no torn frame behind."""
    try:
        # Opened each time: closing is what shows the bytes to other NFS clients, and a removal is noticed.
        with path.open("r+b") as file:
            file.seek(size)
            file.write(frames)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def read(path: Path, content: type[T]) -> Iterator[T]:
    """Each whole frame. A torn tail ends the file quietly; other damage raises after the good frames."""
    return (one for one, _ in read_from(path, content, 0))


def read_from(path: Path, content: type[T], start: int) -> Iterator[tuple[T, int]]:
    """Yields each frame from the byte `start` on, with the byte at which it ends."""
    decoder = msgspec.msgpack.Decoder(content)
    with path.open("rb", _BUFFER_BYTES) as file:
        preamble = file.read(_PREAMBLE.size)
        if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
            raise DamagedFile(f"{path} is damaged: it does not start like a run record")
        if (version := _PREAMBLE.unpack(preamble)[1]) > FORMAT:
            raise ValueError(
                f"{path} has format {version}, and this release reads up to {FORMAT}; "
                "upgrade composer_loopprof"
            )
        end = file.seek(max(start, _PREAMBLE.size))
        while len(prefix := file.read(_LENGTH.size)) == _LENGTH.size:
            length, inverted = _LENGTH.unpack(prefix)
            if length ^ inverted != _ALL_BITS:
                raise _damage(path, end)
            if len(packed := file.read(length)) < length:
                return
            try:
                one = decoder.decode(_inflated(packed))
            except (_InflateError, msgspec.DecodeError):
                raise _damage(path, end) from None
            end += _LENGTH.size + length
            yield one, end


@contextmanager
def until_damage(path: Path, on_damage: Callable[[str], None]) -> Iterator[None]:
    """Ends a block that reads a file where that is damaged or cannot be read, and reports why."""
    try:
        yield
    except DamagedFile as error:
        on_damage(str(error))
    except OSError as error:
        on_damage(f"{path} cannot be read: {error.strerror}")


def _inflated(packed: bytes) -> bytes:
    if len(packed) * _HIGHEST_RATIO <= _MAX_FRAME_BYTES:  # the quicker call has no limit
        return zlib_ng.decompress(packed)
    return zlib_ng.decompressobj().decompress(packed, _MAX_FRAME_BYTES)


def _damage(path: Path, after: int) -> DamagedFile:
    return DamagedFile(f"{path} is damaged after byte {after}")
