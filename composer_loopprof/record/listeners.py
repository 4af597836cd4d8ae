"""Users' trace handlers. One that raises is switched off."""

from typing import Any

from ..faults import Faults
from ..handlers import is_listener


class Listeners:
    def __init__(self, faults: Faults) -> None:
        self.active: list[Any] = []
        self._faults = faults
        self._failed: list[Any] = []

    def use(self, handlers: list[Any]) -> None:
        self.active = [h for h in handlers if is_listener(h) and all(h is not f for f in self._failed)]

    def call(self, method: str, *args: Any, **kwargs: Any) -> None:
        for handler in self.active:
            try:
                getattr(handler, method)(*args, **kwargs)
            except Exception as error:
                self._faults.failed(
                    f"the trace handler {type(handler).__name__}", error, "It is switched off."
                )
                self._failed.append(handler)
                self.use(self.active)
