"""Results inside the training process: the summary so far, and the table that ends a call."""

import sys
from pathlib import Path

from .analysis.memory.readings import readings_in
from .analysis.memory.untraced import memory_of_readings
from .analysis.report import empty_report
from .analysis.results import Analysis
from .faults import print_harmlessly
from .record.attempt_parts import AttemptParts
from .record.recorder import Recorder
from .record.recording import Recording
from .store.names import TRACES
from .summary import Summary, failed, summarize
from .views.closing import StreamTotals, closing_words

# Reading the record back for its findings takes memory, which a long run's process must not be asked for.
_MOST_ROWS_READ = 20_000
# Shorter calls, such as each evaluate() of a sweep, get no findings after the first, and soon no table.
_LONG_CALL_NS = 60 * 10**9
_TABLES_OF_SHORT_CALLS = 3


def summary_so_far(recorder: Recorder) -> Summary:
    if not recorder.flush():
        return Summary(failed(OSError("the run folder does not answer.")))
    return summarize(recorder.attempt)


class ClosingTable:
    """Prints where a call's time went. It goes to stderr, because programs read the job's stdout."""

    def __init__(self) -> None:
        self._attempt_name = ""
        self._tables = self._rows_before = 0

    def __call__(self, parts: AttemptParts, recording: Recording, may_read: bool) -> None:
        attempt, rows = parts.attempt, parts.writer.row_count  # with those of earlier calls
        if attempt.name != self._attempt_name:
            self._attempt_name, self._tables, self._rows_before = attempt.name, 0, 0
        is_long = sum(map(sum, recording.totals.values())) >= _LONG_CALL_NS
        is_news = is_long or rows > 3 * self._rows_before
        self._rows_before = rows
        if parts.settings.quiet or (not is_news and self._tables >= _TABLES_OF_SHORT_CALLS):
            return
        self._tables += 1
        is_small = rows <= _MOST_ROWS_READ and not attempt.header.resumed
        analysis = summarize(attempt)._analysis if is_news and is_small and may_read else _unread(parts)
        streams = {
            name: StreamTotals(
                recording.steps[name],
                [time / 1e9 for time in totals],
                recording.device_steps[name],
                recording.device_totals[name],
                recording.step_definitions.get(name, ""),
            )
            for name, totals in recording.totals.items()
        }
        traces = attempt.shown(Path(parts.trace_folder or attempt.folder / TRACES))
        keep = parts.settings.outputs[0].keep
        kept = parts.saver.saved if keep < 0 else min(parts.saver.saved, keep)
        text = closing_words(streams, analysis, kept, attempt.shown_folder, traces, attempt.header.world_size)
        print_harmlessly(text, sys.stderr)


def _unread(parts: AttemptParts) -> Analysis:
    """Gives what is known without reading the record back: the last reading of the job's memory."""
    readings = sorted(parts.writer.memory.copy().values(), key=lambda reading: reading.device != "cpu")
    memory = memory_of_readings(readings_in(readings[-1])) if readings else None
    return Analysis(empty_report([]), memory=memory)
