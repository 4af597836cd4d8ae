"""The peak of memory in words and rows. The text, the closing table and the page share them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from statistics import median_low
from typing import NamedTuple

from ..analysis.memory.peak import Memory
from ..analysis.ranks import name_ranks
from ..memory.allocations import Allocation, Line
from ..text import size, without_numbers
from .tables import bar, paragraph, percent, table

_LISTED = 5
# A rank is named if its peak is further than this from the middle one.
_RANKS_DIFFER = 0.1
# A smaller share of the peak or of the limit gets no sentence.
_WORTH_NAMING = 0.01
# An estimate that is this many times the run's batch gets no digits.
_FAR_BEYOND = 1_000
_SAVINGS = {
    "checkpointing": "Activation checkpointing of each layer would free an estimated {}.",
    "bf16": "Autocast to bf16 would free up to {}.",
    "fused optimizer": "fused=True for the optimizer would free an estimated {}.",
}
PART_NAMES = {"optimizer": "optimizer state"}


class Holder(NamedTuple):
    """What like layers hold at the peak from one line, with the operator that made most of it."""

    module: str
    operator: str
    line: str
    bytes: int


def memory_section(memory: Memory | None) -> list[str]:
    if not memory:
        return []
    whole = memory.peak_bytes or 1
    parts = [[name, size(held), percent(held / whole), bar(held / whole)] for name, held in _parts(memory)]
    lines = [*paragraph(f"Memory: {headline(memory)}"), *table(["part", "size", "share", ""], parts, (0, 3))]
    if rows := [[*one[:3], size(one.bytes), percent(one.bytes / whole)] for one in holders(memory)[:_LISTED]]:
        if any(row[1] != "-" for row in rows):
            lines += table(["held at the peak by", "mostly from", "line", "size", "share"], rows, (0, 1, 2))
        else:  # a snapshot knows only lines
            lines += table(["held at the peak by line", "size", "share"], [row[2:] for row in rows], (0,))
    return [*lines, *(line for text in sentences(memory) for line in paragraph(text, "  ", "  "))]


def memory_lines(memory: Memory | None) -> list[str]:
    """Gives the short form, for the closing table."""
    if not memory:
        return []
    parts = ", ".join(f"{name} {size(held)}" for name, held in _parts(memory))
    texts = [f"{'Its parts' if memory.allocations else 'By estimate'}: {parts}."]
    for one in holders(memory)[:1]:
        line = f" at {one.line}" if one.line != "-" else ""
        name = one.operator if one.module.startswith("(") and one.operator != "-" else one.module
        texts.append(f"The largest holder is {name}{line}, with {size(one.bytes)}.")
    rest = " ".join([*texts, *_what_fits(memory)])
    return [*paragraph(f"Memory: {headline(memory)}"), *paragraph(rest, "  ", "  ")]


def headline(memory: Memory) -> str:
    """On a CPU, the limit is one on the whole process."""
    phase = "the phase `other`" if memory.phase == "other" else memory.phase
    when = " of ".join(filter(None, (phase, memory.stream)))
    when, peak, limit = when and f", in {when}", memory.peak_bytes, memory.limit_bytes

    def against_the_limit(used: int) -> str:
        given = "the given " * memory.is_limit_given
        return f"{size(used)} of {given}{size(limit)} ({percent(used / limit)})" if limit else size(used)

    if memory.device != "cpu":
        return f"the peak is {against_the_limit(peak)} on {memory.device}{when}."
    about = "" if memory.allocations else "an estimated "
    if memory.is_limit_given or memory.outside_bytes is None:
        return f"the peak of tensors is {about}{against_the_limit(peak)} on the CPU{when}."
    whole = against_the_limit(used := peak + memory.outside_bytes)
    if limit and memory.only_mapped_bytes:
        room = max(used, limit - memory.only_mapped_bytes)  # less may have been mapped at the peak
        whole = f"{size(used)} of the {size(room)} that `ulimit -v` leaves it ({percent(used / room)})"
    return f"the peak of tensors is {about}{size(peak)} on the CPU{when}. The whole process took {whole}."


def _parts(memory: Memory) -> list[tuple[str, int]]:
    largest_first = Counter(memory.parts).most_common()
    return [(PART_NAMES.get(part, part), held) for part, held in largest_first if held]


def holders(memory: Memory) -> list[Holder]:
    groups: defaultdict[tuple[str, Line | None, str], Counter[str]] = defaultdict(Counter)
    for one in memory.held:
        if one.module is not None or one.line or one.operator:
            name = _holder_name(one)
            # The layers of a Sequential have only their operators to tell them apart.
            groups[name, one.line, one.operator if name.endswith("*") else ""][one.operator] += one.size
    found = [
        Holder(
            name,
            operators.most_common(1)[0][0] or "-",
            f"{PurePath(line[0]).name}:{line[1]}" if line else "-",
            operators.total(),
        )
        for (name, line, _), operators in groups.items()
    ]
    return sorted(found, key=lambda one: -one.bytes)


def _holder_name(one: Allocation) -> str:
    if one.module is None:
        outside = "(outside the model)" if one.operator else "-"  # a snapshot knows no modules
        return "(optimizer)" if one.phase == "optimizer" else outside
    return f"layer {one.module}" if one.module.isdigit() else without_numbers(one.module) or "(model)"


def sentences(memory: Memory) -> list[str]:
    savings = [_SAVINGS[name].format(size(saved)) for name, saved in Counter(memory.savings).most_common()]
    groups = (_about_the_parts(memory), _beside_the_peak(memory), _ranks(memory), _what_fits(memory), savings)
    return [text for group in groups if (text := " ".join(group))]


def _about_the_parts(memory: Memory) -> Iterator[str]:
    if not memory.allocations:
        yield (
            "No trace has its allocations, so gradients and activations are estimates, and the modules "
            "that hold them are not known. A cyclic_schedule or `loopprof capture` shows them."
        )
    temporary = sum(one.size for one in memory.held if one.is_updates_temporary)
    if temporary > _WORTH_NAMING * memory.peak_bytes:
        yield f"Of `other`, {size(temporary)} is what the optimizer takes only during its update."
    if memory.grown_bytes:
        yield f"Of `other`, {size(memory.grown_bytes)} is what the job has kept since the traced step."
    if memory.unseen_bytes:
        yield (
            f"The traced step stayed {size(memory.unseen_bytes)} under this peak, which counts as `other`. "
            "Start-up, an evaluation or a longer batch took more."
        )


def _beside_the_peak(memory: Memory) -> Iterator[str]:
    if memory.reserved_bytes and (unused := memory.reserved_bytes - memory.peak_bytes) > 0:
        yield f"torch reserved {size(memory.reserved_bytes)}, of which {size(unused)} is unused at the peak."
    if memory.device == "cpu":
        if memory.outside_bytes:
            yield f"Python, libraries, data and what malloc keeps take {size(memory.outside_bytes)}."
        if memory.only_mapped_bytes and memory.limit_bytes:
            yield (
                f"Of the limit of {size(memory.limit_bytes)}, {size(memory.only_mapped_bytes)} goes to "
                "libraries and threads, which reserve addresses that they do not use."
            )
    elif memory.outside_bytes is None:
        yield "What lies outside torch's allocator, such as the CUDA context, was not measured."
    else:
        yield f"{size(memory.outside_bytes)} lies outside torch's allocator, such as the CUDA context."
    if (others := memory.other_processes_bytes or 0) > _WORTH_NAMING * (memory.limit_bytes or 0):
        yield f"Other processes take {size(others)}."


def _ranks(memory: Memory) -> Iterator[str]:
    peaks = memory.rank_peaks
    usual = median_low(peaks.values()) if peaks else 0
    for sign, word, extreme in ((1, "up to", max), (-1, "as little as", min)):
        if ranks := [rank for rank, peak in peaks.items() if sign * (peak - usual) > _RANKS_DIFFER * usual]:
            peak = f"{f'{word} ' * (len(ranks) > 1)}{size(extreme(peaks.values()))}"
            yield f"The peak of {name_ranks(ranks)} is {peak}, where the usual rank has {size(usual)}."


def _what_fits(memory: Memory) -> Iterator[str]:
    if (factor := memory.batch_factor) == 0:
        yield "By estimate, no batch fits."
    elif factor:
        share = f"{factor:.0%} of" if factor < 1 else f"{int(10 * factor) / 10:g} times"
        yield f"The largest batch that fits is an estimated {share} this one."
    if memory.largest_batch is None:
        return
    own = f"this run's is {memory.batch:,}"
    if not memory.largest_batch:
        yield f"By estimate, not even a batch of 1 fits; {own}."
    elif memory.batch and memory.largest_batch > _FAR_BEYOND * memory.batch:
        yield f"A batch {_FAR_BEYOND:,} times as large should fit; {own}."
    elif memory.allocations:
        yield f"The largest batch that fits is an estimated {memory.largest_batch:,}; {own}."
    else:
        yield f"By a cautious estimate, a batch of {memory.largest_batch:,} fits; {own}."
    if memory.is_limit_given and memory.device == "cpu":
        yield "That is from a run on a CPU: on a GPU, kernels and the CUDA context need room of their own."
