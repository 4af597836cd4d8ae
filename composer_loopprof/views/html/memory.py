"""The page's section on memory, with the parts in use through a step."""

from itertools import groupby
from typing import Any

import numpy as np

from ...analysis.memory.peak import Memory
from ...memory.allocations import BEFORE, PARTS, chart_of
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
    moments, parts = chart_of(memory.allocations, _COLUMNS)
    births = sorted((one.born, one.phase) for one in memory.allocations if one.born != BEFORE) or [(0, "")]
    latest = np.searchsorted([born for born, _ in births], moments, "right") - 1
    return {
        "parts": parts,
        "phases": [(phase, len(list(run))) for phase, run in groupby(births[at][1] for at in latest.clip(0))],
    }
