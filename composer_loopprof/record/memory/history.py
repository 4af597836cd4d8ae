"""torch's history of allocations, which gives each block its Python stack. It costs up to 13% of a step."""

from contextlib import ExitStack
from typing import Any

import torch

from .torch_calls import before_calls

# About two steps of a large model. A snapshot of so many takes under a tenth of a second.
MOST_EVENTS = 40_000
_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")


class History:
    """There is one history for a device, so ours ends for good once the job has one of its own."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._is_on = self._is_switching = False
        self._is_ours = torch.cuda.get_allocator_backend() == "native"  # no other keeps one

    def watch_job(self, stack: ExitStack) -> None:
        """Gives way to the job from now on, and turns our history off when the stack closes."""
        with torch.cuda.device(self.device):
            self._is_ours = self._is_ours and not torch._C._cuda_isHistoryEnabled()
        for name in _SWITCHES:
            before_calls(stack, name, self._give_way)
        stack.callback(self.switch, False)

    def _give_way(self) -> None:
        if not self._is_switching:
            self.switch(False)  # which also empties it
            self._is_ours = False

    def switch(self, is_on: bool) -> None:
        if not self._is_ours or is_on == self._is_on:
            return
        self._is_on, self._is_switching = is_on, True
        try:
            with torch.cuda.device(self.device):
                torch.cuda.memory._record_memory_history(
                    "all" if is_on else None, context="alloc", stacks="python", max_entries=MOST_EVENTS
                )
        finally:
            self._is_switching = False

    def snapshot(self) -> Any:
        """Gives None for a job with a history of its own, whose C++ stacks may take minutes to read."""
        return torch.cuda.memory._snapshot() if self._is_ours else None
