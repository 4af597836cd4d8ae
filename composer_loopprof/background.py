"""Work that the training thread must not wait for without a limit, such as any write to the run folder."""

import threading
import time
from collections import deque
from collections.abc import Callable

from .faults import Faults

Task = Callable[[], object]


class BackgroundThread:
    """Runs tasks in order, and `tick` between them after each `interval_s()`. Errors become warnings.

    It can be stopped and started again. If a task hangs, the same thread goes on once that returns.
    """

    def __init__(
        self,
        name: str,
        faults: Faults,
        tick: Task | None = None,
        interval_s: Callable[[], float] = lambda: 1.0,
    ) -> None:
        self._name, self._faults = name, faults
        self._tick, self._interval_s = tick, interval_s
        self._tasks: deque[Task] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_wanted = False
        self._is_stuck = False

    def start(self) -> None:
        with self._changed:
            self._is_wanted = True
            self._ensure_thread()

    def submit(self, task: Task) -> None:
        """Queues a task. One that comes after `stop` still runs."""
        with self._changed:
            self._tasks.append(task)
            self._ensure_thread()
            self._changed.notify()

    def run(self, task: Task, limit_s: float) -> bool:
        """Waits for the task and all before it, and tells whether they ended in time.

        Once a wait has failed, no further one begins until the thread has moved again.
        """
        if self._is_stuck:
            return False
        done = threading.Event()

        def task_then_tell() -> None:
            self._guarded(task)
            done.set()

        self.submit(task_then_tell)
        if not done.wait(max(0.0, limit_s)):
            with self._changed:
                self._is_stuck = not done.is_set()
        return done.is_set()

    def stop(self) -> None:
        """Lets the thread end once its tasks are done."""
        with self._changed:
            self._is_wanted = False
            self._changed.notify()
            ending = None if self._is_stuck or self._tasks else self._thread
        if ending:
            ending.join(1)

    def _ensure_thread(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._work, name=f"loopprof-{self._name}", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        next_tick = time.monotonic() + self._interval_s()
        while True:
            with self._changed:
                self._is_stuck = False
                if not self._tasks and self._is_wanted:
                    self._changed.wait(next_tick - time.monotonic() if self._tick else None)
                if not self._tasks and not self._is_wanted:
                    self._thread = None
                    return
            if self._tasks:
                self._guarded(self._tasks.popleft())
            if self._tick and self._is_wanted and time.monotonic() >= next_tick:
                self._guarded(self._tick)
                next_tick = time.monotonic() + self._interval_s()

    def _guarded(self, task: Task) -> None:
        with self._faults.guard(f"the {self._name}"):
            task()
