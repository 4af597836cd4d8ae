"""The base of every trainer's adapter. Between the user's calls, only the calls themselves are patched."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from threading import get_ident
from typing import Any, ClassVar

from ...record.job_info import JobInfo
from ...record.labels import PHASE, SpanLabel
from ...record.passes import Pass
from ...record.recorder import Recorder
from ...record.recording import Recording
from ...stand_ins import Bracket
from ..generation.stream import GenerateStream
from ..generation.transformers import TransformersGenerate
from ..phases.attached import Attached, check_model_and_optimizer
from ..phases.global_patches import GlobalPatches
from .patching import ADAPTER_ATTRIBUTE, Handle, keep_out_of_copies, patch_method, require, timed
from .workload import Workload, length_of, loader_facts

DATA = PHASE["data"]

# Those of all Profilers that are recording a call.
_active: "list[Adapter]" = []


def adapter_on(trainer: Any) -> "Adapter | None":
    return vars(trainer).get(ADAPTER_ATTRIBUTE)


def check_stream(stream: object) -> None:
    if not isinstance(stream, str) or not stream:
        raise ValueError(f"stream must be a name, not {stream!r}")


class Adapter:
    """Joins one trainer to a Profiler.

    A subclass patches the trainer in `hook`, and from there calls `start`, `open_pass` and the methods
    for steps. Those do nothing while no pass is open. It hands over its model, optimizer and device
    in `workload`, its loader in `open_pass` and each batch in `got_batch`.
    """

    NAME: ClassVar[str]
    # The methods that bracket a call of the user's, and the other attributes that the trainer must have.
    CALLS: ClassVar[tuple[str, ...]] = ()
    REQUIRES: ClassVar[tuple[str, ...]] = ()
    # Whether the trainer's step is opaque, so that only the user's model and optimizer can split it.
    TAKES_MODEL: ClassVar[bool] = False

    def __init__(self, profiler: Any, recorder: Recorder, trainer: Any = None) -> None:
        self.profiler, self.recorder, self.trainer = profiler, recorder, trainer
        self.timeline, self.labels, self.faults = recorder.timeline, recorder.labels, recorder.faults
        self.settings = recorder.settings
        self.attached: Attached = profiler._attached
        self.stream: str | None = None
        self.is_automatic = False  # attached by `loopprof run`, so it gives way to the script's own profiler
        self._given = Workload()
        self._attachment = ExitStack()
        # These last for one call.
        self.job_info: JobInfo
        self.stack = ExitStack()
        self.recording: Recording | None = None
        self.pass_: Pass | None = None
        self.generations: GenerateStream | None = None
        # The calls that are running, outermost first. The trainer's callbacks may make further ones.
        self.methods: list[str] = []
        # How many of the trainer's events are being dispatched. One that a callback fires is not the loop's.
        self.events_running = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a trainer that copies itself in its own way gets no adapter

    # Attaching

    def attach(self, stream: str | None = None, model: Any = None, optimizer: Any = None) -> Handle:
        """Checks the arguments and binds to the trainer. An earlier attachment to it ends."""
        if stream is not None:
            check_stream(stream)
        check_model_and_optimizer(model, optimizer)
        if not self.TAKES_MODEL and (model is not None or optimizer is not None):
            raise ValueError(f"{self.NAME} knows its own model and optimizer; leave these arguments out")
        require(self.trainer, *self.CALLS, *self.REQUIRES)
        self.stream, self._given = stream, Workload(model, optimizer)
        self.check()
        if earlier := adapter_on(self.trainer):
            earlier.detach()
        attributes = vars(self.trainer)
        attributes[ADAPTER_ATTRIBUTE] = self
        self._attachment.callback(attributes.pop, ADAPTER_ATTRIBUTE, None)
        self.bind(self._attachment)
        return Handle(self._attachment)

    def detach(self) -> None:
        self._attachment.close()

    def check(self) -> None:
        """Raises ValueError if the trainer, as it is set up, cannot be profiled."""

    def bind(self, stack: ExitStack) -> None:
        """Sends the trainer's calls through `run_call` until the stack closes."""
        keep_out_of_copies(stack, self.trainer)
        for name in self.CALLS:
            patch_method(stack, self.trainer, name, self.run_call, name)

    # Calls

    def run_call(self, method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            self.methods.append(method)
            stack.callback(self.methods.pop)
            if len(self.methods) == 1 and not self._gives_way():
                self.stack = stack
                with self.guard():
                    self.attached.add(stack, self._given.model, self._given.optimizer)
                    self.hook(method, kwargs)
            return original(*args, **kwargs)

    def _gives_way(self) -> bool:
        return self.is_automatic and any(not other.is_automatic for other in list(_active))

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        """Puts the patches of one call in place. It, or one of them, calls `start`."""
        raise NotImplementedError

    def workload(self) -> Workload:
        """What the trainer trains. It is asked when a call starts, and again until a GPU is found."""
        return self._given

    def start(self, train_stream: str | None, **facts: Any) -> None:
        """Records until `self.stack` closes.

        Args:
            train_stream: The stream that trains; None if the call only evaluates or predicts.
            facts: Fields of `JobInfo`, such as `first_step`.
        """
        self.record(train_stream, **facts)
        if self.recording and train_stream:
            self.recording.name_first_stream(train_stream, {})

    def record(self, train_stream: str | None, **facts: Any) -> None:
        """As `start`, but leaves it to the first pass to name the call's first stream."""
        described = JobInfo(self.NAME.lower(), device=self.workload().find_device(), **facts)
        job_info = self._job_info_for(described, train_stream)
        if is_outermost := self.recorder.recording is None:
            job_info.workload = self.workload
            self.stack.callback(setattr, job_info, "workload", None)
            self.stack.callback(self.attached.refresh)
        self.recording = self.recorder.record(self.stack, job_info, train_stream is None)
        if is_outermost:
            self.attached.refresh()
        self.job_info = job_info
        job_info.has_trained = job_info.has_trained or train_stream is not None
        _active.append(self)
        self.stack.callback(_active.remove, self)
        self.stack.push(self._end_recording)
        if is_outermost and self.recording:
            self.generations = self.attached.generations = GenerateStream(self)
            self.stack.callback(setattr, self.attached, "generations", None)
            self.stack.callback(self.generations.write_arrived)
            # In a loop of the script's own, `loopprof run` watches from the import on.
            if self.trainer is not None or not self.is_automatic:
                self._watch_generate()
        if self.recording and self.settings.lost:
            lost = ", ".join(self.settings.lost)
            self.faults.warn(
                "copy", f"this Profiler is a copy, and goes without what could not be pickled: {lost}."
            )

    def _job_info_for(self, described: JobInfo, train_stream: str | None) -> JobInfo:
        """Returns the job that the Profiler has, if this call goes on with it, and else the new one."""
        job_info = self.recorder.job_info
        if job_info and self.recorder.recording:  # inside another call
            return job_info
        if job_info is None or job_info.owner is not described.owner:
            return described
        if described.resumed and not job_info.resumed and train_stream and not job_info.has_trained:
            described.evaluated_first = True
            return described
        job_info.device = described.device
        return job_info

    def _end_recording(self, error_type: object, *_: object) -> None:
        try:
            self.close_pass(is_complete=error_type is None)
        finally:
            self.recording = self.generations = None

    @property
    def is_recording(self) -> bool:
        """Whether a call is being recorded, and this is its thread."""
        return self.recording is not None and self.timeline.thread == get_ident()

    # Passes

    def steps_so_far(self, stream: str) -> int:
        """Counts the steps that a stream has had in this attempt."""
        latest = self.job_info.latest_passes.get(stream)
        return latest.steps_before + latest.steps if latest else 0

    def new_pass(
        self,
        stream: str,
        loader: Any,
        *,
        length: int | None = None,
        epoch: int = 0,
        first_step: int = 0,
        first_batch: int = 0,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        state: Any = None,
        facts: dict[str, Any] | None = None,
        is_main: bool | None = None,
    ) -> Pass:
        """Opens a pass inside those that are open, and leaves closing it to the caller.

        Args:
            stream: The name under which it is reported.
            loader: What it reads, if the trainer shows that.
            length: Its number of steps, if that is not the loader's length.
            epoch: The trainer's count. If the stream has had this epoch already, the next is taken.
            first_step: The number of its first step.
            first_batch: How many steps of this epoch were taken before a resume.
            max_steps: After how many steps in all training ends, if the trainer knows that.
            max_epochs: The same in epochs. An evaluation gives neither, since training may follow it.
            state: What the schedule is called with, if not the pass itself.
            facts: What the trainer knows of the loader beyond its settings.
            is_main: Whether it is traced by default, if that is not so of the call's first stream.
        """
        assert self.recording
        length = length_of(loader) if length is None else length
        plans = [max_steps - first_step] if max_steps and max_steps > 0 else []
        if length and max_epochs and max_epochs > 0:
            plans.append((max_epochs - epoch) * length - first_batch)
        if latest := self.job_info.latest_passes.get(stream):
            goes_on = first_batch > 0 or latest.steps == 0
            epoch = max(epoch, latest.epoch if goes_on else latest.epoch + 1)
        facts = loader_facts(loader) | (facts or {})
        # A trainer's restored state may hold NumPy's numbers, which the files cannot.
        pass_ = self.recording.open_pass(stream, int(epoch), state, facts, int(first_step), is_main)
        pass_.profiler, pass_.first_batch = self.profiler, int(first_batch)
        pass_.dataloader_len, pass_.planned_steps = length, int(min(plans)) if plans else None
        pass_.steps_before = self.steps_so_far(stream)
        self.job_info.latest_passes[stream] = pass_
        return pass_

    def open_pass(self, stream: str, loader: Any, **place: Any) -> None:
        """Closes the adapter's pass and opens the next. It takes the arguments of `new_pass`."""
        self.close_pass()
        if self.is_recording:
            self.pass_ = self.new_pass(stream, loader, **place)

    def close_pass(self, is_complete: bool = True) -> None:
        pass_, self.pass_ = self.pass_, None
        if pass_ and self.recording and self.is_recording:
            self.recording.close_pass(pass_, is_complete=is_complete)
            if is_complete and pass_.steps:
                with self.faults.guard("logging the timings"):
                    self.log_pass(pass_)

    def log_pass(self, pass_: Pass) -> None:
        """Gives the metrics of a pass that has ended to the trainer's loggers, if it has any."""

    def inner_passes(self, *normal_flow: type[BaseException]) -> AbstractContextManager[None]:
        """Makes the passes that are opened in this block lie inside the current one, and end with it."""
        outer = self.pass_, self.events_running
        self.pass_, self.events_running = None, 0

        def end(error: BaseException | None) -> None:
            self.close_pass(is_complete=error is None or isinstance(error, normal_flow))
            self.pass_, self.events_running = outer

        return Bracket(end)

    # Steps

    def switch(self, label: SpanLabel | None) -> None:
        if self.pass_:
            self.pass_.switch(label)

    def begin_step(self) -> None:
        """Ends the stretch that `switch` began, and begins a step unless one is open."""
        if self.recording and (pass_ := self.pass_):
            pass_.switch(None)
            if pass_.step is None:
                self.attached.step_begins()
                self.recording.begin_step(pass_)

    def begin_fetch(self, is_last: bool = False) -> None:
        """Begins a data wait. The fetch that is known to find the loader empty is no step."""
        if pass_ := self.pass_:
            if not is_last and not pass_.is_used_up:
                self.begin_step()
            pass_.switch(DATA)

    def got_batch(self, batch: Any, samples: float | None = None, tokens: int | None = None) -> None:
        """Counts a batch for the innermost step. A trainer that knows its size passes that too."""
        if self.recording and self.is_recording:
            self.recording.count_batch(batch, samples, tokens)

    def end_batch(self, awaits_update: bool = False) -> None:
        """Ends the step, unless gradients are accumulating and the optimizer has yet to run."""
        if self.recording and (pass_ := self.pass_):
            pass_.batches_without_update = pass_.batches_without_update + 1 if awaits_update else 0
            if not pass_.is_accumulating:
                self.recording.end_step(pass_)

    def end_batches(self) -> None:
        """Notes that the loader is empty. An open step with no batch was only the fetch that found out."""
        if self.recording and (pass_ := self.pass_):
            pass_.switch(None)
            self.recording.end_step(pass_, has_batch=pass_.is_accumulating)
            self.recording.end_batches(pass_)

    def cut_step_short(self) -> None:
        if self.recording and self.pass_:
            self.recording.end_step(self.pass_, is_complete=False)

    # Generation

    def _watch_generate(self) -> None:
        def failed(error: Exception) -> None:
            patches.close()
            self.faults.failed("timing generate()", error)

        patches = GlobalPatches(get_ident(), failed)
        self.stack.callback(patches.close)
        TransformersGenerate(patches, lambda: self.generations).start()

    def announce_generation(self, model: Any) -> None:
        """Tells all adapters of this call, since a trainer may run inside a `with profiler:` block."""
        for adapter in [one for one in _active if one.is_recording]:
            adapter.generation_starts(model)

    def generation_starts(self, model: Any) -> None:
        """Is told of a call of `generate` before its pass opens."""

    def generation_ends(self, is_complete: bool) -> None:
        """Is told of it again once its pass has closed."""

    # Patches, which last until the call ends

    def guard(self) -> Any:
        return self.faults.guard(f"hooking into {self.NAME}")

    def patch(self, owner: Any, name: str, replacement: Callable[..., Any], *arguments: Any) -> None:
        patch_method(self.stack, owner, name, replacement, *arguments)

    def time(self, owner: Any, name: str, label: SpanLabel) -> None:
        self.patch(owner, name, timed, self.timeline, label)

    def time_callback(self, owner: Any, name: str, event: str) -> None:
        self.time(owner, event, self.labels.get("callback", name, event, "callbacks"))

    @property
    def replay(self) -> SpanLabel:
        """The label of the batches that a resumed job reads again and drops. They are no data wait."""
        return self.labels.get("gap", "replaying batches")
