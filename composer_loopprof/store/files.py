"""Care for the file system that the job shares with us: its free space and its locks."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

# What traces leave free for the job: this much, or a tenth of a smaller file system.
RESERVED_BYTES = 10**9


def check_room(folder: Path, size: int) -> None:
    """Raises the error of a full disk if `size` more bytes would cut into the reserve."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    usage = shutil.disk_usage(existing)
    # Mounts of object stores report no size at all.
    if usage.total and usage.free - size < min(RESERVED_BYTES, usage.total // 10):
        raise OSError(errno.ENOSPC, f"the disk is nearly full, with {usage.free / 1e6:,.0f} MB free")


@contextmanager
def locked(path: Path, timeout_s: float = -1) -> Iterator[None]:
    """Holds a file lock. Some mounts have no locks, and there the block runs without one."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=timeout_s))
        except Timeout:
            raise
        except (OSError, NotImplementedError):
            pass
        yield
