"""Results inside the training process: the summary so far, and the table that ends a call."""

import sys
from pathlib import Path

from .analysis.report import empty_report
from .faults import print_harmlessly
from .record.recorder import Ending, Recorder
from .settings import Settings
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
    """Prints where a call's time went."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._attempt_name = ""
        self._tables = self._rows_before = 0

    def __call__(self, ending: Ending) -> None:
        recording, attempt = ending.recording, ending.attempt
        if attempt.name != self._attempt_name:
            self._attempt_name, self._tables, self._rows_before = attempt.name, 0, 0
        is_long = sum(map(sum, recording.totals.values())) >= _LONG_CALL_NS
        is_news = is_long or ending.rows > 3 * self._rows_before
        self._rows_before = ending.rows
        if self._settings.quiet or (not is_news and self._tables >= _TABLES_OF_SHORT_CALLS):
            return
        self._tables += 1
        is_small = ending.rows <= _MOST_ROWS_READ and not attempt.header.resumed
        report = (
            summarize(attempt).to_dict() if is_news and is_small and ending.may_read else empty_report([])
        )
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
        traces = attempt.shown(Path(ending.trace_folder or attempt.folder / TRACES))
        world_size = attempt.header.world_size
        text = closing_words(streams, report, ending.traces, attempt.shown_folder, traces, world_size)
        print_harmlessly(text, sys.stdout)
