"""Notices the steps of Gymnasium's environments, since a script that acts at random calls no model."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..hosts.phases.global_patches import Switch

if TYPE_CHECKING:
    from .loops import LoopWatcher

# By module, the classes through which all steps pass: `gymnasium.make` wraps each environment.
CLASSES = {
    "gymnasium.core": "Wrapper",
    "gymnasium.vector.async_vector_env": "AsyncVectorEnv",
    "gym.core": "Wrapper",
}


class Environments:
    """The part of a `LoopWatcher` that tells its finder of a step outside a rollout. In one, it is off."""

    def __init__(self, watcher: "LoopWatcher") -> None:
        self._watcher = watcher
        self._switches: list[Switch] = []

    def watch(self, module: ModuleType) -> None:
        kind = getattr(module, CLASSES[module.__name__])
        self._switches.append(self._watcher.patches.patch(kind, "step", self._step_starts))

    def switch(self, is_on: bool) -> None:
        for switch in self._switches:
            switch(is_on and self._watcher.patches.thread is not None)

    def _step_starts(self, args: Any, kwargs: Any) -> None:
        watcher = self._watcher
        if watcher.call or watcher.opaque_spans or not watcher.models.optimizers():
            return
        # A forked child that only steps environments for its parent has no loop.
        if steps := watcher.recording_loop() if watcher.is_forked else watcher.started_loop():
            steps.environment_steps()
