"""Finds the passes and steps of a loop, from what torch is asked to do.

A training step ends with an optimizer's update, and the next begins at once. If no update follows, as at an
epoch's end, that one counts as time between steps. An evaluation's step is a batch, or a call of the model.
Nothing says which of the two a new loader is for, so its first step waits until the script shows it.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add
from typing import Any

import torch

from ..hosts.base.adapter import Adapter
from ..hosts.base.workload import Workload
from ..record.labels import PHASE
from ..record.passes import MAX_BATCHES_PER_STEP, Pass
from ..record.timeline import Row, no_time
from .models import Model, Models

TRAIN, EVAL = "train", "eval"


@dataclass(eq=False)
class Source:
    """One iteration over a loader."""

    facts: dict[str, Any] = field(default_factory=dict)
    length: int | None = None
    batches: int = 0
    is_used_up: bool = False


@dataclass(eq=False)
class _Seen:
    """What the open step has done."""

    has_batch: bool = False
    # By the order of their first call, each with whether it needed gradients.
    models: dict[Model, bool] = field(default_factory=dict)
    calls: int = 0
    backwards: int = 0
    is_counted: bool = False  # whether the size of the current microbatch is known
    updates: list[int] = field(default_factory=list)  # the ids of the optimizers


@dataclass(eq=False)
class _Loop:
    """A pass, or the beginning of one whose stream is not known yet."""

    pass_: Pass | None = None
    # The first one's end is the epoch's.
    sources: list[Source] = field(default_factory=list)
    seen: _Seen = field(default_factory=_Seen)
    # Whether a loader was started in it, as at an epoch's beginning.
    is_fresh: bool = False
    # Of an evaluation, once it has had a step.
    calls_per_step: int | None = None
    has_gradients: bool = False


class StepFinder(Adapter):
    """Is told of each fetch, call of a model, backward pass and update, on the training thread."""

    NAME = "plain"

    def __init__(self, profiler: Any, models: Models, found: Callable[[], None]) -> None:
        super().__init__(profiler, profiler._recorder)
        self.is_automatic = True
        self._models, self._found = models, found
        self._train: _Loop | None = None
        # These lie inside the training pass.
        self._eval: _Loop | None = None
        self._unknown: _Loop | None = None
        # The unknown step's time, with the row around it, and its latest batches.
        self._unknown_time: tuple[Row, Any, Row] | None = None
        self._unknown_batches: deque[Any] = deque(maxlen=2)
        self._last_optimizer: int | None = None  # the one whose update ends a step
        self._is_due = False
        self.definitions: dict[str, str] = {}  # what a step is, by stream

    def workload(self) -> Workload:
        return Workload(self._models.largest(), next(reversed(self._models.optimizers()), None))

    @property
    def _loop(self) -> _Loop | None:
        return self._unknown or self._eval or self._train

    @property
    def has_trained(self) -> bool:
        return TRAIN in self.definitions

    def finish(self, error: BaseException | None) -> None:
        """Ends the recording."""
        if self.is_recording:
            if self._unknown and self._unknown.seen.calls:
                self._decide(EVAL)
            self._drop_unknown()
            self._close_eval()
            self._close_train()
        self.stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    # What the script does

    def loader_starts(self) -> None:
        if unknown := self._unknown:
            if unknown.seen.calls:
                self._decide(EVAL)
            elif unknown.seen.has_batch:  # it was only looked at
                self._drop_unknown()
        self._open_unknown()

    def fetch_starts(self, source: Source) -> None:
        if (unknown := self._unknown) and unknown.seen.calls and source in unknown.sources:
            self._decide(EVAL)
        loop = self._loop
        if loop and loop is self._eval and self._train and source in self._train.sources:
            if torch.is_grad_enabled():
                self._close_eval()
            elif source not in loop.sources:
                loop.sources.append(source)
        elif loop is None or source not in loop.sources:
            loop = self._open_unknown()
            loop.sources.append(source)
            loop.is_fresh = loop.is_fresh or not source.batches
        if self._eval and not self._unknown and self._eval.seen.calls:
            self._end_eval_step()
        self._begin_step()

    def fetch_ends(self, source: Source, batch: Any) -> None:
        source.batches += 1
        if loop := self._loop:
            loop.seen.has_batch = True
            self._count(batch)

    def loader_ends(self, source: Source) -> None:
        source.is_used_up = True
        loop = self._loop
        if loop is self._unknown and loop and not loop.seen.calls and source.batches != 1:
            self._drop_unknown()  # no model has seen its batches
        elif loop and loop is self._eval and loop.pass_ and source.batches <= loop.pass_.steps:
            self._close_eval()  # otherwise a prefetcher still holds a batch

    def call_starts(self, model: Model, inputs: Any) -> None:
        has_gradients = torch.is_grad_enabled()
        stream = self._stream_of(model, has_gradients)
        if stream is None:
            self._open_unknown()
        elif self._loop is None or self._loop is not (self._train if stream == TRAIN else self._eval):
            self._decide(stream)
        loop = self._loop
        assert loop
        if loop is self._eval and not loop.sources and next(iter(loop.seen.models), None) is model:
            self._end_eval_step()
        self._begin_step()
        seen = loop.seen
        seen.calls += 1
        seen.models[model] = seen.models.get(model, False) or has_gradients
        if not loop.sources and not seen.is_counted and inputs is not None:
            seen.is_counted = True
            self._count(inputs)

    def _stream_of(self, model: Model, has_gradients: bool) -> str | None:
        """Tells what a call of the model is for; None if only what follows can tell."""
        loop, is_in_eval_mode = self._loop, model.is_in_eval_mode
        seen = loop.seen if loop else _Seen()
        is_evaluating = loop is not None and loop is self._eval
        if loop and is_evaluating and (seen.has_batch or not has_gradients):
            is_teacher = model.is_in_training and not model.is_trained and not (loop.sources or seen.calls)
            return None if is_teacher else EVAL
        if has_gradients and not is_in_eval_mode and (self.has_trained or self._models.optimizers()):
            return TRAIN
        if not has_gradients and is_in_eval_mode and model.is_trained and model.module():
            return EVAL
        if loop is self._unknown and loop:
            return EVAL if model in seen.models and not loop.sources else None
        if loop is None or is_evaluating:
            return EVAL if loop and loop.has_gradients else None
        if has_gradients or seen.has_batch or seen.calls or seen.backwards:
            return TRAIN
        # A step may begin with a teacher, or with a GAN's generator.
        return TRAIN if model.is_in_training and self._models.trained() != [model] else None

    def call_ends(self) -> None:
        """Notes that the script is back in its own code."""
        loop = self._loop
        if loop and loop is self._eval and loop.seen.calls == loop.calls_per_step:
            # With more to come from a loader, the next fetch ends the step.
            if all(source.is_used_up for source in loop.sources):
                self._end_eval_step()
                self._begin_step()
        elif self._is_due:
            self._end_train_step()

    def backward_starts(self) -> None:
        seen = self._go_on_training().seen
        seen.backwards += 1
        seen.is_counted = False
        for model, has_gradients in seen.models.items():
            model.is_in_training = True
            model.is_trained = model.is_trained or (has_gradients and (model.size > 0 or not model.module()))

    def backward_ends(self) -> None:
        if (loop := self._train) and not self._last_optimizer:
            # The script may update the weights by hand.
            self._is_due = not self._models.optimizers() or loop.seen.backwards >= MAX_BATCHES_PER_STEP

    def update_starts(self, optimizer: Any) -> None:
        updates = self._go_on_training().seen.updates
        if id(optimizer) in updates:  # the one that was waited for has not come
            self._last_optimizer = updates[-1]
            self._end_train_step()

    def update_ends(self, optimizer: Any) -> None:
        updates = self._go_on_training().seen.updates
        updates.append(id(optimizer))
        if self._last_optimizer is None and set(updates) >= set(map(id, self._models.optimizers())):
            self._last_optimizer = id(optimizer)
        self._is_due = self._is_due or id(optimizer) == self._last_optimizer

    def checkpoint_starts(self) -> bool:
        """Tells whether what is saved now is a training's checkpoint."""
        if self._eval and self._train and not self._unknown and not self._eval.sources:
            self._close_eval()
        return self._train is not None and self._loop is self._train

    # Steps and passes

    def _go_on_training(self) -> _Loop:
        if self._train is None or self._loop is not self._train:
            self._decide(TRAIN)
        assert self._train
        self._begin_step()
        return self._train

    def _count(self, batch: Any) -> None:
        if self._unknown:
            self._unknown_batches.append(batch)
        else:
            self.got_batch(batch)

    def _begin_step(self, begun: Row | None = None) -> None:
        if self.recording and (loop := self._loop) and loop.pass_ and loop.pass_.step is None:
            self.recording.begin_step(loop.pass_, begun=begun)

    def _end_step(self, loop: _Loop, definition: str | None) -> None:
        """Ends the open step. With no definition it was none, and counts as time between steps."""
        assert self.recording and loop.pass_
        self.recording.end_step(loop.pass_, has_batch=definition is not None)
        loop.seen = _Seen()
        if definition and loop.pass_.name not in self.definitions:
            self.definitions[loop.pass_.name] = definition
            self.recording.define_step(loop.pass_.name, definition)
            self._found()

    def _end_train_step(self) -> None:
        loop, self._is_due = self._train, False
        if loop is None or loop is not self._loop:
            return
        self._end_step(loop, self.definitions.get(TRAIN) or self._describe_training(loop))
        if loop.pass_ and not (loop.pass_.is_used_up and loop.sources):
            self._begin_step()

    def _describe_training(self, loop: _Loop) -> str:
        updated = (known for known in self._models.optimizers() if id(known) in loop.seen.updates)
        kinds = Counter(type(known).__name__ for known in updated)
        names = [name if count == 1 else f"{count} {name} optimizers" for name, count in kinds.items()]
        end = f"an update of {' and '.join(names)}" if names else "a backward pass"
        data = "" if loop.sources else " No DataLoader feeds it, so making a batch counts as `other`."
        is_opaque = any(model.module() is None and not model.is_an_update for model in loop.seen.models)
        compiled = " All of a compiled function but its backward pass counts as `forward`." * is_opaque
        return f"A step ends with {end}.{data}{compiled}"

    def _end_eval_step(self) -> None:
        loop = self._eval
        assert loop
        definition = None
        if loop.seen.calls:
            loop.calls_per_step, loop.has_gradients = loop.seen.calls, any(loop.seen.models.values())
            unit = "a batch of a DataLoader" if loop.sources else "a call of the model"
            definition = f"A step is {unit} that no backward pass follows."
        self._end_step(loop, definition)

    def _close_eval(self) -> None:
        if self.recording and (loop := self._eval) and loop.pass_:
            self._end_eval_step()
            self.recording.close_pass(loop.pass_)
            self._eval = None

    def _close_train(self) -> None:
        if self.recording and (loop := self._train) and loop.pass_:
            self._end_step(loop, self._describe_training(loop) if self._is_due or loop.seen.updates else None)
            self.recording.close_pass(loop.pass_)
            self._train, self._is_due = None, False

    def _pause_training(self) -> None:
        """Takes back a training step that has only been begun."""
        if self.recording and (loop := self._train) and loop.pass_:
            seen = loop.seen
            is_over = bool(loop.sources) and loop.sources[0].is_used_up
            if not (seen.has_batch or seen.calls or seen.backwards or seen.updates):
                self._end_step(loop, None)
                if is_over:
                    self.recording.end_batches(loop.pass_)

    def _open_unknown(self) -> _Loop:
        if self._unknown is None:
            self._close_eval()
            self._pause_training()
            timeline, outer = self.timeline, self.timeline.row
            timeline.row = row = Row(-1, 0, 0, 0, timeline.clock(), no_time(), [])
            self._unknown, self._unknown_time = _Loop(), (row, timeline.enter(PHASE["other"]), outer)
        return self._unknown

    def _close_unknown(self) -> tuple[_Loop, Row | None, list[Any]]:
        """Returns what the unknown step has done, its time and its batches."""
        loop, row, batches = self._unknown or _Loop(), None, list(self._unknown_batches)
        if self._unknown_time:
            row, span, outer = self._unknown_time
            self.timeline.leave_scope(span, outer)
        self._unknown = self._unknown_time = None
        self._unknown_batches.clear()
        return loop, row, batches

    def _drop_unknown(self) -> None:
        if row := self._close_unknown()[1]:
            self.timeline.top.own += sum(row.phases)

    def _decide(self, stream: str) -> None:
        """Makes this stream's pass the current one, and gives it the unknown step."""
        begun, row, batches = self._close_unknown()
        if stream == EVAL:
            self._pause_training()
            self._eval = loop = self._open(EVAL, begun)
            loop.has_gradients = torch.is_grad_enabled() and not begun.seen.calls
        else:
            if self._eval and self._eval.seen.calls and any(self._eval.seen.models.values()):
                begun.sources, begun.seen, self._eval.seen = self._eval.sources, self._eval.seen, _Seen()
            self._close_eval()
            if self._is_new_epoch(begun):
                self._close_train()
            self._train = loop = self._train or self._open(TRAIN, _Loop(sources=begun.sources[:]))
            kept = [source for source in loop.sources[1:] if not source.is_used_up]
            loop.sources = list(dict.fromkeys([*loop.sources[:1], *kept, *begun.sources]))
            loop.seen.has_batch = loop.seen.has_batch or begun.seen.has_batch
            loop.seen.calls += begun.seen.calls
            loop.seen.models |= begun.seen.models
            loop.seen.is_counted = loop.seen.is_counted or begun.seen.is_counted
        assert loop.pass_
        if row and (step := loop.pass_.step):
            step.phases[:] = map(add, step.phases, row.phases)
        self._begin_step(row)
        for batch in batches:
            self.got_batch(batch)

    def _is_new_epoch(self, begun: _Loop) -> bool:
        loop = self._train
        if not (loop and loop.pass_ and loop.sources and begun.sources):
            return False
        return begun.is_fresh and (loop.sources[0].is_used_up or loop.pass_.step is None)

    def _open(self, stream: str, loop: _Loop) -> _Loop:
        source = loop.sources[0] if loop.sources else Source()
        loop.pass_ = self.new_pass(
            stream,
            None,
            length=source.length,
            facts=source.facts,
            first_step=self.steps_so_far(stream),
            is_main=stream == TRAIN or self._train is None,
        )
        return loop
