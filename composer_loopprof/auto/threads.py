"""Learning that one of the job's threads ends, while it can still finish its recording."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from ..record.process_life import uncaught_error


def when_thread_ends(ends: Callable[[BaseException | None], None]) -> None:
    """Has this thread call `ends` before a `join` returns, with the exception that ended it.

    The thread is running already, so only what it looks up on itself as it ends can be replaced. Python 3.10
    looks up nothing after an ordinary end.
    """
    thread: Any = threading.current_thread()
    if "_delete" in vars(thread):
        return
    report, delete = thread._invoke_excepthook, thread._delete

    def fail_and_report(*args: Any) -> None:
        ends(sys.exc_info()[1])
        report(*args)

    def end_and_delete() -> None:
        try:
            ends(uncaught_error())  # a pool's thread lives until the exit, and hands its error to the script
        finally:
            thread._invoke_excepthook = report
            del thread._delete
            delete()

    thread._invoke_excepthook, thread._delete = fail_and_report, end_and_delete
