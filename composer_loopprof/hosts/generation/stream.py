"""Recording a call of `generate`: its step, its prefill and decoding, and the tokens that it made."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ...phases import DECODING, GENERATE, PREFILL, ROLLOUT
from ...record import clock
from ...record.labels import PHASE
from ...record.timeline import Span
from ...store.schema import GENERATED_TOKENS, IN_TRAINING, WAITING_SLOTS

if TYPE_CHECKING:
    from ..base.adapter import Adapter

DEFINITION = "A step is a call of generate()."
_NOT_ARRIVED = -1

Count = Callable[[dict[str, float]], None]


class GenerateStream:
    """Lives for one call of the user's. Each generation is a pass of one step, inside whatever is open."""

    def __init__(self, adapter: "Adapter") -> None:
        self.adapter = adapter
        # For each batch whose count is on its way from the GPU: where it goes, the count, and all slots.
        self._awaited: deque[tuple[Count, torch.Tensor, int]] = deque()

    def begin(self, model: torch.nn.Module) -> "Generation | None":
        """Begins a step, unless one is running: a model may ask a smaller one for drafts."""
        recording = self.adapter.recording
        if not recording or not self.adapter.is_recording or recording.is_in_pass(GENERATE):
            return None
        if GENERATE not in recording.step_definitions:
            recording.define_step(GENERATE, DEFINITION)
        self.adapter.announce_generation(model)
        return Generation(self.adapter)

    def count_slots(self, count: Count, slots: int, has_ended: torch.Tensor) -> None:
        """Divides a batch's slots into its tokens and those that only wait, without waiting for a GPU.

        Args:
            count: Takes the quantities.
            slots: The answers times the longest one's length.
            has_ended: Answers by positions. An answer ends with its first true entry.
        """
        if has_ended.is_cpu or has_ended.is_cuda:  # on other devices, a copy waits
            # The copy lands in pinned memory when the GPU gets to it, so the value itself tells that it has.
            waiting = torch.full((), _NOT_ARRIVED, device="cpu", pin_memory=has_ended.is_cuda)
            waiting.copy_((has_ended[:, :-1].cumsum(1) > 0).sum(), non_blocking=True)
            self._awaited.append((count, waiting, slots))
        self.write_arrived()

    def write_arrived(self) -> None:
        while self._awaited and (waiting := int(self._awaited[0][1])) != _NOT_ARRIVED:
            count, _, slots = self._awaited.popleft()
            count({GENERATED_TOKENS: slots - waiting, WAITING_SLOTS: waiting})


class Generation:
    """A running call. All of it is `forward`, and two markers divide it at its first token."""

    def __init__(self, adapter: "Adapter") -> None:
        assert adapter.recording
        self._adapter, self._recording = adapter, adapter.recording
        self._outer_row = adapter.timeline.row  # which is no pass's while time is held
        self._outer_batch = self._recording.batch
        outer, is_in_callback = self._recording.current, adapter.timeline.top.label.kind == "callback"
        is_in_training = outer.name in ("train", ROLLOUT) and outer.step is not None and not is_in_callback
        self._pass = adapter.new_pass(GENERATE, None, first_step=adapter.steps_so_far(GENERATE))
        self._recording.begin_step(self._pass)
        if is_in_training:
            self._recording.count(IN_TRAINING, 1)
        self._span = adapter.timeline.enter(PHASE["forward"])
        self._first_token_at: int | None = None

    def has_first_token(self) -> None:
        self._first_token_at = self._first_token_at or clock.now()

    def end(self, is_complete: bool) -> Count:
        """Ends the step, and returns the function that takes what it has worked on."""
        adapter, recording, span = self._adapter, self._recording, self._span
        if not adapter.is_recording or (row := self._pass.step) is None:
            return lambda _: None
        adapter.timeline.leave(span)
        if (first := self._first_token_at) is not None:
            for name, start, end in ((PREFILL, span.start, first), (DECODING, first, span.end)):
                row.add(Span(adapter.labels.get("marker", name), start, own=end - start, end=end))
        count = recording.counter_of_next_row()
        recording.close_pass(self._pass, is_complete=is_complete)
        adapter.timeline.row, recording.batch = self._outer_row, self._outer_batch
        adapter.generation_ends(is_complete)
        return count
