"""The steps that a stream's tables and findings name, each with its timeline."""

from functools import cache
from typing import Any

import numpy as np

from ...analysis.report import SlowStepRow
from ...analysis.samples import samples_of_row
from ...analysis.sections.hot_lines import hot_lines_of
from ...analysis.streams import Stream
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
            "seconds": stream.times.seconds[row],
            "is_between": not stream.is_step[row],
            **self._contents(row),
        }

    def slowest(self, slow: SlowStepRow) -> dict[str, Any]:
        """Gives one of the report's slowest steps with its timeline."""
        rows = self._numbered(slow["step"])
        row = rows[np.abs(self._stream.times.seconds[rows] - slow["seconds"]).argmin()]
        return {**slow, **self._contents(row)}

    def key_of(self, row: int) -> int:
        """Gives the key under which `timelines` has a row."""
        if row not in self.timelines:
            self.timelines[row] = self.entry(row)
        return row

    def _contents(self, row: int) -> dict[str, Any]:
        lines = hot_lines_of(samples_of_row(self._stream, row))
        return {"lines": lines, "timeline": step_timeline(self._stream, row, lines)}

    def of_step(self, step: int | None) -> int | None:
        """Gives the key of the longest step of that number."""
        rows = self._steps(step)
        return self._keep(rows, self._stream.times.seconds[rows])

    def of_phase(self, phase: str, step: int | None) -> int | None:
        """Gives the key of the step of that number in which the phase took longest."""
        rows = self._steps(step)
        return self._keep(rows, self._stream.times.phase(phase)[rows])

    def of_call(self, name: str, event: str, step: int | None) -> int | None:
        """Gives the key of the step of that number, or of the time beside it, with the longest such call."""
        stream, rows = self._stream, self._numbered(step)
        rows = rows[np.argsort(-stream.times.seconds[rows])[:_NAMESAKES]]
        labels = [at for at, one in enumerate(stream.record.labels) if (one.name, one.event) == (name, event)]
        return self._keep(rows, np.sum([stream.seconds_in(label, rows) for label in labels], axis=0))

    def _steps(self, step: int | None) -> np.ndarray:
        rows = self._numbered(step)
        return rows[self._stream.is_step[rows]]

    def _keep(self, rows: np.ndarray, seconds: np.ndarray) -> int | None:
        return self.key_of(int(rows[seconds.argmax()])) if len(rows) else None
