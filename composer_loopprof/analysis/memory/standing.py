"""Completing a traced step with what stays throughout it: parameters, optimizer state and the rest."""

from ...memory.allocations import BEFORE, Allocation, peak_of
from ...traces.allocations import StepMemory
from .readings import Readings

_TWO_MOMENTS = ("Adam", "Adadelta", "Lamb", "LAMB")


def all_allocations(step: StepMemory, readings: Readings) -> list[Allocation]:
    """Adds what stays throughout the step, by part. What the record does not tell comes from the trace."""
    gradients = sum(one.size for one in step.allocations if one.part == "gradients" and one.born != BEFORE)
    trained = step.trained_bytes or gradients // max(1, step.backward_passes)
    parameters = trained if readings.parameters is None else readings.parameters
    state = readings.optimizer
    if state is None and any(name in step.optimizer for name in _TWO_MOMENTS):
        state = 2 * trained
    elif state is None:  # one buffer for each parameter, if there is room for it
        state = trained if step.optimizer and (step.standing_bytes or 0) >= parameters + trained else 0
    # A trace of a job's first steps has the state's allocations.
    state = max(0, state - sum(one.size for one in step.allocations if one.part == "optimizer"))
    # Gradients that are zeroed and never freed.
    kept = 0 if gradients or not step.backward_passes else readings.gradients or trained
    wanted = [
        Allocation(parameters, part="parameters"),
        Allocation(state, part="optimizer"),
        Allocation(kept, part="gradients"),
        Allocation(step.standing_input_bytes, scales=True),
    ]
    if (left := step.standing_bytes) is not None:
        for one in wanted:
            one.size = min(one.size, left)
            left -= one.size
        wanted.append(Allocation(left))
    return [*(one for one in wanted if one.size), *step.allocations]


def traced_peak(step: StepMemory, readings: Readings | None = None) -> int:
    return peak_of(all_allocations(step, readings or Readings())).bytes
