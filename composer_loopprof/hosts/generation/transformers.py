"""Transformers' `generate`, which all its models inherit from one class."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from ...store.schema import RECOMPUTED_SHARE, STATIC_CACHE
from ..base.patching import argument
from ..phases.global_patches import GlobalPatches, OnReturn
from .stream import Count, GenerateStream, Generation


@dataclass(eq=False)
class _Call:
    """What has been seen of the outermost running call."""

    stream: GenerateStream
    generation: Generation
    depth: int = 0  # of the calls inside it
    config: Any = None
    prompt_length: int = 0
    turns: int = 0  # of the loop that decodes
    # For each token, which answers the stopping criteria take to be complete. They stay on their device.
    verdicts: list[torch.Tensor] = field(default_factory=list)


class TransformersGenerate:
    """Reports each call to the stream that `find_stream` gives, until the patches close.

    `is_running` is told when a call that is reported begins and ends.
    """

    def __init__(
        self,
        patches: GlobalPatches,
        find_stream: Callable[[], GenerateStream | None],
        is_running: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self._patches, self._find_stream, self._is_running = patches, find_stream, is_running
        self._call: _Call | None = None

    def start(self) -> None:
        self._patches.after_import("transformers.generation.utils", self._patch)

    def _patch(self, module: ModuleType) -> None:
        patch, mixin = self._patches.patch, module.GenerationMixin
        patch(mixin, "generate", self._starts)
        patch(mixin, "_get_logits_processor", self._is_configured)
        patch(mixin, "_has_unfinished_sequences", lambda *_: self._turn_begins)
        patch(module.StoppingCriteriaList, "__call__", lambda *_: self._got_verdict)

    def _starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        if call := self._call:
            call.depth += 1
        elif (stream := self._find_stream()) and (begun := stream.begin(argument(args, kwargs, 0, "self"))):
            self._call = _Call(stream, begun)
            self._is_running(True)
        return self._ends if self._call else None

    def _is_configured(self, args: Any, kwargs: Any) -> None:
        """Reads the settings at a point where the arguments and the model's defaults have been merged."""
        if (call := self._call) and call.config is None:
            call.config = argument(args, kwargs, 1, "generation_config")
            call.prompt_length = argument(args, kwargs, 2, "input_ids_seq_length")

    def _turn_begins(self, _: Any) -> None:
        # To decide on a second turn, the loop has waited for the first token. So the host's clock holds.
        if (call := self._call) and not call.depth:
            call.turns += 1
            if call.turns == 2:
                call.generation.has_first_token()

    def _got_verdict(self, is_done: Any) -> None:
        if (call := self._call) and not call.depth and isinstance(is_done, torch.Tensor):
            call.verdicts.append(is_done)

    def _ends(self, result: Any) -> None:
        call = self._call
        assert call
        if call.depth:
            call.depth -= 1
            return
        self._call = None
        count = call.generation.end(is_complete=not isinstance(result, BaseException))
        self._is_running(False)
        sequences = getattr(result, "sequences", result)
        if call.config is not None and isinstance(sequences, torch.Tensor) and sequences.ndim == 2:
            _count_answers(call, sequences[:, call.prompt_length :], count)


def _count_answers(call: _Call, answers: torch.Tensor, count: Count) -> None:
    config, (rows, length) = call.config, answers.shape
    if not answers.numel():
        return
    count({"samples": rows})
    if config.use_cache is False:
        count({RECOMPUTED_SHARE: _recomputed_share(call.prompt_length, length)})
    if config.cache_implementation == "static":
        count({STATIC_CACHE: 1})
    # With beams or drafts, the criteria judge candidates, and only the answers show where they end.
    if config.num_beams in (None, 1) and len(call.verdicts) == call.turns - 1 >= length:
        has_ended = torch.stack(call.verdicts[:length], dim=1)
    elif (ends := config._eos_token_tensor) is not None:
        has_ended = (answers[..., None] == ends).any(-1)
    else:
        has_ended = torch.zeros(rows, length, device="cpu")
    call.stream.count_slots(count, rows * length, has_ended)


def _recomputed_share(prompt_length: int, length: int) -> float:
    """Gives the share of the positions in decoding that a cache would spare. Each turn needs only one."""
    return 1 - 1 / (prompt_length + length / 2) if length > 1 else 0.0
