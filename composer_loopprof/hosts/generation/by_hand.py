"""A model's own method `generate`, as nanoGPT has. Nothing goes on its class, so only its calls can tell."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch

from ...store.schema import BY_HAND, GENERATED_TOKENS, RECOMPUTED_SHARE
from ..phases.call_frames import FrameId, when_freed
from ..phases.global_patches import GlobalPatches
from ..phases.models import Method
from .stream import GenerateStream, Generation


class OwnGenerate:
    """Is told of each outermost call of a module. `has_ended` is called after each generation.

    The module that is given token ids most often is the decoder, and each call of it makes a token a row.
    """

    def __init__(self, patches: GlobalPatches, has_ended: Callable[[], None]) -> None:
        self._patches, self._has_ended = patches, has_ended
        self.running: Generation | None = None
        self._frame = FrameId(0, 0)
        self._shapes: defaultdict[int, list[torch.Size]] = defaultdict(list)  # of the ids, by module

    def begins(self, stream: GenerateStream | None, methods: list[Method], module: Any, args: Any) -> bool:
        """Begins a generation if this is the first call of one, and tells whether it is."""
        found = [method for method in methods if method.frame.f_code.co_name == "generate"]
        if not (found and stream and _are_ids(args)) or torch.is_grad_enabled():
            return False
        owner, frame = found[-1]
        self.running = generation = stream.begin(owner)
        if generation:
            self._frame, self._shapes = FrameId.of(frame), defaultdict(list)
            when_freed(frame, partial(self._patches.tell, self._end, generation))
        return self.goes_on(module, args)

    def goes_on(self, module: Any, args: Any) -> bool:
        """Counts a call for the running generation, and tells whether it belongs to one."""
        self.end_if_raised()
        if self.running and _are_ids(args):
            shapes = self._shapes[id(module)]
            shapes.append(args[0].shape)
            if len(shapes) == 2:
                self.running.has_first_token()
        return self.running is not None

    def end_if_raised(self) -> None:
        """Ends a generation whose frame has not been freed, because a traceback holds it."""
        if self.running and not self._frame.is_on_stack(sys._getframe()):
            self._end(self.running)

    def _end(self, generation: Generation) -> None:
        if generation is not self.running or self._patches.thread != get_ident():
            return
        self.running = None
        count, shapes = generation.end(is_complete=True), max(self._shapes.values(), key=len)
        count({BY_HAND: 1})
        if len(shapes) > 1 and len({rows for rows, _ in shapes}) == 1:  # or else the batch may come second
            rows, lengths = shapes[0][0], [length for _, length in shapes[1:]]
            count({"samples": rows, GENERATED_TOKENS: rows * len(shapes)})
            if min(lengths) > 1:
                count({RECOMPUTED_SHARE: 1 - len(lengths) / sum(lengths)})
        self._has_ended()


def _are_ids(args: Any) -> bool:
    ids = args[0] if args else None
    return isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.dtype in (torch.int64, torch.int32)
