"""Handing a finished cycle over: name its files, export it to the local disk, and queue it for the saver."""

import os
import posixpath
import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from ..faults import Faults, is_from_signal
from ..handlers import is_json_handler, outputs_of
from ..settings import Settings
from ..store.files import check_room
from ..store.names import CLOCK_FIELDS, COUNT_FIELDS, CYCLE_SUBFOLDER, Output, absolute, fill
from ..store.schema import CycleNote
from ..traces.pending import PendingTrace
from ..whose_code import loaded_libraries
from .cycle import Cycle
from .listeners import Listeners
from .saver import Saver, WaitingCycle
from .torch_session import TorchSession


@dataclass(eq=False)
class Exporter:
    """Runs on the training thread. torch holds the GIL as it exports, so that goes to the local disk."""

    _settings: Settings
    _saver: Saver
    _run_fields: dict[str, Any]
    _listeners: Listeners
    _faults: Faults

    def export(self, cycle: Cycle, note: CycleNote, ended: int, session: TorchSession | None) -> None:
        marks, modules, timestamp = cycle.end_marks(ended), [], self._listeners.timestamp()
        with self._faults.guard("naming the modules"):
            modules = cycle.modules.names() if cycle.modules else []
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
            thread_names=dict(cycle.thread_names),
            marks=marks,
            modules=modules,
            libraries=loaded_libraries() if self._settings.torch.with_stack else [],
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

        waiting = WaitingCycle(trace, None, 0, on_file)
        try:
            if session:
                waiting.scratch = Path(tempfile.mkdtemp(prefix="loopprof-"))
                waiting.size = self._write(waiting.scratch, session)
        except BaseException as error:
            if waiting.scratch:
                shutil.rmtree(waiting.scratch, ignore_errors=True)
            if not isinstance(error, OSError) or is_from_signal(error):
                raise
            self._faults.storage("the folder for temporary files", error)
        else:
            self._saver.submit(waiting)

    def _write(self, scratch: Path, session: TorchSession) -> int:
        check_room(scratch, 0)
        session.export(scratch / "export")
        return (scratch / "export").stat().st_size

    def folder_of(self, output: Output) -> str:
        """Gives an output's absolute folder. It stays empty for the default, which the saver fills in."""
        if not output.folder:
            return ""
        return absolute(fill(output.folder, self._run_fields), self._settings.directory)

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
