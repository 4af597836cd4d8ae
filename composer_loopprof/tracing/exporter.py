"""Handing a finished cycle over: name its files, export it to the local disk, and queue it for the saver."""

import os
import posixpath
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from msgspec import structs

from ..faults import Faults, is_from_signal
from ..handlers import is_json_handler, outputs_of
from ..settings import Settings
from ..store.attempt import absolute
from ..store.files import check_room
from ..store.names import CLOCK_FIELDS, COUNT_FIELDS, CYCLE_SUBFOLDER, Output, fill
from ..store.notes import CycleNote
from ..traces.pending import Mark, NamedModule, PendingTrace
from .listeners import Listeners
from .saver import Saver, Waiting
from .torch_session import TorchSession


class Exporter:
    """Runs on the training thread. torch holds the GIL as it exports, so that goes to the local disk."""

    def __init__(
        self,
        settings: Settings,
        saver: Saver,
        run_fields: dict[str, Any],
        listeners: Listeners,
        faults: Faults,
    ) -> None:
        self._settings, self._saver, self._run_fields = settings, saver, run_fields
        self._listeners, self._faults = listeners, faults
        self._start_directory = absolute(".")

    def export(
        self,
        note: CycleNote,
        marks: list[Mark],
        modules: list[NamedModule],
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
        wanted: list[tuple[Output, Any]] = [(output, None) for output in self._settings.outputs]
        for handler in filter(is_json_handler, self._settings.handlers):
            wanted += [(output, handler) for output in outputs_of(handler)]
        trace = PendingTrace(
            note=note,
            world_size=self._run_fields["world_size"],
            pid=os.getpid(),
            training_thread=threading.get_native_id(),
            thread_names=dict(thread_names),
            marks=marks,
            modules=modules,
            has_export=session is not None,
            outputs=[self._filled(output, fields) for output, _ in wanted],
            attempt_started=0.0,
        )

        def on_file(index: int, path: Path) -> None:
            output, handler = wanted[index]
            if output.kind == "trace":
                self._listeners.notify("process_chrome_json_trace_file", path)
            elif output.kind == "events":
                handler.saved_traces.append((timestamp, [path]))
                if output.keep >= 0:
                    del handler.saved_traces[: max(0, len(handler.saved_traces) - output.keep)]

        cycle = Waiting(trace, None, 0, on_file)
        try:
            if session:
                cycle.scratch = Path(tempfile.mkdtemp(prefix="loopprof-"))
                cycle.size = self._write(cycle.scratch, trace, session)
        except BaseException as error:
            if cycle.scratch:
                shutil.rmtree(cycle.scratch, ignore_errors=True)
            if not isinstance(error, OSError) or is_from_signal(error):
                raise
            self._faults.storage("the folder for temporary files", error)
        else:
            self._saver.submit(cycle)

    def _write(self, scratch: Path, trace: PendingTrace, session: TorchSession) -> int:
        check_room(scratch, 0)
        session.export(scratch / "export")
        if any(output.kind == "memory" for output in trace.outputs):
            with self._faults.guard("the memory timeline"):
                session.export_memory_timeline(scratch / "memory.json")
        return (scratch / "export").stat().st_size

    def folder_of(self, output: Output) -> str:
        """Gives an output's absolute folder. It stays empty for the default, which the saver fills in."""
        if not output.folder:
            return ""
        return str(Path(self._start_directory, os.path.expanduser(fill(output.folder, self._run_fields))))

    def _filled(self, output: Output, fields: dict[str, Any]) -> Output:
        name = fill(output.name if output.folder else f"{CYCLE_SUBFOLDER}/{output.name}", fields)
        remote_name = output.remote_name and fill(output.remote_name, fields)
        if output.kind == "merged" and (node := fields["node_rank"]) and "{node_rank" not in output.name:
            # One merged file per node, or all ranks of the job would queue for one lock.
            name, remote_name = _for_node(name, node), remote_name and _for_node(remote_name, node)
        return structs.replace(output, folder=self.folder_of(output), name=name, remote_name=remote_name)


def _for_node(name: str, node: int) -> str:
    return posixpath.join(posixpath.dirname(name), f"node{node}-{posixpath.basename(name)}")


def _seconds(delta: Any) -> float:
    return 0.0 if delta is None else float(delta.total_seconds())
