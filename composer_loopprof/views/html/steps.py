"""The steps that a stream's tables and findings name, each with its timeline."""

from functools import cache
from typing import Any

import numpy as np

from ...analysis.report import SlowStepRow
from ...analysis.streams import Stream
from ...phases import PHASES
from .timelines import step_timeline

# Each pass of an evaluator has a step of each number. This many of the slowest are searched for a call.
_NAMESAKES = 50


class NamedSteps:
    """Finds the rows behind steps' numbers. `timelines` collects what the page needs to open them."""

    def __init__(self, stream: Stream) -> None:
        self.timelines: dict[int, dict[str, Any]] = {}
        self._stream = stream
        self._numbered = cache(lambda step: np.flatnonzero(stream.numbers == step))

    def entry(self, row: int) -> dict[str, Any]:
        stream = self._stream
        return {
            "step": stream.numbers[row],
            "epoch": stream.epochs[row],
            "seconds": stream.seconds[row],
            "is_between": not stream.is_step[row],
            "timeline": step_timeline(stream, row),
        }

    def slowest(self, slow: SlowStepRow) -> dict[str, Any]:
        """Gives one of the report's slowest steps with its timeline."""
        rows = self._numbered(slow["step"])
        row = rows[np.abs(self._stream.seconds[rows] - slow["seconds"]).argmin()]
        return {**slow, "timeline": step_timeline(self._stream, row)}

    def of_phase(self, phase: str, step: int | None) -> int | None:
        """Gives the key of the step of that number in which the phase took longest."""
        rows = self._numbered(step)
        rows = rows[self._stream.is_step[rows]]
        return self._keep(rows, self._stream.paced[rows, PHASES.index(phase)])

    def of_call(self, name: str, event: str, step: int | None) -> int | None:
        """Gives the key of the step of that number, or of the time beside it, with the longest such call."""
        stream, rows = self._stream, self._numbered(step)
        rows = rows[np.argsort(-stream.seconds[rows])[:_NAMESAKES]]
        labels = [at for at, one in enumerate(stream.record.labels) if (one.name, one.event) == (name, event)]
        return self._keep(rows, np.sum([stream.seconds_in(label, rows) for label in labels], axis=0))

    def _keep(self, rows: np.ndarray, seconds: np.ndarray) -> int | None:
        if not len(rows):
            return None
        row = int(rows[seconds.argmax()])
        if row not in self.timelines:
            self.timelines[row] = self.entry(row)
        return row
