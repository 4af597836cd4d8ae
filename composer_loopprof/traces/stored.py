"""The digests in a run folder's notes, brought up to date as they are read."""

import math
import os
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import structs

from ..store.names import is_inside
from ..store.schema import CycleNote
from .allocations import StepMemory
from .collectives import Series
from .digest import VERSION, Calls, Digest, add_up
from .folder import DigestedFile, digest_file
from .gpu import GpuDetail
from .idle import CAUSES
from .queries import QUERIES

# The first release kept only so many of each place's largest operators and kernels.
_CUT_AT = 25


def added_up(notes: list[CycleNote], run_folder: Path | None) -> Digest:
    """Adds up the digests of one rank's cycles. A stale one is made again if `run_folder` has its trace."""
    digests, cut = [], []
    for note in notes:
        fresh = None if _is_current(note) else _from_trace(note, run_folder)
        digests.append(fresh or msgspec.convert(note.digest, Digest))
        if not (fresh or "version" in note.digest or note.digest.get("has_all_rows")):
            cut.append(digests[-1])
    if any(one.gpu and not one.gpu_detail for one in digests):  # a part of the detail would mislead
        digests = list(map(_with_totals_only, digests))
    total = Digest.merge(digests)
    total.operators = _whole_rows(total.operators, [one.operators for one in cut])
    total.kernels = _whole_rows(total.kernels, [one.kernels for one in cut])
    return total


def collectives_of(note: CycleNote, run_folder: Path | None) -> list[Series]:
    """Gives a cycle's collectives. Every rank's are wanted, so only a digest without any is made again."""
    if "collectives" not in note.digest and (fresh := _from_trace(note, run_folder)):
        return fresh.collectives
    return msgspec.convert(note.digest.get("collectives", []), list[Series])


def memory_of(note: CycleNote) -> list[StepMemory]:
    """Gives a cycle's allocations as they are stored. Every rank's are wanted, so no trace is read."""
    return list(map(StepMemory.unpack, msgspec.convert(note.digest.get("packed_memory", []), list[bytes])))


def _is_current(note: CycleNote) -> bool:
    return note.digest.get("version", 0) >= VERSION and all(
        name in note.digest["queries"] for name in QUERIES
    )


def _from_trace(note: CycleNote, run_folder: Path | None) -> Digest | None:
    # The folder may be someone else's, so its notes must not lead to any other file.
    if (
        not run_folder
        or not is_inside(path := run_folder / note.path, run_folder)
        or not os.path.isfile(path)
    ):
        return None
    try:
        file = _digest_file(str(path.absolute()), path.stat().st_mtime_ns, tuple(QUERIES))
    except (OSError, ValueError):
        return None
    # With `overwrite`, a later cycle or run may have taken the file. Its steps then took another time.
    stored_s, steps_s = (
        sum(place.self_s for place in one.places)
        for one in (msgspec.convert(note.digest, Digest), file.digest)
    )
    is_the_same = file.steps == note.steps and (not stored_s or math.isclose(stored_s, steps_s, abs_tol=1e-7))
    return file.digest if is_the_same else None


@lru_cache(maxsize=256)
def _digest_file(path: str, written_ns: int, queries: tuple[str, ...]) -> DigestedFile:
    """Remembers the result, since the TensorBoard tab reads a run again whenever its record grows."""
    return digest_file(path)


def _with_totals_only(digest: Digest) -> Digest:
    """Gives a digest as the first release wrote it the shape of today's. All its idle time is `other`."""
    if not (gpu := digest.gpu):
        return digest
    causes = dict.fromkeys(CAUSES, 0.0) | {"other": gpu["idle_s"]}
    detail = GpuDetail(gpu["busy_s"] + gpu["copy_s"], gpu["exposed_communication_s"])
    gpu = {**gpu, "carried_over_s": 0.0, "idle_causes": causes}
    return structs.replace(digest, gpu=gpu, gpu_detail=detail, has_idle_causes=False)


def _whole_rows(totals: list[Calls], cut_tables: list[list[Calls]]) -> list[Calls]:
    """Leaves out the totals that lack a part, because some cycles' tables were cut short.

    A row that a cut table lacks is left out of its phase, if it ran in that place in another cycle or could
    have had 1% of its time there.
    """
    seen = {(row.place, row.name) for row in totals}
    by_phase = add_up(Calls(row.place[:1], row.name, row.count, row.self_s) for row in totals)
    incomplete = set()
    for rows in cut_tables:
        for place in {row.place for row in rows}:
            kept = {row.name: row.self_s for row in rows if row.place == place}
            for row in by_phase:
                is_cut = len(kept) >= _CUT_AT and row.place == place[:1] and row.name not in kept
                if is_cut and ((place, row.name) in seen or min(kept.values()) > 0.01 * row.self_s):
                    incomplete.add((row.place, row.name))
    return [row for row in totals if (row.place[:1], row.name) not in incomplete]
