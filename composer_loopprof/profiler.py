"""The object that users hold. It checks its arguments and wires the parts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

from torch.compiler import is_dynamo_compiling

from .handlers import TraceHandler, is_json_handler
from .hosts import adapter_class
from .hosts.base.patching import Handle
from .hosts.composer.binding import engine_marker, trainer_being_built
from .hosts.phases.attached import Attached
from .hosts.plain import PlainLoop, TimedLoader
from .imports import own_imports
from .record.labels import PHASE
from .record.markers import DEFAULT_ACTIONS, CompiledMarker, Marker
from .record.recorder import Recorder
from .results import ClosingTable, summary_so_far
from .schedule import DEFAULT_SCHEDULE, ProfilerAction, Schedule
from .settings import (
    Settings,
    SystemSettings,
    TorchSettings,
    check_memory_timeline,
    checked_handlers,
    checked_peak,
    checked_schedule,
    gzipped,
    pickled,
    set_of,
    slowdown_settings,
    unpickled,
)
from .store.names import CYCLE_FIELDS, RUN_FIELDS, Output, check_keep, check_local, check_template, is_url
from .store.remote import check_url
from .summary import Summary

T = TypeVar("T")


class Profiler:
    """Times every step of a training loop, and traces the steps that `schedule` picks.

    Pass it to Composer's Trainer, `attach` it to another trainer, or put a plain loop inside `with profiler:`
    (see docs/hosts.md). The positional arguments are those of Composer's Profiler, and each argument is also
    a key of the YAML block (see docs/yaml.md).

    Folders take the placeholders `{run_name}`, `{rank}`, `{local_rank}`, `{world_size}`, `{local_world_size}`
    and `{node_rank}`. Outside Composer, `{run_name}` is the variable `RUN_NAME`, or else `loopprof_run`. File
    names also take `{stream}`, `{stream_epoch}`, the cycle's first `{step}`, and Composer's counters at its
    end: `{epoch}`, `{batch}`, `{batch_in_epoch}`, `{sample}`, `{sample_in_epoch}`, `{token}`,
    `{token_in_epoch}`, `{total_wct}`, `{epoch_wct}` and `{batch_wct}`. A `/` in a value becomes `_`.

    Args:
        schedule: Says for each step whether it is traced. None stands for `auto_schedule()`. See
            docs/tracing.md.
        trace_handlers: One `TraceHandler` or several, which are told of markers and of saved traces.
        sys_prof_cpu: Whether to sample the CPU use of the node and of the process.
        sys_prof_memory: Whether to sample the node's memory and swap.
        sys_prof_disk: Whether to sample the disks' traffic.
        sys_prof_net: Whether to sample the network's traffic.
        sys_prof_stats_thread_interval_seconds: The time between two of those samples.
        torch_prof_folder: A local folder for the traces. By default each cycle has one inside `folder`.
        torch_prof_filename: The name of a cycle's trace.
        torch_prof_remote_file_name: The name under which Composer's loggers upload it; None for no upload.
        torch_prof_memory_filename: The name of a cycle's memory timeline, ending in `.html`; None for none.
            It shows the fullest step, and needs `torch_prof_profile_memory`.
        torch_prof_memory_remote_file_name: The name under which that is uploaded; None for no upload.
        torch_prof_overwrite: Whether to replace files that exist. If not, a new file gets `v2-` in front,
            then `v3-`.
        torch_prof_use_gzip: Whether to compress the traces, and add `.gz` to their names.
        torch_prof_record_shapes: Whether torch.profiler records the shapes of operators' inputs.
        torch_prof_profile_memory: Whether it records allocations.
        torch_prof_with_stack: Whether it records Python calls.
        torch_prof_with_flops: Whether it estimates FLOPs, for which it records shapes too. This and
            allocations together triple the time that it takes to save a trace.
        torch_prof_num_traces_to_keep: How many of each rank's newest traces stay on disk; -1 for all. Older
            ones are removed after their upload.
        folder: The run folder, as a path or an fsspec URL. A relative path starts where the Profiler is
            made. The folder may hold your other files.
        torch_prof: Whether cycles use torch.profiler. By default they do, unless all four of its options
            above are off. Without it, traces hold phases, callbacks and markers.
        ranks: The ranks that trace. By default all do. Every rank times its steps, but one that is slow only
            in backward is found only among those that trace.
        trace_streams: The streams that are traced, such as `["train", "eval"]`. By default it is training,
            or whatever a call that does not train runs. An empty list turns scheduled tracing off.
        trace_on_slowdown: Also traces when steps stay this many times slower than usual. A mapping may set
            `factor`, `steps`, `cooldown_s` and `max_captures`.
        sample_stacks: Whether to sample the Python stacks of the loop and of its loader's workers, so that
            the report can name slow lines.
        peak_flops: The device's peak in FLOP/s, such as `989e12`, for MFU on a card that we do not know.
        quiet: Whether to leave out the table that is printed when a call ends.

    Raises:
        ValueError: If an argument is wrong. After that, no fault of the profiler raises into training.

    Example:
        >>> Trainer(model=model, train_dataloader=loader, max_duration="2ep", profiler=Profiler()).fit()
    """

    def __init__(
        self,
        schedule: Schedule | None = None,
        trace_handlers: TraceHandler | Sequence[TraceHandler] | None = (),
        sys_prof_cpu: bool = True,
        sys_prof_memory: bool = False,
        sys_prof_disk: bool = False,
        sys_prof_net: bool = False,
        sys_prof_stats_thread_interval_seconds: float = 0.5,
        torch_prof_folder: str | os.PathLike[str] | None = None,
        torch_prof_filename: str = "rank{rank}.{batch}.pt.trace.json",
        torch_prof_remote_file_name: str | None = "{run_name}/torch_traces/rank{rank}.{batch}.pt.trace.json",
        torch_prof_memory_filename: str | None = None,
        torch_prof_memory_remote_file_name: str | None = (
            "{run_name}/torch_memory_traces/rank{rank}.{batch}.pt.memory_trace.html"
        ),
        torch_prof_overwrite: bool = False,
        torch_prof_use_gzip: bool = False,
        torch_prof_record_shapes: bool = False,
        torch_prof_profile_memory: bool = True,
        torch_prof_with_stack: bool = False,
        torch_prof_with_flops: bool = True,
        torch_prof_num_traces_to_keep: int = -1,
        *,
        folder: str | os.PathLike[str] = "{run_name}",
        torch_prof: bool | None = None,
        ranks: Sequence[int] | None = None,
        trace_streams: Sequence[str] | None = None,
        trace_on_slowdown: float | Mapping[str, float] | None = None,
        sample_stacks: bool = True,
        peak_flops: float | None = None,
        quiet: bool = False,
    ) -> None:
        if not folder or not torch_prof_filename:
            raise ValueError(f"{'torch_prof_filename' if folder else 'folder'} cannot be empty")
        check_template("folder", folder, RUN_FIELDS)
        check_url("folder", folder)
        check_local("torch_prof_folder", torch_prof_folder)
        check_template("torch_prof_folder", torch_prof_folder, RUN_FIELDS)
        check_template("torch_prof_filename", torch_prof_filename, CYCLE_FIELDS)
        check_template("torch_prof_remote_file_name", torch_prof_remote_file_name, CYCLE_FIELDS)
        check_template("torch_prof_memory_filename", torch_prof_memory_filename, CYCLE_FIELDS)
        check_template("torch_prof_memory_remote_file_name", torch_prof_memory_remote_file_name, CYCLE_FIELDS)
        check_keep("torch_prof_num_traces_to_keep", torch_prof_num_traces_to_keep)
        interval = sys_prof_stats_thread_interval_seconds
        if not isinstance(interval, Real) or not 0 < interval < 1e6:
            raise ValueError(
                f"sys_prof_stats_thread_interval_seconds must be a positive number, not {interval!r}"
            )

        flags = (
            torch_prof_record_shapes,
            torch_prof_profile_memory,
            torch_prof_with_stack,
            torch_prof_with_flops,
        )
        torch_settings = TorchSettings(
            any(flags) if torch_prof is None else bool(torch_prof), *map(bool, flags)
        )
        trace_folder = "" if torch_prof_folder is None else os.fspath(torch_prof_folder) or "."
        overwrite, keep = bool(torch_prof_overwrite), torch_prof_num_traces_to_keep
        name, remote_name = os.fspath(torch_prof_filename), torch_prof_remote_file_name
        if torch_prof_use_gzip:
            name, remote_name = gzipped(name), remote_name and gzipped(remote_name)
        outputs = [Output("trace", trace_folder, name, remote_name, overwrite, keep)]
        if torch_prof_memory_filename is not None:
            name, remote_name = os.fspath(torch_prof_memory_filename), torch_prof_memory_remote_file_name
            check_memory_timeline(name, torch_settings)
            outputs.append(Output("memory", trace_folder, name, remote_name, overwrite, keep))

        self._settings: Settings = Settings(
            schedule=DEFAULT_SCHEDULE if schedule is None else checked_schedule(schedule),
            handlers=checked_handlers(trace_handlers),
            folder=os.fspath(folder),
            ranks=set_of("ranks", ranks, Integral, "rank numbers"),
            trace_streams=set_of("trace_streams", trace_streams, str, "stream names"),
            torch=torch_settings,
            system=SystemSettings(
                sys_prof_cpu, sys_prof_memory, sys_prof_disk, sys_prof_net, float(interval)
            ),
            outputs=tuple(outputs),
            slowdown=slowdown_settings(trace_on_slowdown),
            sample_stacks=bool(sample_stacks),
            quiet=bool(quiet),
            peak_flops=checked_peak(peak_flops),
        )
        self._recorder: Recorder = Recorder(self._settings, ClosingTable())
        self._attached: Attached = Attached(
            self._recorder.timeline, self._recorder.labels, self._recorder.faults
        )
        self._plain_loop: PlainLoop = PlainLoop(self, self._recorder)
        self._markers: dict[str, Marker] = {}
        self.state: Any = None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Profiler | None":
        """Builds a Profiler from the `profiler:` block of a YAML file.

        Args:
            path: The file. Its other top-level keys are ignored.
            overrides: Changes to its values, such as `"profiler.folder=runs/a"`.

        Returns:
            The Profiler, or None if the block is empty.

        Raises:
            ValueError: If the file is wrong. The message names the key or the line.

        Example:
            >>> trainer = Trainer(..., profiler=Profiler.from_yaml("job.yaml"))
        """
        with own_imports():
            from .config.block import from_document
            from .config.document import read_file

        return from_document(cls, read_file(path, overrides))

    @classmethod
    def from_config(cls, mapping: Mapping[str, Any] | None) -> "Profiler | None":
        """Builds a Profiler from a mapping, as `from_yaml` does from a file.

        Args:
            mapping: A `profiler:` block, or a whole job's configuration that has one.

        Example:
            >>> profiler = Profiler.from_config({"schedule": {"warmup": 1, "active": 2}})
        """
        with own_imports():
            from .config.block import from_config

        return from_config(cls, mapping)

    @property
    def schedule(self) -> Schedule:
        """The function that gives each step's action. It can be replaced at any time."""
        return self._settings.schedule

    @schedule.setter
    def schedule(self, schedule: Schedule) -> None:
        self._settings.schedule = checked_schedule(schedule)

    @property
    def trace_handlers(self) -> list[Any]:
        """The handlers. A change takes effect at the next call, such as `fit()`."""
        return self._settings.handlers

    @trace_handlers.setter
    def trace_handlers(self, handlers: Any) -> None:
        self._settings.handlers[:] = checked_handlers(handlers)

    def marker(
        self,
        name: str,
        actions: Sequence[ProfilerAction] = DEFAULT_ACTIONS,
        record_instant_on_start: bool = False,
        record_instant_on_finish: bool = False,
        categories: Sequence[str] = (),
    ) -> Marker:
        """Returns the `Marker` of this name. Composer's callbacks reach the profiler as `state.profiler`.

        Args:
            name: Its row in the report. The name of a phase, such as `"forward"`, marks that phase.
            actions: The steps in which it also goes into the trace and to the handlers.
            record_instant_on_start: Whether each start also marks a point in time.
            record_instant_on_finish: The same for each finish.
            categories: Labels for the trace and the handlers.
        """
        if is_dynamo_compiling():
            return CompiledMarker()
        marker = self._markers.get(name)
        if marker is None:
            if (engines := engine_marker(name, actions)) is not None:
                return engines
            label = PHASE.get(name) or self._recorder.labels.get("marker", name)
            marker = Marker(self._recorder, label, actions, record_instant_on_start, record_instant_on_finish)
            marker = self._markers.setdefault(label.name, marker)
        if categories:
            marker.categories = categories
        return marker

    def summary(self) -> Summary:
        """Returns this rank's `Summary` so far, also in mid-run. Only `load` compares the ranks."""
        return summary_so_far(self._recorder)

    def attach(
        self, host: Any, stream: str | None = None, *, model: Any = None, optimizer: Any = None
    ) -> Handle:
        """Profiles a trainer, or times the phases of a plain loop's model and optimizer.

        A trainer has one profiler, so a later `attach` replaces the earlier; Composer refuses a second.
        Attaching or removing during a trainer's run takes effect after that run.

        Args:
            host: A `Trainer` of Composer, Lightning or Transformers, an Ignite `Engine`, a fastai `Learner`
                or an emloop `MainLoop`; or the model or optimizer of a plain loop.
            stream: The name of the training stream, or of an Ignite engine's, in place of `"train"`.
            model: The model of an Ignite engine or an emloop loop, which splits their steps into phases.
            optimizer: The optimizer of those, or of a plain loop.

        Returns:
            A handle whose `remove()` leaves the host as it was. It is also a context manager.

        Raises:
            ValueError: If the host is of another kind, or of a version that lacks a method that we need.

        Example:
            >>> profiler.attach(trainer)
            >>> trainer.train()
        """
        if adapter := adapter_class(host):
            return adapter(self, self._recorder, host).attach(stream, model, optimizer)
        return self._plain_loop.attach(host, stream, model, optimizer)

    def iterate(self, loader: Iterable[T], stream: str = "train") -> Iterator[T]:
        """Wraps the loader of a plain loop. Each batch is a step, and each `for` over it an epoch.

        Args:
            loader: Any iterable. What is returned has its length and its attributes.
            stream: The name under which the steps are reported.

        Example:
            >>> with profiler:
            ...     for batch in profiler.iterate(loader):
            ...         train_step(batch)
        """
        return TimedLoader(self._plain_loop, loader, stream)

    def step(self, stream: str = "train") -> AbstractContextManager[None]:
        """Returns a context manager for one step of a loop that has no loader to wrap.

        Args:
            stream: The name under which the steps are reported.

        Example:
            >>> with profiler:
            ...     for _ in range(1000):
            ...         with profiler.step():
            ...             train_step(get_batch())
        """
        return self._plain_loop.step(stream)

    def count(self, samples: float | None = None, tokens: float | None = None) -> None:
        """Says what this step works on, in place of what is read from its batch. Calls in a step add up.

        Args:
            samples: The number of samples on this rank.
            tokens: The number of tokens on this rank, without padding.

        Example:
            >>> with profiler.step():
            ...     inputs, targets = get_batch()
            ...     profiler.count(samples=len(inputs), tokens=inputs.numel())
        """
        if not is_dynamo_compiling():
            for quantity, amount in (("samples", samples), ("tokens", tokens)):
                if amount is not None:
                    self._recorder.count(quantity, amount)

    def __enter__(self) -> "Profiler":
        """Begins to record a plain loop. At the block's end, its files are complete."""
        self._plain_loop.enter_block()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._plain_loop.exit_block(exception[1] if exception else None)

    # What Composer's Trainer and schedule use.

    @property
    def remote_filenames(self) -> list[str]:
        """The URLs among the remote file names, for which Composer sets up uploaders."""
        names = [output.remote_name for output in self._settings.outputs]
        for handler in filter(is_json_handler, self.trace_handlers):
            names += [handler.remote_file_name, handler.merged_trace_remote_file_name]
        return [name for name in names if name and is_url(name)]

    @property
    def resumption_batch_idx(self) -> int:
        """Where this epoch was resumed; 0 in any other epoch."""
        return recording.current.first_batch if (recording := self._recorder.recording) else 0

    def bind_to_state(self, state: Any) -> None:
        """Joins the Composer Trainer whose constructor calls this."""
        self.state = state
        if trainer := trainer_being_built(state):
            adapter_class(trainer)(self, self._recorder, trainer).join_while_built()
        else:
            self._recorder.faults.warn(
                "binding", "nothing is timed: pass the profiler as Trainer(profiler=...)."
            )

    if not TYPE_CHECKING:  # a type checker would take any misspelt name for an attribute

        def __getattr__(self, name: str) -> Any:
            message = f"'Profiler' object has no attribute {name!r}"
            if name in ("profile", "setup", "run_event") or name.startswith("on_"):
                message += (
                    ". It is no callback, and only Composer's Trainer takes it as `profiler=`. "
                    "On any other trainer, call profiler.attach(trainer)"
                )
            raise AttributeError(message)

    def __deepcopy__(self, memo: object) -> "Profiler":
        return self  # a Composer model leads here through its logger, and algorithms copy models

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is attached to nothing. What cannot be pickled stays behind, and is no error.
        parts = [pickled(part, self) for part in (self.schedule, *self.trace_handlers)]
        return Profiler, (), (replace(self._settings, schedule=DEFAULT_SCHEDULE, handlers=[]), parts)

    def __setstate__(self, state: tuple[Settings, list[bytes]]) -> None:
        settings, (schedule, *handlers) = self._settings, state[1]
        vars(settings).update(vars(state[0]))
        restored = unpickled(schedule, self)
        settings.schedule = restored or DEFAULT_SCHEDULE
        settings.handlers = [handler for content in handlers if (handler := unpickled(content, self))]
        if restored is None:
            settings.lost += ("schedule",)
        if len(settings.handlers) < len(handlers):
            settings.lost += ("trace_handlers",)
