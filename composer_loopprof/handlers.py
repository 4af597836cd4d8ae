"""Trace handlers, with the interface of Composer's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .store.names import CYCLE_FIELDS, RUN_FIELDS, Output, check_keep, check_local, check_template


class TraceHandler:
    """Receives markers as they happen. Override what you need.

    Under Composer it also gets the events of a `Callback` (`init`, `batch_end`, `close`, ...).
    A handler that raises is switched off.
    """

    def process_duration_event(
        self, name: str, categories: Sequence[str], is_start: bool, timestamp: Any, wall_clock_time_ns: int
    ) -> None:
        """A span starts or ends."""

    def process_instant_event(
        self, name: str, categories: Sequence[str], timestamp: Any, wall_clock_time_ns: int
    ) -> None:
        """A point in time is marked."""

    def process_counter_event(
        self,
        name: str,
        categories: Sequence[str],
        timestamp: Any,
        wall_clock_time_ns: int,
        values: dict[str, float],
    ) -> None:
        """A counter has new values."""

    def process_chrome_json_trace_file(self, filepath: Path) -> None:
        """A cycle's trace is complete. Called on a background thread."""

    def run_event(self, event: Any, state: Any, logger: Any) -> None:
        getattr(self, event.value)(state, logger)

    def post_close(self) -> None:
        """Follows `close`."""


def _ignore_event(self: TraceHandler, state: Any, logger: Any) -> None:
    """Does nothing; it is there for `super()` calls."""


_CALLBACK_HOOKS = """
    init before_load after_load fit_start iteration_start epoch_start before_dataloader after_dataloader
    batch_start before_train_batch before_forward after_forward before_loss after_loss before_backward
    after_backward after_train_batch batch_end batch_checkpoint epoch_end epoch_checkpoint iteration_end
    iteration_checkpoint fit_end eval_before_all eval_start eval_batch_start eval_before_forward
    eval_after_forward eval_batch_end eval_end eval_after_all eval_standalone_start eval_standalone_end
    predict_start predict_batch_start predict_before_forward predict_after_forward predict_batch_end
    predict_end close
"""
for _hook in _CALLBACK_HOOKS.split():
    setattr(TraceHandler, _hook, _ignore_event)


class JSONTraceHandler(TraceHandler):
    """Also saves each cycle in Composer's format: an array of begin and end events.

    It only holds settings. The helper process writes the files, so the loop pays nothing for them.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = "{run_name}/traces",
        filename: str = "ep{epoch}-ba{batch}-rank{rank}.json",
        remote_file_name: str | None = "{run_name}/traces/ep{epoch}-ba{batch}-rank{rank}.json",
        merged_trace_filename: str | None = "merged_trace.json",
        merged_trace_remote_file_name: str | None = "{run_name}/traces/merged_trace.json",
        *,
        overwrite: bool = False,
        num_traces_to_keep: int = -1,
    ) -> None:
        check_local("folder", folder)
        check_template("folder", folder, RUN_FIELDS)
        check_template("filename", filename, CYCLE_FIELDS)
        check_template("remote_file_name", remote_file_name, CYCLE_FIELDS)
        check_template("merged_trace_filename", merged_trace_filename, RUN_FIELDS)
        check_template("merged_trace_remote_file_name", merged_trace_remote_file_name, RUN_FIELDS)
        check_keep("num_traces_to_keep", num_traces_to_keep)
        self.folder = os.fspath(folder)
        self.filename = filename
        self.remote_file_name = remote_file_name
        self.merged_trace_filename = merged_trace_filename
        self.merged_trace_remote_file_name = merged_trace_remote_file_name
        self.overwrite = overwrite
        self.num_traces_to_keep = num_traces_to_keep
        self.saved_traces: list[tuple[Any, list[Path]]] = []


def is_json_handler(handler: Any) -> bool:
    """Composer's own JSONTraceHandler counts too: we take its settings and leave its barriers."""
    is_composers = type(handler).__module__ == "composer.profiler.json_trace_handler"
    return is_composers or isinstance(handler, JSONTraceHandler)


def is_listener(handler: Any) -> bool:
    """Whether the handler has code of the user's that wants live calls."""
    return not (is_json_handler(handler) and type(handler).__name__ == "JSONTraceHandler")


def outputs_of(handler: Any) -> list[Output]:
    """The files that a JSONTraceHandler asks for."""
    folder, overwrite = os.fspath(handler.folder), bool(handler.overwrite)
    keep = handler.num_traces_to_keep
    outputs = [Output("events", folder, handler.filename, handler.remote_file_name, overwrite, keep)]
    if handler.merged_trace_filename:
        remote = handler.merged_trace_remote_file_name
        outputs.append(Output("merged", folder, handler.merged_trace_filename, remote, overwrite))
    return outputs
