"""Lines for allocations whose trace has no stacks, from the run's stack samples."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

from ...memory.allocations import Allocation, Line
from ...store.reader import Record


def add_lines(allocations: Iterable[Allocation], module_types: dict[str, str], record: Record) -> None:
    """Gives each allocation the one sampled line that calls its operator, or else its module or a holder."""
    # By the function of the user's, the names that each of its lines was seen to call or spells.
    names: defaultdict[str, defaultdict[Line, set[str]]] = defaultdict(lambda: defaultdict(set))
    for stack in record.stacks:
        for frame, callee in pairwise((*stack, None)):
            if frame and not frame.package and frame.line:
                called = names[frame.function][frame.file, frame.line, frame.function]
                called.update(re.findall(r"(\w+)\(", record.sources.get((frame.file, frame.line), "")))
                if callee:
                    called.add(callee.function.rpartition(".")[2])

    def only_line(functions: Iterable[str], name: str) -> Line | None:
        lines = [line for one in functions for line, called in names.get(one, {}).items() if name in called]
        return lines[0] if len(lines) == 1 else None

    @cache
    def line_of(module: str | None, name: str) -> Line | None:
        if module is None:
            return only_line(names, name)
        if line := only_line([f"{module_types.get(module)}.forward"], name):
            return line
        holder, _, attribute = module.rpartition(".")
        return line_of(holder, attribute) if module else None

    for one in allocations:
        if not one.line and one.operator:
            one.line = line_of(one.module, one.operator.removeprefix("aten::").removesuffix("_loss"))
