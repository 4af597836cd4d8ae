"""The passes and steps that are open in a loop with no trainer. `steps.py` says when they begin and end."""

import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..calls import calls_from
from ..hosts.base.adapter import Adapter
from ..hosts.base.workload import Workload
from ..hosts.generation import stream as generation
from ..hosts.phases.models import Model, Models
from ..phases import GENERATE, ROLLOUT
from ..record.passes import Pass
from ..record.recording import HeldTime
from ..record.timeline import Row
from . import rollouts
from .endings import LoopLines
from .places import Place

TRAIN, EVAL = "train", "eval"


@dataclass(eq=False)
class Iteration:
    """One iteration over a loader."""

    facts: dict[str, Any] = field(default_factory=dict)
    length: int | None = None
    iterator: Callable[[], object] = lambda: True  # a weak reference
    batches: int = 0
    is_used_up: bool = False
    latest: dict[str, float] = field(default_factory=dict)  # the sizes of the latest batch
    # Whether each batch is fetched a step before its own, as by Ray's loader. The first step tells.
    reads_ahead: bool | None = None

    @property
    def is_over(self) -> bool:
        return self.is_used_up or self.iterator() is None


@dataclass(eq=False)
class StepSoFar:
    """What the open step has done."""

    has_batch: bool = False
    # By the order of their first call, each with whether it needed gradients.
    models: dict[Model, bool] = field(default_factory=dict)
    calls: int = 0
    places: set[Place] = field(default_factory=set)  # of its calls, while its stream is not known
    backwards: int = 0
    is_counted: bool = False  # whether the size of the current microbatch is known
    updates: set[int] = field(default_factory=set)  # the ids of the optimizers

    @property
    def has_work(self) -> bool:
        return bool(self.has_batch or self.calls or self.backwards or self.updates)


@dataclass(eq=False)
class LoopPass:
    """A pass, or the beginning of one whose stream is not known yet."""

    pass_: Pass | None = None
    # The first one's end is the epoch's.
    iterations: list[Iteration] = field(default_factory=list)
    seen: StepSoFar = field(default_factory=StepSoFar)
    # Whether a loader was started in it, as at an epoch's beginning.
    is_fresh: bool = False
    # Of an evaluation, once it has had a step.
    calls_per_step: int | None = None
    has_gradients: bool = False


