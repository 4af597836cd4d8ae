"""Each rank's peak. There are none for a job of one rank."""

from ...traces.stored import memory_of
from ..plain_traces import PlainTraces
from ..run import RunData
from .standing import traced_peak


def peaks_of_ranks(data: RunData) -> dict[int, int]:
    """A GPU's peak is in the record. On a CPU it is that of the newest trace of each stream."""
    if len(data.ranks) < 2:
        return {}
    peaks = {rank: one.peak for rank, one in data.memory_readings.items() if one.peak and one.device != "cpu"}
    if not peaks:
        for note in {(note.rank, note.stream): note for note in data.notes}.values():
            for step in memory_of(note):
                peak = traced_peak(step, data.memory_readings.get(note.rank))
                peaks[note.rank] = max(peaks.get(note.rank, 0), peak)
    return peaks


def peaks_of_traces(traces: PlainTraces) -> dict[int, int]:
    peaks: dict[int, int] = {}
    for rank, file in traces.files if len(traces.ranks) > 1 else ():
        for step in file.digest.memory():
            peaks[rank] = max(peaks.get(rank, 0), traced_peak(step))
    return peaks
