"""Periodic work, off the training thread."""

import threading
from collections.abc import Callable

from ..faults import Faults


class Ticker:
    def __init__(self, name: str, interval_s: float, work: Callable[[], object], faults: Faults) -> None:
        self._stopped = threading.Event()

        def repeat() -> None:
            while not self._stopped.wait(interval_s):
                with faults.guard(f"the {name}"):
                    work()

        self._thread = threading.Thread(target=repeat, name=f"loopprof-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(5)
