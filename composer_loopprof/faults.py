"""How the profiler fails: one warning per kind of fault, and training goes on."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from .words import printable

# Logging, because `-W error` would turn `warnings.warn` into an exception inside the loop.
log = logging.getLogger("composer_loopprof")


class Faults:
    def __init__(self) -> None:
        self.unsaved: deque[str] = deque()
        self.seen: dict[str, str] = {}

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.seen:
            self.seen[topic] = message = printable(message)
            self.unsaved.append(message)
            log.warning("loopprof: %s", message)

    def storage(self, folder: object, error: object) -> None:
        self.warn(
            "storage", f"cannot write to {folder} ({error}). Training goes on; results will be incomplete."
        )

    def failed(self, part: str, error: Exception, consequence: str = "Training goes on.") -> None:
        self.warn(part, f"{part} failed ({type(error).__name__}: {error}). {consequence}")
        log.debug("loopprof: where %s failed", part, exc_info=error)

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(part, error)