class LoopPasses(Adapter):
    """Opens and closes them in the recording. `found` is called when the first step of a pass has ended."""

    NAME = "plain"

    def __init__(self, profiler: Any, models: Models, found: Callable[[], None]) -> None:
        super().__init__(profiler, profiler._recorder)
        self.is_automatic = True
        self._models, self._found = models, found
        self._train: LoopPass | None = None
        # One of these may lie inside the training pass. A pass is unknown until it shows what it is for.
        self._eval: LoopPass | None = None
        self._rollout: LoopPass | None = None
        self._unknown: LoopPass | None = None
        # The unknown step's time, and the sizes of its latest batches.
        self._unknown_time: HeldTime | None = None
        self._unknown_batches: deque[dict[str, float]] = deque(maxlen=2)
        self._is_step_done = False  # whether the training step ends once the script is back in its own code
        self._loop_lines = LoopLines()
        self.definitions: dict[str, str] = {}  # what a step is, by stream
        self.watch_environments: Callable[[bool], None] = lambda is_on: None

    def workload(self) -> Workload:
        optimizers = self._models.optimizers()
        others = (*self._models.modules(), *optimizers)
        return Workload(self._models.largest(), next(reversed(optimizers), None), others=others)

    @property
    def _loop(self) -> LoopPass | None:
        return self._unknown or self._eval or self._rollout or self._train

    @property
    def has_trained(self) -> bool:
        return TRAIN in self.definitions

    def generation_starts(self, model: Any) -> None:
        self._models.of(model)

    def generation_ends(self, is_complete: bool) -> None:
        if (loop := self._loop) and loop.seen.has_batch:
            loop.seen.calls += 1  # so the batch was used, and not only looked at
        if is_complete and GENERATE not in self.definitions:
            self.definitions[GENERATE] = generation.DEFINITION
            self._loop_lines.add(calls_from(sys._getframe(1)))
            self._found()

    def _go_on_training(self) -> LoopPass:
        if self._train is None or self._loop is not self._train:
            self._decide(TRAIN)
        assert self._train
        self._begin_step()
        return self._train

    def _count(self, sizes: dict[str, float]) -> None:
        if self._unknown:
            self._unknown_batches.append(sizes)
        elif self.recording and self.is_recording and self.recording.current.step is not None:
            self.recording.count_sizes(sizes)

    def _look_for_reading_ahead(self, loop: LoopPass) -> None:
        """Leaves a batch to the next step, if a loader's first step has fetched one more than it has used."""
        assert loop.pass_
        counted, used = loop.pass_.quantities, max(loop.seen.calls, loop.seen.backwards)
        for iteration in loop.iterations:
            if iteration.reads_ahead is None:
                iteration.reads_ahead = iteration.batches == used + 1 and not iteration.is_used_up
                for name in iteration.latest.keys() & counted.keys() if iteration.reads_ahead else ():
                    counted[name] -= iteration.latest[name]

    def _begin_step(self) -> None:
        if self.recording and (loop := self._loop) and loop.pass_ and loop.pass_.step is None:
            self.recording.begin_step(loop.pass_)

    def _end_step(self, loop: LoopPass, definition: str | None) -> None:
        """Ends the open step. With no definition it was none, and counts as time between steps."""
        assert self.recording and loop.pass_
        if definition:
            self._look_for_reading_ahead(loop)
        self.recording.end_step(loop.pass_, has_batch=definition is not None)
        loop.seen = StepSoFar()
        if definition and loop.pass_.steps == 1 and not (loop is self._rollout and loop.pass_.epoch):
            self._loop_lines.add(calls_from(sys._getframe(1)))
            self._found()
        if definition and loop.pass_.name not in self.definitions:
            self._define(loop.pass_.name, definition)

    def _define(self, stream: str, definition: str) -> None:
        assert self.recording
        self.definitions[stream] = definition
        self.recording.define_step(stream, definition)

    def _end_train_step(self, definition: str | None = None) -> None:
        loop, self._is_step_done = self._train, False
        if loop is None or loop is not self._loop:
            return
        if definition:
            self._define(TRAIN, definition)
        self._end_step(loop, self.definitions.get(TRAIN) or self._describe_training(loop))
        if loop.pass_ and not (loop.pass_.is_used_up and loop.iterations):
            self._begin_step()

    def _describe_training(self, loop: LoopPass, step: str | None = None) -> str:
        updated = (known for known in self._models.optimizers() if id(known) in loop.seen.updates)
        kinds = Counter(type(known).__name__ for known in updated)
        names = [name if count == 1 else f"{count} {name} optimizers" for name, count in kinds.items()]
        end = f"an update of {' and '.join(names)}" if names else "a backward pass"
        data = "" if loop.iterations else " No DataLoader feeds it, so making a batch counts as `other`."
        is_opaque = any(model.module() is None and not model.is_an_update for model in loop.seen.models)
        compiled = " All of a compiled function but its backward pass counts as `forward`." * is_opaque
        return f"{step or f'A step ends with {end}.'}{data}{compiled}"

    def _end_eval_step(self) -> None:
        loop = self._eval
        assert loop
        definition = None
        if loop.seen.calls:
            loop.calls_per_step, loop.has_gradients = loop.seen.calls, any(loop.seen.models.values())
            unit = "a batch of a DataLoader" if loop.iterations else "a call of the model"
            definition = f"A step is {unit} that no backward pass follows."
        self._end_step(loop, definition)

    def _close_eval(self) -> None:
        if self.recording and (loop := self._eval) and loop.pass_:
            self._end_eval_step()
            self.recording.close_pass(loop.pass_)
            self._eval = None

    def _open_rollout(self) -> None:
        """Begins a rollout, and gives it the unknown step."""
        row = self._close_unknown()[1]
        self._close_eval()
        self._pause_training()
        self._rollout = loop = self._open(ROLLOUT, LoopPass())
        assert self.recording and loop.pass_
        self.recording.begin_step(loop.pass_, begun=row)
        self.watch_environments(False)

    def _close_rollout(self) -> None:
        if self.recording and (loop := self._rollout) and loop.pass_:
            self._end_step(loop, rollouts.DEFINITION)
            self.recording.close_pass(loop.pass_)
            self._rollout = None
            self.watch_environments(True)

    def _close_train(self) -> None:
        if self.recording and (loop := self._train) and loop.pass_:
            self._end_step(
                loop, self._describe_training(loop) if self._is_step_done or loop.seen.updates else None
            )
            self.recording.close_pass(loop.pass_)
            self._train, self._is_step_done = None, False

    def _pause_training(self) -> None:
        """Takes back a training step that has only been begun."""
        if self.recording and (loop := self._train) and loop.pass_:
            is_over = bool(loop.iterations) and loop.iterations[0].is_used_up
            if not loop.seen.has_work:
                self._end_step(loop, None)
                if is_over:
                    self.recording.end_batches(loop.pass_)

    def _open_unknown(self) -> LoopPass:
        if self._unknown is None:
            self._close_eval()
            self._close_rollout()
            self._pause_training()
            assert self.recording
            self._unknown, self._unknown_time = LoopPass(), self.recording.hold_time()
        return self._unknown

    def _close_unknown(self) -> tuple[LoopPass, Row | None, list[dict[str, float]]]:
        """Returns what the unknown step has done, its time and the sizes of its batches."""
        loop, row, batches = self._unknown or LoopPass(), None, list(self._unknown_batches)
        if self._unknown_time and self.recording:
            row = self.recording.end_hold(self._unknown_time)
        self._unknown = self._unknown_time = None
        self._unknown_batches.clear()
        return loop, row, batches

    def _drop_unknown(self) -> None:
        if (row := self._close_unknown()[1]) and self.recording:
            self.recording.add_unclaimed_time(sum(row.phases))

    def _decide(self, stream: str) -> None:
        """Makes this stream's pass the current one, and gives it the unknown step."""
        begun, row, batches = self._close_unknown()
        self._close_rollout()
        if stream == EVAL:
            self._pause_training()
            self._eval = loop = self._open(EVAL, begun)
            loop.has_gradients = torch.is_grad_enabled() and not begun.seen.calls
        else:
            if self._eval and self._eval.seen.calls and any(self._eval.seen.models.values()):
                begun.iterations, begun.seen, self._eval.seen = (
                    self._eval.iterations,
                    self._eval.seen,
                    StepSoFar(),
                )
            self._close_eval()
            if self._is_new_epoch(begun):
                self._close_train()
            self._train = loop = self._train or self._open(TRAIN, LoopPass(iterations=begun.iterations[:]))
            kept = [iteration for iteration in loop.iterations[1:] if not iteration.is_used_up]
            loop.iterations = list(dict.fromkeys([*loop.iterations[:1], *kept, *begun.iterations]))
            loop.seen.has_batch = loop.seen.has_batch or begun.seen.has_batch
            loop.seen.calls += begun.seen.calls
            loop.seen.models |= begun.seen.models
            loop.seen.is_counted = loop.seen.is_counted or begun.seen.is_counted
        assert loop.pass_ and self.recording
        if row:
            self.recording.add_to_step(loop.pass_, row)
        self._begin_step()
        for sizes in batches:
            self.recording.count_sizes(sizes)

    def _is_new_epoch(self, begun: LoopPass) -> bool:
        loop = self._train
        if not (loop and loop.pass_ and loop.iterations and begun.iterations):
            return False
        return begun.is_fresh and (loop.iterations[0].is_used_up or loop.pass_.step is None)

    def _open(self, stream: str, loop: LoopPass) -> LoopPass:
        iteration = loop.iterations[0] if loop.iterations else Iteration()
        loop.pass_ = self.new_pass(
            stream,
            None,
            length=iteration.length,
            facts=iteration.facts,
            first_step=self.steps_so_far(stream),
            is_main=stream == TRAIN or (stream == EVAL and self._train is None),
        )
        return loop
