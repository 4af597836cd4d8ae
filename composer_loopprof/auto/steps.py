"""Finds the passes and steps of a loop, from what torch is asked to do.

A training step ends with an optimizer's update, and the next begins at once. If no update follows, as at an
epoch's end, that one counts as time between steps. An evaluation's step is a batch, or a call of the model.
Nothing says which of the two a new loader is for, so its first step waits until the script shows it.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..calls import calls_left_by, cause_of, is_clean_exit
from ..hosts.base.adapter import DATA
from ..hosts.phases.loop import Loop
from ..hosts.phases.models import Model, Models
from ..hosts.phases.watcher import FORWARD
from ..phases import ROLLOUT
from ..record.batches import sizes_of, sizes_of_input
from ..record.errors import is_raised_in
from ..record.passes import MAX_BATCHES_PER_STEP
from .answers import is_trained_on
from .endings import UNKNOWN_STATUS
from .passes import EVAL, TRAIN, Iteration, LoopPasses, StepSoFar
from .places import Place, Places
from .rollouts import Purpose, Rollouts
from .rounds import Rounds

_BY_ITERATION = (
    "A step is one iteration of the loop at {}, since its optimizers do not each update once. To count "
    "steps in another way, mark them with profiler.step()."
)


class StepFinder(LoopPasses, Loop):
    """Is told of each fetch, call of a model, backward pass and update, on the training thread."""

    def __init__(self, profiler: Any, models: Models, found: Callable[[], None]) -> None:
        super().__init__(profiler, models, found)
        self._places, self._rounds, self._rollouts = Places(), Rounds(models), Rollouts()
        self.has_run_backward = False
        self._has_new_work = False  # since the latest update
        self._optimizers = 0  # how many there were when a backward pass or a model's call last began
        self._other_at_update = 0  # the open step's time in no phase, up to its latest update
        self._goes_by_iteration = False
        self._has_evaluated = False  # since the latest backward pass, after which training may move elsewhere

    def finish(self, error: BaseException | None) -> None:
        """Ends the call. It fails only for an exception or an exit that the loop did not outlast."""
        if error is not None and not self._has_left_evaluation(error) and self._has_outlasted(error):
            is_error = not is_clean_exit(error) and getattr(error, "code", None) is not UNKNOWN_STATUS
            self.recorder.later_error, error = error if is_error else None, None
        if self.is_recording:
            if error is not None:
                self.timeline.note_error(error, is_shown_again=False)
            if self._unknown and self._unknown.seen.calls and error is None:
                self._decide(EVAL)
            self._drop_unknown()
            if error is None:
                self._close_eval()
                self._close_rollout()
                self._end_last_iteration()
                self._close_train()
        self._train = self._eval = self._rollout = None
        self._rounds, self._rollouts = Rounds(self._models), Rollouts()
        self._is_step_done = self.has_run_backward = False
        self.stack.__exit__(None if error is None else type(error), error, None)

    def _has_left_evaluation(self, error: BaseException) -> bool:
        """Tells whether an evaluation's model raised it. That may be before any of its steps has ended."""
        loop = self._loop if self.is_recording else None
        models = list(loop.seen.models) if loop else []
        if not any(is_raised_in(error, model.module()) for model in models):
            return False
        if loop is self._unknown and all(model.is_trained and model.is_in_eval_mode for model in models):
            self._decide(EVAL)  # it lacks `no_grad`, so only a backward pass could have shown otherwise
            self.timeline.enter(FORWARD)
        return self._loop is self._eval

    def _has_outlasted(self, error: BaseException) -> bool:
        calls = calls_left_by(cause_of(error))
        if self._loop_lines.hold(calls):
            return False
        if getattr(error, "code", None) is UNKNOWN_STATUS and self._loop_lines.lead_to(calls[0]):
            return bool((loop := self._loop) and loop.iterations and loop.iterations[0].is_used_up)
        has_looped = self.has_trained or (bool(self.definitions) and not self._models.optimizers())
        return has_looped or is_clean_exit(error)

    def optimizer_is_built(self) -> None:
        """Leaves the time so far to the start-up, if the script has only looked at a loader."""
        unknown = self._unknown
        is_in_loop = unknown and (unknown.seen.calls or not all(one.is_over for one in unknown.iterations))
        if not self.job_info.latest_passes and not is_in_loop:
            self._close_unknown()
            self.timeline.settle()
            self.timeline.top.own = 0

    # Loaders

    def loader_starts(self) -> None:
        if unknown := self._unknown:
            if unknown.seen.calls:
                self._decide(EVAL)
            elif unknown.seen.has_batch:  # it was only looked at
                self._drop_unknown()
        self._work_starts()
        self._end_iteration()
        self._open_unknown()

    def fetch_starts(self, iteration: Iteration) -> None:
        if (unknown := self._unknown) and unknown.seen.calls and iteration in unknown.iterations:
            self._decide(EVAL)
        self._work_starts(is_fetch=True)
        if self._train and iteration in self._train.iterations:
            self._close_rollout()
        loop = self._loop
        if loop and loop is self._eval and self._train and iteration in self._train.iterations:
            if torch.is_grad_enabled():
                self._close_eval()
            elif iteration not in loop.iterations:
                loop.iterations.append(iteration)
        elif loop is None or iteration not in loop.iterations:
            loop = self._open_unknown()
            loop.iterations.append(iteration)
            loop.is_fresh = loop.is_fresh or not iteration.batches
        if self._eval and not self._unknown and self._eval.seen.calls:
            self._end_eval_step()
        self._begin_step()

    def fetch_ends(self, iteration: Iteration, batch: Any) -> None:
        iteration.batches += 1
        if loop := self._loop:
            loop.seen.has_batch = True
            earlier, iteration.latest = iteration.latest, sizes_of(batch)
            self._count(earlier if iteration.reads_ahead else iteration.latest)

    def fetch_was_missed(self, iteration: Iteration, sizes: dict[str, float], nanoseconds: int) -> None:
        """Takes the fetch that came just before the recording began."""
        loop = self._open_unknown()
        loop.iterations.append(iteration)
        loop.is_fresh = loop.seen.has_batch = True
        self._unknown_batches.append(sizes)
        span = self.timeline.enter(DATA)
        span.own += nanoseconds
        self.timeline.leave(span)

    def loader_ends(self, iteration: Iteration) -> None:
        if iteration.reads_ahead and not iteration.is_used_up:
            self._count(iteration.latest)
        iteration.is_used_up = True
        loop = self._loop
        if loop is self._unknown and loop and not loop.seen.calls and iteration.batches != 1:
            self._drop_unknown()  # no model has seen its batches
        elif loop and loop is self._eval and loop.pass_ and iteration.batches <= loop.pass_.steps:
            self._close_eval()  # otherwise a prefetcher still holds a batch

    # Models

    def call_starts(self, model: Model, inputs: Any) -> None:
        has_gradients, loop = torch.is_grad_enabled(), self._loop
        # A batch and gradients, or an evaluation's loader, leave no doubt, and most steps have one of them.
        is_plain = loop and (loop.seen.has_batch if has_gradients else loop is self._eval and loop.iterations)
        self._optimizers = len(self._models.optimizers())
        place = self._places.here() if self._optimizers > 1 or (self._optimizers and not is_plain) else None
        self._work_starts(model, place=place)
        purpose = self._purpose_of(place, model, has_gradients) if place and not is_plain else Purpose.UNKNOWN
        if purpose is Purpose.ROLLOUT:
            self._go_on_with_rollout()
            return
        self._close_rollout()
        stream = self._stream_of(model, has_gradients, purpose, place)
        if stream != TRAIN:
            self._end_iteration()
        if stream is None:
            self._open_unknown().seen.places.update([place] if place else [])
        elif self._loop is None or self._loop is not (self._train if stream == TRAIN else self._eval):
            self._decide(stream)
        loop = self._loop
        assert loop
        if loop is self._eval and not loop.iterations and next(iter(loop.seen.models), None) is model:
            self._end_eval_step()
        self._begin_step()
        seen, self._has_new_work = loop.seen, True
        seen.calls += 1
        seen.models[model] = seen.models.get(model, False) or has_gradients
        if not loop.iterations and not seen.is_counted and inputs is not None:
            seen.is_counted = True
            self._count(sizes_of_input(inputs))

    def got_samples(self, count: int) -> None:
        if self.recording and (loop := self._loop) and loop.pass_ and not loop.iterations:
            self.recording.count_sizes({"samples": count})

    def environment_steps(self) -> None:
        """Begins a rollout in which the script acts at random, and so calls no model."""
        if self._loop is self._train:
            self._work_starts(place=(place := self._places.here()))
            if self._rollouts.purpose(place, None, False, False) is Purpose.ROLLOUT:
                self._go_on_with_rollout()

    def generation_starts(self, model: Any) -> None:
        """Begins a rollout if the answers are rewarded or trained on, so that it has the reward's lines."""
        super().generation_starts(model)
        if self._models.optimizers() and not (self._eval and self._eval.iterations):
            self._work_starts(place=(place := self._places.here()))
            purpose = self._purpose_of(place, Model(is_trained=True), False)
            if purpose is Purpose.ROLLOUT or (purpose is not Purpose.EVALUATION and is_trained_on(place)):
                self._go_on_with_rollout()

    def _purpose_of(self, place: Place, model: Model, has_gradients: bool) -> Purpose:
        loop = self._loop
        purpose = self._rollouts.purpose(place, model, has_gradients, bool(loop and loop.seen.has_batch))
        self._has_evaluated = self._has_evaluated or purpose is Purpose.EVALUATION
        if purpose is not Purpose.UNKNOWN or has_gradients:
            return purpose
        is_repeated = loop is not None and not loop.iterations and place in loop.seen.places
        if self._rollout or (is_repeated and self._rollouts.is_repeated_rollout(place, model)):
            return Purpose.ROLLOUT
        return purpose

    def _go_on_with_rollout(self) -> None:
        if not self._rollout:
            self._end_iteration()
            self._open_rollout()

    def _stream_of(
        self, model: Model, has_gradients: bool, purpose: Purpose, place: Place | None
    ) -> str | None:
        """Tells what a call of the model is for; None if only what follows can tell."""
        loop, is_in_eval_mode = self._loop, model.is_in_eval_mode
        seen = loop.seen if loop else StepSoFar()
        is_evaluating = loop is not None and loop is self._eval
        if purpose is Purpose.TRAINING and ROLLOUT in self.definitions:
            return TRAIN  # such as a target network
        if loop and is_evaluating and (seen.has_batch or not has_gradients):
            is_teacher = model.is_in_training and not model.is_trained and not (loop.iterations or seen.calls)
            return None if is_teacher else EVAL
        if has_gradients and not is_in_eval_mode and (self.has_trained or self._models.optimizers()):
            return EVAL if purpose is Purpose.EVALUATION else TRAIN
        if not has_gradients and is_in_eval_mode and model.is_trained and model.module():
            return EVAL
        if loop is self._unknown and loop:
            # Two lines may call one teacher, as with two views of a batch.
            is_repeated = place in seen.places if place and place.loops else model in seen.models
            return EVAL if is_repeated and not loop.iterations else None
        if loop is None or is_evaluating:
            return EVAL if loop and loop.has_gradients else None
        if seen.updates and purpose is Purpose.EVALUATION:
            return None
        if has_gradients or seen.has_batch or seen.calls or seen.backwards:
            return TRAIN
        # A step may begin with a teacher, or with a GAN's generator.
        is_helper = model.is_in_training and self._models.trained() != [model]
        return TRAIN if is_helper and purpose is not Purpose.EVALUATION else None

    def back_in_script(self) -> None:
        loop = self._loop
        if loop and loop is self._eval and loop.seen.calls == loop.calls_per_step:
            # With more to come from a loader, the next fetch ends the step.
            if all(iteration.is_used_up for iteration in loop.iterations):
                self._end_eval_step()
                self._begin_step()
        elif self._is_step_done:
            self._end_train_step()

    def checkpoint_starts(self) -> bool:
        """Tells whether what is saved now is a training's checkpoint."""
        # Behind a loader that reads ahead, or after a `break`, no last fetch has ended the evaluation.
        if self._eval and self._train and all(iteration.is_over for iteration in self._eval.iterations):
            self._close_eval()
        return self._loop is not None and self._loop in (self._train, self._rollout)

    # Backward passes and updates

    def backward_starts(self) -> None:
        if self._is_step_done:  # the script has not been seen back in its own code
            self._end_train_step()
        self._optimizers = len(self._models.optimizers())
        self._work_starts()
        loop = self._go_on_training()
        seen, self._has_new_work, self.has_run_backward = loop.seen, True, True
        if self._rollouts.training is None or self._has_evaluated:
            self._rollouts.training, self._has_evaluated = self._places.here(), False
        seen.backwards += 1
        seen.is_counted = False
        for model, has_gradients in seen.models.items():
            model.is_in_training = True
            model.is_trained = model.is_trained or (has_gradients and (model.size > 0 or not model.module()))

    def backward_ends(self) -> None:
        if loop := self._train:
            # The script may update the weights by hand.
            self._is_step_done = not self._optimizers or loop.seen.backwards >= MAX_BATCHES_PER_STEP

    def update_starts(self, optimizer: Any) -> None:
        if self._is_step_done and not self.has_run_backward:
            self._end_train_step()
        self._go_on_training()

    def update_ends(self, optimizer: Any) -> None:
        loop = self._go_on_training()
        seen, has_new_work, self._has_new_work = loop.seen, self._has_new_work, False
        if not seen.updates:
            self._models.add_optimizer(optimizer)  # a copy has skipped its constructor
            self._optimizers = len(self._models.optimizers())
            if self.has_run_backward and not seen.has_work:
                return  # a further part of the step that has ended, such as another parameter group's
        if self._optimizers > 1 and seen.updates and not has_new_work and self.has_run_backward:
            self._rounds.updated_too(optimizer)
        elif self._optimizers > 1:
            place = self._places.here()
            if not has_new_work and id(optimizer) in seen.updates and self._rounds.comes_round(place):
                self._end_train_step()  # nothing but updates shows this loop's iterations
            is_late = has_new_work and self._rounds.is_in_round and not loop.seen.updates
            self._rounds.updated(optimizer, place)
            if is_late:  # its iteration has been counted. From now on, a step waits for this update.
                return
        loop.seen.updates.add(id(optimizer))
        is_whole = len(loop.seen.updates) >= self._optimizers
        self._is_step_done = is_whole and not (self._optimizers > 1 and self._rounds.may_go_on)
        if loop.pass_ and loop.pass_.step_span:
            self._other_at_update = loop.pass_.step_span.own

    # A step that further updates may join stays open until the script is seen to go on to something else.

    def _work_starts(
        self, model: Model | None = None, is_fetch: bool = False, place: Place | None = None
    ) -> None:
        has_several = self._optimizers > 1 or self._rounds.is_in_round
        if has_several and self._rounds.comes_round(place or self._places.here(), model, is_fetch):
            self._end_iteration()

    def _end_iteration(self) -> None:
        if (loop := self._train) and loop is self._loop and loop.seen.updates:
            definition = None
            if not self._goes_by_iteration and self._rounds.loop:
                self._goes_by_iteration = True
                definition = self._describe_training(loop, _BY_ITERATION.format(self._rounds.loop))
            self._end_train_step(definition)

    def _end_last_iteration(self) -> None:
        """Leaves what the script has done since its last update out of that step."""
        pass_ = self._train.pass_ if self._train and self._train.seen.updates else None
        if pass_ and (span := pass_.step_span) and self.recording:
            self.timeline.settle()
            rest, span.own = span.own - self._other_at_update, self._other_at_update
            self._end_iteration()
            self.recording.add_unclaimed_time(rest)
