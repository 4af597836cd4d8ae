"""Results inside the training process: the summary so far, and the table that ends a call."""

from .record.call import Call
from .record.recorder import Recorder
from .summary import Summary, summarize
from .views.closing import closing_words

# Reading the record back for its findings takes memory, which a long run's process must not be asked for.
_MOST_ROWS_READ_AT_THE_END = 20_000


def summary_so_far(recorder: Recorder) -> Summary:
    if recorder.attempt:
        with recorder.faults.guard("the record writer"):
            recorder.journal.flush()
    return summarize(recorder.attempt)


def print_closing_table(recorder: Recorder, call: Call, saved_cycles: int) -> None:
    attempt = recorder.attempt
    assert attempt
    if recorder.settings.quiet:
        return
    is_small = recorder.journal.row_count <= _MOST_ROWS_READ_AT_THE_END and not attempt.header.resumed
    findings = summary_so_far(recorder).to_dict()["findings"] if is_small else []
    streams = {
        name: (call.steps[name], [time / 1e9 for time in totals]) for name, totals in call.totals.items()
    }
    traces = attempt.shown(recorder.exporter.trace_folder)
    world_size = attempt.header.world_size
    print(
        closing_words(streams, findings, saved_cycles, attempt.shown_folder, traces, world_size), flush=True
    )
