"""One rank's record, with its attempts joined, as tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..text import counted, duration
from . import frames, live
from .notes import CycleNote
from .runs import AttemptFile
from .schema import CALL, DEVICE, ROW, SAMPLE, AccountInfo, Chunk, Event, Header, SlowStep, unpack

_TABLES = {"rows": ROW, "calls": CALL, "device": DEVICE, "samples": SAMPLE}

T = TypeVar("T")


@dataclass
class Record:
    """Times count from the first attempt's start; accounts, streams and rows are numbered across attempts."""

    header: Header
    accounts: list[AccountInfo]
    loaders: dict[str, dict[str, Any]]  # by stream, in the order of the streams' ids
    rows: np.ndarray
    calls: np.ndarray
    device: np.ndarray
    samples: np.ndarray
    # The first row of each attempt.
    attempt_starts: list[int]
    slow_steps: list[SlowStep] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The stream and account of each handler that a host declared, whether or not it ran.
    expected: list[tuple[int, int]] = field(default_factory=list)

    @cached_property
    def call_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.rows), dtype=np.int32), self.rows["calls"])

    @cached_property
    def call_accounts(self) -> np.ndarray:
        """A copy that is quick to search."""
        return np.ascontiguousarray(self.calls["account"])


def read_record(attempts: list[AttemptFile], on_damage: Callable[[str], None]) -> Record:
    buffers = {name: bytearray() for name in _TABLES}
    accounts: dict[AccountInfo, int] = {}
    loaders: dict[str, dict[str, Any]] = {}
    slow_steps, warnings, expected, attempt_starts = [], [], [], []
    for attempt in attempts:
        offsets = {name: len(buffer) for name, buffer in buffers.items()}
        first_row = offsets["rows"] // ROW.itemsize
        attempt_starts.append(first_row)
        account_ids: list[int] = []
        stream_ids: list[int] = []
        # Before the record, which is written first.
        beat = live.read(live.heartbeat_path(attempt.path), live.Heartbeat)
        events: list[Event] = []
        for chunk in _frames(attempt.path, Chunk, on_damage):
            events += chunk.events
            account_ids += [accounts.setdefault(account, len(accounts)) for account in chunk.accounts]
            for stream in chunk.streams:
                loaders[stream.name] = stream.loader
                stream_ids.append(list(loaders).index(stream.name))
            for name, dtype in _TABLES.items():
                if packed := getattr(chunk, name):
                    buffers[name] += unpack(packed, dtype)
            for step in chunk.slow_steps:
                spans = [(account_ids[account], start, length) for account, start, length in step.spans]
                slow_steps.append(SlowStep(first_row + step.row, spans))
            warnings += chunk.warnings
            expected += [(stream_ids[stream], account_ids[account]) for stream, account in chunk.expected]
        for line in _gaps(events, beat[0].calls_ended if beat else 0):
            on_damage(f"{attempt.path} {line}")
        if attempt is attempts[-1] and _breaks_off(attempt, events):
            warnings.append("the record breaks off: the job was killed, or could no longer write to it.")
        delay = attempt.header.started - attempts[0].header.started
        _renumber(buffers, offsets, account_ids, stream_ids, first_row, delay)
    tables = {name: np.frombuffer(buffers[name], dtype) for name, dtype in _TABLES.items()}
    return Record(
        attempts[-1].header,
        list(accounts),
        loaders,
        **tables,
        attempt_starts=attempt_starts,
        slow_steps=slow_steps,
        warnings=list(dict.fromkeys(warnings)),
        expected=list(dict.fromkeys(expected)),
    )


def _gaps(events: list[Event], calls_ended: int) -> Iterator[str]:
    """Says what is missing from one attempt's record."""
    for gap in (event for event in events if event.kind == "gap"):
        yield (
            f"has a gap of {counted(gap.details['steps'], 'step')} ({duration(gap.seconds)}), "
            f"{duration(gap.time)} after its start: the storage did not keep up"
        )
    if sum(event.kind in ("finished", "failed") for event in events) < calls_ended:
        yield "is cut short: the job went on to its end, and its last steps are missing"


def _breaks_off(attempt: AttemptFile, events: list[Event]) -> bool:
    """Tells whether the process is gone, and the record has no end of its last call."""
    kinds = [event.kind for event in events if event.kind in ("began", "finished", "failed")]
    return attempt.header.has_events and kinds[-1:] in ([], ["began"]) and not attempt.is_alive()


def _renumber(
    buffers: dict[str, bytearray],
    offsets: dict[str, int],
    account_ids: list[int],
    stream_ids: list[int],
    first_row: int,
    delay: float,
) -> None:
    rows, calls, device, samples = (
        np.frombuffer(buffers[name], dtype, offset=offsets[name]) for name, dtype in _TABLES.items()
    )
    rows["stream"] = np.array(stream_ids, np.uint16)[rows["stream"]]
    rows["start"] += delay
    if account_ids != list(range(len(account_ids))):
        calls["account"] = np.array(account_ids, np.uint16)[calls["account"]]
    device["row"] += first_row
    samples["time"] += delay


def read_notes(attempts: list[AttemptFile], on_damage: Callable[[str], None]) -> list[CycleNote]:
    paths = [attempt.path.with_suffix(".cycles") for attempt in attempts]
    return [note for path in paths if path.exists() for note in _frames(path, CycleNote, on_damage)]


def _frames(path: Path, content: type[T], on_damage: Callable[[str], None]) -> Iterator[T]:
    try:
        yield from frames.read(path, content)
    except frames.DamagedFile as error:
        on_damage(str(error))
    except OSError as error:
        on_damage(f"{path} cannot be read: {error.strerror}")
