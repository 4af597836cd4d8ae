"""Telling a rollout from an evaluation, and from a training step's own work without gradients.

All three call a model, and only later use shows which it was. A stream is needed at once, so this goes by
what the code does next.
"""

from enum import Enum, auto
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from ..hosts.phases.models import Model
from .functions import Function, Sign, names_an_evaluation, words_in
from .places import Place

DEFINITION = (
    "A step is one rollout: the work up to the next training step, which is assumed to feed that. `forward` "
    "is the model, and `other` the rest, such as the environment and the rewards. If it is an evaluation, "
    "run it in a function with `eval` or `test` in its name."
)
_ROLLOUT_WORDS = {
    "rollout",
    "rollouts",
    "experience",
    "experiences",
    "trajectory",
    "trajectories",
    "selfplay",
}

# These count only in the loop that calls the model.
_WEAK_SIGNS = (Sign.TRANSITION, Sign.ACTION, Sign.DRAW, Sign.OUTCOME)


class Purpose(Enum):
    ROLLOUT = auto()
    EVALUATION = auto()
    TRAINING = auto()  # a backward pass follows in the same iteration, as after a target network's call
    UNKNOWN = auto()


class _Reading(NamedTuple):
    """What the code around a place shows."""

    signs: frozenset[Sign]  # those before the next backward pass
    leads_to_backward: bool
    trains_afterwards: bool  # the next backward pass lies behind the call's loop
    has_outcome: bool  # its loop takes what comes of a move, whatever the environment's name
    is_named_evaluation: bool
    is_named_rollout: bool


@lru_cache(1_000)
def _read(place: Place) -> _Reading:
    ahead = place.signs_ahead
    before = list(takewhile(lambda found: found[0] is not Sign.BACKWARD, ahead))
    training = ahead[len(before)][1] if len(before) < len(ahead) else None
    # The functions that hold a loop of calls. One that also trains may have any name, as in a sweep.
    callers = reversed(place.calls[: len(place.loops[0].callers) + 1] if place.loops else ())
    functions = takewhile(
        lambda one: all(sign is not Sign.BACKWARD for _, sign in one.signs), (one.function for one in callers)
    )
    names = [function.code.co_name for function in functions]
    signs = frozenset(sign for sign, loop in before if sign not in _WEAK_SIGNS or loop == place.loops[0])
    # An autoencoder also draws and then unpacks its losses, but has its backward pass in the same loop.
    trains_afterwards = training is not None and not place.loops[0].holds(training)
    return _Reading(
        signs,
        training is not None and training == place.loops[0],
        trains_afterwards,
        Sign.TRANSITION in signs or (Sign.OUTCOME in signs and trains_afterwards),
        any(map(names_an_evaluation, names)),
        any(words_in(name) & _ROLLOUT_WORDS for name in names),
    )


class Rollouts:
    """Judges the calls of a script that has an optimizer."""

    def __init__(self) -> None:
        self.training: Place | None = None  # that of a recent backward pass
        self._loops: set[tuple[Function, range]] = set()  # those that were found to be rollouts
        self._episodes: set[tuple[Function, range]] = set()  # the loops that step an environment

    def purpose(self, place: Place, model: Model | None, has_gradients: bool, has_batch: bool) -> Purpose:
        """Tells what a call is for. With no model, it is an environment's step."""
        reading = _read(place)
        signs = reading.signs
        steps_an_environment = self._is_in_episode(place, reading, has_batch)
        # A training step may call a function such as `evaluate_actions`, but has gradients and does not act.
        may_evaluate = not has_gradients or steps_an_environment
        if (reading.is_named_evaluation and may_evaluate) or Sign.EVALUATION in signs:
            return Purpose.EVALUATION
        # REINFORCE acts with gradients on, and so do many scripts that never use them.
        acts = model is None or steps_an_environment
        if model and not has_gradients:
            may_sample = not has_batch and not reading.leads_to_backward
            acts = (
                acts
                or any(loop.in_code in self._loops for loop in place.loops[:1])
                or (Sign.REWARD in signs and model.is_trained)
                or (Sign.TRANSITION in signs and not has_batch)
                or (may_sample and (Sign.ACTION in signs or reading.is_named_rollout))
            )
        if acts:
            return Purpose.ROLLOUT if self._may_feed_training(place) else Purpose.EVALUATION
        return Purpose.TRAINING if reading.leads_to_backward else Purpose.UNKNOWN

    def _is_in_episode(self, place: Place, reading: _Reading, has_batch: bool) -> bool:
        """Tells whether a call chooses an environment's next move, or belongs to that as a critic's does."""
        if not place.loops:
            return False
        loop, chooses = place.loops[0].in_code, bool(reading.signs & {Sign.DRAW, Sign.ACTION})
        if Sign.ENVIRONMENT in reading.signs or (chooses and reading.has_outcome and not has_batch):
            self._episodes.add(loop)
            return True
        return loop in self._episodes and (reading.has_outcome or reading.trains_afterwards)

    def _may_feed_training(self, place: Place) -> bool:
        """Tells an episode in the training loop, or ahead of one, from a last episode behind it."""
        if self.training is None or any(sign is Sign.BACKWARD for sign, _ in place.signs_ahead):
            return True
        around = {loop.in_code for loop in self.training.loops}
        return any(loop.in_code in around for loop in place.loops)

    def is_repeated_rollout(self, place: Place, model: Model) -> bool:
        """Judges a loop of calls without gradients or a loader, of which the code shows nothing.

        It is a rollout if it lies in a larger loop, comes before any training, and leaves the model in
        training mode.
        """
        if is_rollout := self.training is None and len(place.loops) > 1 and not model.is_in_eval_mode:
            self._loops.add(place.loops[0].in_code)
        return is_rollout
