"""The object that users hold. It checks its arguments and wires the parts."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

from torch.compiler import is_dynamo_compiling

from .config.block import from_config, from_document
from .config.document import read_file
from .handlers import is_json_handler
from .hosts.attach import attach
from .hosts.plain import PlainLoop
from .hosts.seams import Handle
from .record.accounts import PHASE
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
    checked_schedule,
    gzipped,
    set_of,
    slowdown_settings,
)
from .store.names import CYCLE_FIELDS, RUN_FIELDS, Output, check_keep, check_local, check_template, is_url
from .store.remote import check_url
from .summary import Summary

T = TypeVar("T")


class Profiler:
    """Times every step of a training loop, and traces the steps that `schedule` picks.

    profiler = Profiler(schedule=cyclic_schedule(warmup=1, active=4))
    Trainer(..., profiler=profiler).fit()
    print(profiler.summary())

    The positional arguments are those of Composer's Profiler. docs/api.md describes them all.
    """

    def __init__(
        self,
        schedule: Schedule | None = None,
        trace_handlers: Any = (),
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
            quiet=bool(quiet),
        )
        self._recorder: Recorder = Recorder(self._settings, ClosingTable(self._settings.quiet))
        self._plain_loop: PlainLoop = PlainLoop(self._recorder, self)
        self._markers: dict[str, Marker] = self._recorder.markers
        self._engine_markers: dict[str, Any] = {}
        self._composer: Any = None
        self.state: Any = None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Profiler | None":
        """Reads the file's `profiler:` block; None if that is empty. An override is `profiler.folder=a`."""
        return from_document(cls, read_file(path, overrides))

    @classmethod
    def from_config(cls, mapping: Mapping[str, Any] | None) -> "Profiler | None":
        """Takes a `profiler:` block, or a whole job's configuration that has one."""
        return from_config(cls, mapping)

    @property
    def schedule(self) -> Schedule:
        return self._settings.schedule

    @schedule.setter
    def schedule(self, schedule: Schedule) -> None:
        self._settings.schedule = checked_schedule(schedule)

    @property
    def trace_handlers(self) -> list[Any]:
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
        """The marker of this name. It is timed in every step, and traced in steps with one of `actions`."""
        if is_dynamo_compiling():
            return CompiledMarker()
        if (marker := self._engine_markers.get(name)) is not None:
            return marker
        marker = self._markers.get(name)
        if marker is None and self._composer:
            engines = self._composer.marker(name, actions, sys._getframe(1))
            if engines is not None:
                return engines
        if marker is None:
            account = PHASE.get(name) or self._recorder.accounts.get("marker", name)
            marker = Marker(
                self._recorder, account, actions, record_instant_on_start, record_instant_on_finish
            )
            marker = self._markers.setdefault(account.name, marker)
        if categories:
            marker.categories = categories
        return marker

    def summary(self) -> Summary:
        """This rank's results so far. Print it, or take `to_dict()`."""
        return summary_so_far(self._recorder)

    def attach(
        self, host: Any, stream: str | None = None, *, model: Any = None, optimizer: Any = None
    ) -> Handle:
        """Profiles a trainer, or times the phases of a model or an optimizer, until `remove()` is called.

        `model` and `optimizer` are for hosts that do not know their own, such as an Ignite engine.
        """
        return attach(self._recorder, self, host, stream, model, optimizer)

    def iterate(self, loader: Iterable[T], stream: str = "train") -> Iterator[T]:
        """One epoch of a plain loop, inside `with profiler:`. Each batch is a step."""
        return self._plain_loop.iterate(loader, stream)

    def __enter__(self) -> "Profiler":
        self._plain_loop.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._plain_loop.__exit__(*exception)

    # What Composer's Trainer and schedule use.

    @property
    def remote_filenames(self) -> list[str]:
        names = [output.remote_name for output in self._settings.outputs]
        for handler in filter(is_json_handler, self.trace_handlers):
            names += [handler.remote_file_name, handler.merged_trace_remote_file_name]
        return [name for name in names if name and is_url(name)]

    @property
    def resumption_batch_idx(self) -> int:
        """Where this epoch was resumed; 0 in any other epoch."""
        return self._recorder.call.current.first_batch if self._recorder.call else 0

    def bind_to_state(self, state: Any) -> None:
        from .hosts.composer import Binding

        # The State does not lead to the Trainer, which is in the middle of its constructor.
        frame: Any = sys._getframe(1)
        while frame and not (
            hasattr(owner := frame.f_locals.get("self"), "fit") and owner.__dict__.get("state") is state
        ):
            frame = frame.f_back
        self.state = state
        if frame:
            self._composer = Binding(self._recorder, owner, self._engine_markers)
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
        return Profiler, ()  # in another process it is attached to nothing, so its markers do nothing
