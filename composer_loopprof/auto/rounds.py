"""Where a step ends in a script with several optimizers: once it has gone round the loop that has them all.

The order of the updates cannot tell. An actor that is updated twice in every second iteration, and a critic
that is updated five times in each, differ only in where the loops are.
"""

from typing import Any, NamedTuple

from ..hosts.phases.models import Model, Models
from .functions import Sign
from .places import Place, ScriptLoop

# An inner loop that has more updates than this is the training loop, whatever else is updated around it.
MOST_UPDATES_IN_STEP = 32


class _Latest(NamedTuple):
    """An optimizer's latest update."""

    number: int  # among those of all optimizers
    loop: ScriptLoop | None  # None if it comes too rarely to mark a step


class Rounds:
    """Is told of the places at which the script works and updates."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._count = 0
        self._latest: dict[int, _Latest] = {}  # by the optimizer's id
        self._work: Place | None = None
        # The models that each place has called in this round.
        self._called: dict[Place, set[Model]] = {}
        # The latest update, until the script has come round, and the loop whose iteration is its step.
        self._update: Place | None = None
        self.loop: ScriptLoop | None = None
        self._is_in_inner_loop = False
        # The updates that have been followed by another in the same iteration.
        self._followed: set[Place] = set()

    @property
    def is_in_round(self) -> bool:
        """Whether an update that comes now is in the same iteration as the latest."""
        return self._update is not None

    @property
    def may_go_on(self) -> bool:
        """Whether another update may follow in this iteration, even if all optimizers have had one."""
        return self._is_in_inner_loop or self._update in self._followed

    def comes_round(self, place: Place, model: Model | None = None, is_fetch: bool = False) -> bool:
        """Notes a fetch, a call or a backward pass, and tells whether it begins a new iteration."""
        self._work = place
        if is_new := self._is_new_iteration(place, model, is_fetch):
            self._update, self._called = None, {}
        if model:
            self._called.setdefault(place, set()).add(model)
        return is_new

    def _is_new_iteration(self, place: Place, model: Model | None, is_fetch: bool) -> bool:
        if self._update is None:
            return False
        if self.loop not in place.loops:
            return True
        if place.is_after(self._update) or not (turned := place.loop_with(self._update)):
            return False
        if turned != self.loop:  # a loop over a loader is a training loop, even inside another
            return is_fetch and turned.function.is_for_loop_at(place.calls[len(turned.callers)].offset)
        if model and model.is_trained and place in self._called and model not in self._called[place]:
            self._update = None  # it is a loop over models, as over an ensemble's, and its next turn
            return False
        return True

    def updated(self, optimizer: Any, place: Place) -> None:
        """Notes an update that has new gradients."""
        if self._update and self._update is not place:
            self._followed.add(self._update)
        self._count += 1
        # Not just the loop around the update, which may be one over the optimizers.
        own = place.loop_with(self._work or place)
        before = self._latest.get(id(optimizer), _Latest(0, None))
        self._latest[id(optimizer)] = _Latest(self._count, own if self._is_recent(before) else None)
        self._update, self.loop = place, own and self._outermost_loop(place, own)
        self._is_in_inner_loop = own != self.loop

    def updated_too(self, optimizer: Any) -> None:
        """Notes an update that shares the latest one's gradients."""
        self._latest[id(optimizer)] = _Latest(self._count, None)

    def _is_recent(self, update: _Latest) -> bool:
        return self._count - update.number <= MOST_UPDATES_IN_STEP

    def _outermost_loop(self, place: Place, own: ScriptLoop) -> ScriptLoop:
        """Returns the outermost loop around the place that has an update in its own body."""
        self._latest = {key: self._latest[key] for key in self._alive() if key in self._latest}
        loops = [update.loop for update in self._latest.values() if self._is_recent(update)]
        if self._count <= MOST_UPDATES_IN_STEP and len(self._latest) < len(self._alive()):
            # Until each optimizer has been seen, only the code ahead shows where it will update.
            loops += [loop for sign, loop in place.signs_ahead if sign is Sign.BACKWARD]
        around = (loop for loop in loops if loop and loop in place.loops)
        return min((own, *around), key=lambda loop: loop.depth)

    def _alive(self) -> list[int]:
        return list(map(id, self._models.optimizers()))
