"""The run of a script that failed before its first step. Without it, an earlier run would pass for this one.

It needs no Profiler, since torch cannot be imported once Python is exiting.
"""

import os
import time

from ..background import BackgroundThread
from ..faults import Faults
from ..imports import own_imports
from ..record.errors import describe
from ..store.attempt import Attempt
from ..store.names import RUN_FIELDS, default_run_name, fill
from ..store.runs import node_name, pid_space
from ..store.schema import Chunk, Event, Header

_TIMEOUT_S = 20


def record_failure(error: BaseException, folder: str, directory: str, command: str) -> None:
    """Writes a record that has no step, and that says what ended the job."""
    header = Header(
        run_name=default_run_name(),
        host="plain",
        rank=0,
        world_size=1,
        node=node_name(),
        pid=os.getpid(),
        pid_space=pid_space(),
        launch="",
        started=time.time(),
        resumed=False,
        machine={},
        span_cost_s=0.0,
        has_events=True,
        command=command,
    )
    sizes = {"world_size": 1, "local_world_size": 1, "run_name": header.run_name}
    attempt = Attempt(
        fill(folder, dict.fromkeys(RUN_FIELDS, 0) | sizes), header, faults := Faults(), directory
    )
    described = describe(error)
    attempt.add(Chunk(events=[Event("began", 0.0), Event("failed", 0.0, details={"error": described})]))

    def write() -> None:
        if attempt.write() and attempt.remote:
            attempt.remote.is_complete = attempt.upload_record()
            attempt.remote.close()

    if BackgroundThread("record writer", faults).run(write, _TIMEOUT_S) and "memory" in described:
        with own_imports():  # other failures are spared these
            from ..record.last_words import explain_lack_of_memory

        explain_lack_of_memory(attempt)
