"""A job's memory from its record alone, as when a GPU's host has no time to spare for a trace."""

from ...memory.allocations import PARTS
from .peak import Memory
from .readings import Readings

# Without allocations to replay, this much of the room is taken to be usable. The rest is for fragments.
_USABLE = 0.8


def memory_of_readings(readings: Readings) -> Memory | None:
    """Divides the peak by what the record has counted, as if the gradients were there at the peak."""
    if not (peak := readings.peak):
        return None
    lasting, gradients = (readings.parameters or 0) + (readings.optimizer or 0), readings.gradients or 0
    outside = readings.outside
    if readings.device == "cpu":  # tensors are taken to be the model, and all that the steps have added
        added = peak - (readings.earlier_peak or 0)
        peak = min(peak, max(lasting + gradients, (readings.parameters or 0) + added))
        outside = readings.peak - peak
    held = max(0, (readings.between_steps or 0) - lasting)
    sizes = {
        "parameters": readings.parameters or 0,
        "optimizer": readings.optimizer or 0,
        "other": held - gradients if held >= gradients else held,
        "gradients": gradients,
        # Without a model, nothing tells activations from the rest.
        "activations": 0 if readings.parameters is None else peak,
    }
    parts, left = dict.fromkeys(PARTS, 0), peak
    for part, size in sizes.items():
        parts[part] = min(size, left)
        left -= parts[part]
    parts["other"] += left
    phase = readings.peak_phase
    memory = Memory(
        readings.device, readings.limit, peak, readings.reserved, phase, readings.batch, None, parts
    )
    memory.outside_bytes, memory.other_processes_bytes = outside, readings.other_processes
    return memory if peak else None


def cautious_batch(memory: Memory, peak: int, room: int) -> int | None:
    """Gives a batch that fits wherever in the step the peak is."""
    rising = peak - memory.parts["parameters"] - memory.parts["optimizer"]
    if not memory.batch or rising <= 0:
        return None
    spare = _USABLE * room - peak
    if spare < 0:  # a smaller batch keeps the gradients, and an update's temporaries of their size
        rising = max(1, rising - 2 * memory.parts["gradients"] - memory.parts["other"])
    return max(0, int(memory.batch * (1 + spare / rising)))
