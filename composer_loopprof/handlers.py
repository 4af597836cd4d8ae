"""Trace handlers, with the interface of Composer's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .store.names import CYCLE_FIELDS, RUN_FIELDS, Output, check_keep, check_local, check_template


class TraceHandler:
    """Receives markers as they happen. Override what you need.

    Under Composer it also gets the events of a `Callback` (`init`, `batch_end`, `close`, ...).
    A handler that raises is switched off. Its methods may be called from several threads.

    Example:
        >>> class Announce(TraceHandler):
        ...     def process_chrome_json_trace_file(self, filepath):
        ...         print("saved", filepath)
        >>> profiler = Profiler(trace_handlers=[Announce()])
    """

    def process_duration_event(
        self, name: str, categories: Sequence[str], is_start: bool, timestamp: Any, wall_clock_time_ns: int
    ) -> None:
        """Receives the start or the end of a span.

        Args:
            name: The marker's name.
            categories: The marker's categories.
            is_start: Whether the span starts.
            timestamp: Where training stands: at least `epoch`, `batch` and `batch_in_epoch`.
            wall_clock_time_ns: The time, as `time.time_ns()` gives it.
        """

    def process_instant_event(
        self, name: str, categories: Sequence[str], timestamp: Any, wall_clock_time_ns: int
    ) -> None:
        """Receives a point in time."""

    def process_counter_event(
        self,
        name: str,
        categories: Sequence[str],
        timestamp: Any,
        wall_clock_time_ns: int,
        values: dict[str, float],
    ) -> None:
        """Receives a counter's new values. Those of the system's counters come on a background thread."""

    def process_chrome_json_trace_file(self, filepath: Path) -> None:
        """Receives the path of a cycle's complete trace, on a background thread."""

    def run_event(self, event: Any, state: Any, logger: Any) -> None:
        """Calls the method that is named after one of Composer's events."""
        getattr(self, event.value)(state, logger)

    def post_close(self) -> None:
        """Is called after `close`."""

    def _composer_event(self, state: Any, logger: Any) -> None:
        """Does nothing. Under Composer, override it to act on this event."""

    init = before_load = after_load = fit_start = iteration_start = epoch_start = _composer_event
    before_dataloader = after_dataloader = batch_start = before_train_batch = before_forward = _composer_event
    after_forward = before_loss = after_loss = before_backward = after_backward = _composer_event
    after_train_batch = batch_end = batch_checkpoint = epoch_end = epoch_checkpoint = _composer_event
    iteration_end = iteration_checkpoint = fit_end = eval_before_all = eval_start = _composer_event
    eval_batch_start = eval_before_forward = eval_after_forward = eval_batch_end = eval_end = _composer_event
    eval_after_all = eval_standalone_start = eval_standalone_end = predict_start = _composer_event
    predict_batch_start = predict_before_forward = predict_after_forward = predict_batch_end = _composer_event
    predict_end = close = _composer_event


class JSONTraceHandler(TraceHandler):
    """Also saves each cycle in Composer's format: an array of begin and end events.

    It only holds settings. The helper process writes the files, so the loop pays nothing for them.

    Args:
        folder: A local folder for the files. It takes the placeholders of the Profiler's `folder`.
        filename: The name of a cycle's file. It takes the placeholders of `torch_prof_filename`.
        remote_file_name: The name under which Composer's loggers upload that file; None for no upload.
        merged_trace_filename: The name of one file with all cycles; None for no such file.
        merged_trace_remote_file_name: The name under which that one is uploaded; None for no upload.
        overwrite: Whether to replace files that exist. If not, a new file gets `v2-` in front.
        num_traces_to_keep: How many of the newest files stay on disk; -1 for all.

    Attributes:
        saved_traces: The timestamp and the paths of each cycle that this rank has saved.

    Example:
        >>> profiler = Profiler(trace_handlers=[JSONTraceHandler(folder="traces")])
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
    """Whether it is our JSONTraceHandler or Composer's, of which we take only the settings."""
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
