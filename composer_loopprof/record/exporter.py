"""Handing a finished cycle over: name its files, export it, and queue it for the helper."""

import os
import posixpath
import threading
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from ..faults import Faults
from ..handlers import is_json_handler, outputs_of
from ..settings import Settings
from ..store.attempt import Attempt
from ..store.cycles import CycleJob, CycleNote, JobFiles, Mark
from ..store.names import CLOCK_FIELDS, COUNT_FIELDS, CYCLE_SUBFOLDER, TRACES, Output, fill
from ..store.saver import Saver, Upload, Waiting
from .listeners import Listeners
from .torch_session import TorchSession


class Exporter:
    def __init__(
        self,
        settings: Settings,
        attempt: Attempt,
        run_fields: dict[str, Any],
        upload: Upload | None,
        listeners: Listeners,
        faults: Faults,
    ) -> None:
        self._settings, self._attempt, self._run_fields = settings, attempt, run_fields
        self._upload, self._listeners, self._faults = upload, listeners, faults
        self._start_directory = Path.cwd()
        self._kept: defaultdict[int, deque[Path]] = defaultdict(deque)
        self.saver: Saver | None = None
        self.trace_folder = self._folder(settings.outputs[0])

    def warm_up(self) -> Saver:
        if self.saver is None:
            self.saver = Saver(self._attempt, self._upload, self._kept, self._faults)
            self.saver.warm_up()
        return self.saver

    def close(self) -> int:
        """Waits until all files are complete, and returns how many of this call's traces are kept."""
        saver, self.saver = self.saver, None
        if saver:
            saver.close()
        saved, keep = saver.saved if saver else 0, self._settings.outputs[0].keep
        return saved if keep < 0 else min(saved, keep)

    def export(
        self,
        note: CycleNote,
        marks: list[Mark],
        thread_names: dict[int, str],
        session: TorchSession | None,
        timestamp: Any,
    ) -> None:
        fields = {
            **self._run_fields,
            **{name: int(getattr(timestamp, name, 0)) for name in COUNT_FIELDS},
            **{name: _seconds(getattr(timestamp, name, None)) for name in CLOCK_FIELDS},
            "stream": note.stream,
            "stream_epoch": note.epoch,
            "step": note.steps[0],
        }
        requests: list[tuple[Output, Any]] = [(output, None) for output in self._settings.outputs]
        for handler in filter(is_json_handler, self._settings.handlers):
            requests += [(output, handler) for output in outputs_of(handler)]
        job = CycleJob(
            note=note,
            world_size=self._run_fields["world_size"],
            pid=os.getpid(),
            training_thread=threading.get_native_id(),
            thread_names=dict(thread_names),
            marks=marks,
            has_export=session is not None,
            outputs=[self._filled(output, fields) for output, _ in requests],
            attempt_started=self._attempt.created,
        )

        def on_file(index: int, path: Path) -> None:
            output, handler = requests[index]
            if output.kind == "trace":
                self._listeners.call("process_chrome_json_trace_file", path)
            elif output.kind == "events":
                handler.saved_traces.append((timestamp, [path]))
                if output.keep >= 0:
                    del handler.saved_traces[: max(0, len(handler.saved_traces) - output.keep)]

        files = None
        try:
            files = self._attempt.new_job()
            size = self._write(files, job, session)
        except OSError as error:
            self._faults.storage(self._attempt.shown_folder, error)
            with suppress(OSError):
                if files:
                    files.remove()
        else:
            self.warm_up().submit(Waiting(files, job.outputs, size, note.reason, on_file))

    def _write(self, files: JobFiles, job: CycleJob, session: TorchSession | None) -> int:
        if session:
            session.export(files.export)
            if any(output.kind == "memory" for output in job.outputs):
                with self._faults.guard("the memory timeline"):
                    session.export_memory_timeline(files.memory)
        files.write(job)
        return files.export.stat().st_size if session else 0

    def _folder(self, output: Output) -> Path:
        if not output.folder:
            return self._attempt.folder / TRACES
        return self._start_directory / Path(fill(output.folder, self._run_fields)).expanduser()

    def _filled(self, output: Output, fields: dict[str, Any]) -> Output:
        name = fill(output.name if output.folder else f"{CYCLE_SUBFOLDER}/{output.name}", fields)
        remote_name = output.remote_name and fill(output.remote_name, fields)
        if output.kind == "merged" and (node := fields["node_rank"]) and "{node_rank" not in output.name:
            # One merged file per node, or all ranks of the job would queue for one lock.
            name, remote_name = _for_node(name, node), remote_name and _for_node(remote_name, node)
        return structs.replace(output, folder=str(self._folder(output)), name=name, remote_name=remote_name)


def _for_node(name: str, node: int) -> str:
    return posixpath.join(posixpath.dirname(name), f"node{node}-{posixpath.basename(name)}")


def _seconds(delta: Any) -> float:
    return 0.0 if delta is None else float(delta.total_seconds())
