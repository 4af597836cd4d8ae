"""What made a step slow."""

import numpy as np

from ..phases import PHASES
from .report import Where
from .samples import samples_of_row
from .streams import Stream

_STEPS_COMPARED = 200
# A step that takes less than this many usual ones is hardly slower.
_SLOWER = 1.25
# A line that has less of a step's extra time is not its cause.
_LINE_SHARE = 0.25


class Causes:
    """Compares steps with a sample of the usual ones. Columns are the phases, then the record's labels."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        labels = stream.record.labels
        self._titles = [*PHASES, *(label.title for label in labels)]
        self._kinds = np.array(["whole phase"] * len(PHASES) + [label.kind for label in labels])
        self._overlaps = np.array([False] * len(PHASES) + [label.overlaps for label in labels])
        usual = self._seconds(_some_of(np.flatnonzero(stream.is_usual)))
        self._usual = np.median(usual, axis=0) if len(usual) else np.zeros(len(self._titles))

    def of(self, rows: np.ndarray) -> str:
        """Names the part that grew most in these rows, or the largest if they are hardly slower."""
        return self._cause(self._seconds(_some_of(rows)).mean(axis=0), rows)

    def of_each(self, rows: np.ndarray) -> list[str]:
        return [self._cause(seconds, rows[[at]]) for at, seconds in enumerate(self._seconds(rows))]

    def line_of(self, row: int) -> Where | None:
        """Gives the line with most of a row's extra time, or of all its time if it is hardly slower."""
        stream = self._stream
        samples, timed = samples_of_row(stream, row), stream.host.phases[row]
        if not len(samples):
            return None
        usual = np.median(stream.host.phases[_some_of(np.flatnonzero(stream.is_usual))], axis=0)
        usual *= timed.sum() >= _SLOWER * usual.sum()
        extra = (timed - usual).clip(0)
        samples.entries["seconds"] *= (extra / timed.clip(1e-9))[samples.entries["phase"]]
        # A step that is slow on the GPU alone has no line.
        least_s = _LINE_SHARE * max(extra.sum(), stream.times.seconds[row] - usual.sum())
        return next((line.where for line in samples.lines() if line.seconds >= least_s), None)

    def _cause(self, seconds: np.ndarray, rows: np.ndarray) -> str:
        is_part = np.isin(self._kinds, ("whole phase", "callback"))
        if seconds[is_part].sum() >= _SLOWER * self._usual[is_part].sum():
            seconds = seconds - self._usual
        largest = self._largest(seconds, is_part)
        # Pauses, such as garbage collection, and markers lie inside the parts.
        pause = self._largest(seconds, self._overlaps)
        if self._overlaps[pause] and seconds[pause] > 0.5 * seconds[largest]:
            return self._titles[pause]
        marker = self._largest(seconds, self._kinds == "marker")
        fits = self._kinds[marker] == "marker" and 0.75 < seconds[marker] / max(seconds[largest], 1e-9) < 1.1
        # A marker has only host time. If the part was slow on the GPU alone, the marker waited for it.
        is_waiting = self._stream.is_on_device and self._on_host(largest, rows) < 0.9 * seconds[marker]
        if fits and not is_waiting:
            return f"{self._titles[largest]} (marker {self._titles[marker]})"
        return self._titles[largest]

    def _on_host(self, column: int, rows: np.ndarray) -> float:
        """Gives the host's mean time in a part's phase."""
        phase = column if column < len(PHASES) else self._stream.record.labels[column - len(PHASES)].phase
        return float(self._stream.host.phases[rows, phase].mean())

    @staticmethod
    def _largest(seconds: np.ndarray, among: np.ndarray) -> int:
        return int(np.where(among, seconds, -np.inf).argmax())

    def _seconds(self, rows: np.ndarray) -> np.ndarray:
        stream, labels = self._stream, self._stream.record.labels
        phases, calls = stream.times.phases[rows].astype(np.float64), np.zeros((len(rows), len(labels)))
        for column, label in enumerate(labels):
            if label.kind in ("callback", "marker") or label.overlaps:  # no other is ever named
                calls[:, column] = stream.seconds_in(column, rows)
            if label.kind == "callback" and calls[:, column].any():
                if stream.is_on_device:
                    calls[:, column] = stream.callback_on_device(column)[rows]
                phases[:, label.phase] -= calls[:, column]
        return np.hstack([phases, calls])


def _some_of(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // _STEPS_COMPARED + 1]
