"""Users' trace handlers. One that raises is switched off."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from ..faults import Faults
from ..handlers import is_listener


class Listeners:
    def __init__(self, faults: Faults, timestamp: Callable[[], Any]) -> None:
        self.active: list[Any] = []
        self._faults, self.timestamp = faults, timestamp
        self._failed: list[Any] = []

    def use(self, handlers: list[Any]) -> None:
        self.active = [h for h in handlers if is_listener(h) and all(h is not f for f in self._failed)]

    def announce(self, method: str, name: str, categories: Iterable[str], **details: Any) -> None:
        """Tells the handlers of a span, an instant or a counter that happens now."""
        if self.active:
            now = {"timestamp": self.timestamp(), "wall_clock_time_ns": time.time_ns()}
            self.notify(method, name=name, categories=list(categories), **now, **details)

    def notify(self, method: str, *args: Any, **kwargs: Any) -> None:
        for handler in self.active:
            try:
                getattr(handler, method)(*args, **kwargs)
            except Exception as error:
                self._faults.failed(
                    f"the trace handler {type(handler).__name__}", error, "It is switched off."
                )
                self._failed.append(handler)
                self.use(self.active)
