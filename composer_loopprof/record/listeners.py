"""Users' trace handlers. One that raises is switched off."""

from typing import Any

from ..faults import Faults
from ..handlers import is_listener


class Listeners:
    def __init__(self, faults: Faults) -> None:
        self.active: list[Any] = []
        self._faults = faults

    def use(self, handlers: list[Any]) -> None:
        self.active = [h for h in handlers if is_listener(h) and _part(h) not in self._faults.seen]

    def call(self, method: str, *args: Any, **kwargs: Any) -> None:
        for handler in self.active:
            try:
                getattr(handler, method)(*args, **kwargs)
            except Exception as error:
                self.active = [other for other in self.active if other is not handler]
                self._faults.failed(_part(handler), error, "It is switched off.")


def _part(handler: Any) -> str:
    return f"the trace handler {type(handler).__name__}"
