"""The page's section on memory, with the parts in use through a step."""

from itertools import groupby
from typing import Any

import numpy as np

from ...analysis.memory.peak import Memory
from ...memory.allocations import BEFORE, PARTS, Lifetimes
from ...text import storable
from ..memory import PART_NAMES, headline, holders, sentences

_COLUMNS = 500
_LISTED = 50


def memory_data(memory: Memory | None) -> dict[str, Any] | None:
    if not memory:
        return None
    return {
        **memory.row(),
        "headline": headline(memory),
        "sentences": sentences(memory),
        "names": {part: PART_NAMES.get(part, part) for part in PARTS},
        "holders": [{**one._asdict(), "module": storable(one.module)} for one in holders(memory)[:_LISTED]],
        "chart": _chart(memory) if memory.allocations else None,
    }


def _chart(memory: Memory) -> dict[str, Any]:
    """Each column is the fullest of its moments, so that no peak is lost."""
    lifetimes = Lifetimes(memory.allocations)
    parts = np.array([one.part for one in memory.allocations])
    in_use = np.array([lifetimes.in_use(lifetimes.sizes * (parts == part)) for part in PARTS])
    totals = in_use.sum(axis=0)
    births = sorted((one.born, one.phase) for one in memory.allocations if one.born != BEFORE) or [(0, "")]
    # It ends with the last allocation, since a free does not tell its phase.
    moments = np.flatnonzero(lifetimes.moments <= births[-1][0])
    columns = np.array_split(moments, min(_COLUMNS, len(moments)))
    fullest = [column[totals[column].argmax()] for column in columns]
    latest = np.searchsorted([born for born, _ in births], lifetimes.moments[fullest], "right") - 1
    return {
        "parts": dict(zip(PARTS, in_use[:, fullest].astype(np.int64), strict=True)),
        "phases": [(phase, len(list(run))) for phase, run in groupby(births[at][1] for at in latest.clip(0))],
    }
