"""Whether a larger batch fits. All advice about the batch asks here, and so rests on the peak."""

from ...text import counted
from .base import Context

# A batch that is larger by less is not worth the change.
_LARGER = 1.5
# Where the batch is not known, such a batch is taken to fit below this share of the limit.
_ROOMY_SHARE = 0.5


def _is_short(context: Context) -> bool:
    """Tells whether the job has run out of memory, or is on its way there."""
    return any(one.kind == "out_of_memory" or one.subject == "GPU memory" for one in context.found)


def has_room(context: Context) -> bool | None:
    """Tells whether a clearly larger batch fits, or gives None if that is not known."""
    if _is_short(context):
        return False
    if not (memory := context.memory) or memory.share is None:
        return None
    if memory.is_growing:
        return False
    if memory.batch and memory.largest_batch is not None:
        return memory.largest_batch >= _LARGER * memory.batch
    return memory.share < _ROOMY_SHARE


def or_a_larger_batch(context: Context) -> str:
    """Gives the end of a list of fixes. It is empty if such a batch would not fit."""
    endings = {True: ", or use a larger batch", None: ", or use a larger batch if memory allows", False: ""}
    return endings[has_room(context)]


def batch_advice(context: Context) -> str:
    """Gives a sentence for a host that launches too slowly."""
    memory, is_room = context.memory, has_room(context)
    if is_room is None:
        return "If memory allows, a larger batch gives each launch more work."
    if not memory or memory.share is None or memory.is_growing or _is_short(context):
        return "Leave the batch as it is until the job's memory is in order."
    share = f"{memory.share:.0%}" if memory.share >= 0.01 else "under 1%"
    peak = f"the peak takes {share} of the GPU's memory"
    if not is_room:
        return f"There is little room for a larger batch: {peak}."
    fits = f", and an estimated {counted(memory.largest_batch, 'sample')} fit" if memory.largest_batch else ""
    return f"Or use a larger batch: {peak}{fits}."
