"""Activation checkpointing that saves memory which the job has to spare."""

from collections.abc import Iterator
from itertools import takewhile

from msgspec import structs

from ....text import module_name, size
from ...report import Fix
from ..base import Context, Finding
from .kernels import BusyGpu, busy_gpus

# The rest is for the CUDA context, fragments and the estimate's error.
USABLE_MEMORY = 0.85
# Most operators read two tensors and write one, and backward needs at most what they write.
_WRITTEN_SHARE = 1 / 3

_TURN_OFF = {
    "composer": "Set activation_checkpointing=False in the FSDP config, or remove calls of checkpoint()",
    "transformers": "Set gradient_checkpointing=False in the TrainingArguments",
}


def recomputation(context: Context) -> Iterator[Finding]:
    """Finds a forward pass that is computed again in backward, though its activations would fit."""
    if not (memory := context.memory) or not memory.limit_bytes:
        return
    peak = max(memory.peak_bytes, *memory.rank_peaks.values(), 0)
    for gpu in busy_gpus(context):
        savings = {row: row.seconds for row in gpu.rows if row.stage == "recomputed"}
        needed_bytes = _WRITTEN_SHARE * sum(row.bytes for row in savings) / _backward_passes(gpu)
        if not needed_bytes or peak + needed_bytes > USABLE_MEMORY * memory.limit_bytes:
            continue
        change = gpu.in_trainer(_TURN_OFF, "Call the layers directly, without torch.utils.checkpoint")
        holder = _holder({row.module for row in savings if row.module})
        place = structs.replace(gpu.place(savings), module=holder) if holder else gpu.place(savings)
        inside = holder and f" in {module_name(holder)}"
        yield from gpu.finding(
            "recomputation",
            "Activations are computed twice",
            savings,
            f"checkpointing computes the forward pass again{inside}. That takes",
            f"{change}. That needs about {needed_bytes / 1e9:.1f} GB more, and the peak is {size(peak)} of "
            f"{size(memory.limit_bytes)}. The results stay the same.",
            spared_launches=sum(row.kernels for row in savings),
            place=place,
            subject="activation checkpointing",
            fix=Fix(id="activation_checkpointing", value=False),
        )


def _holder(modules: set[str]) -> str:
    """Gives the innermost module that holds all of these. It may be empty."""
    levels = zip(*(module.split(".") for module in modules), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _backward_passes(gpu: BusyGpu) -> int:
    """Counts the microbatches, as only one's activations are kept. The rarest gradient runs once in each."""
    rarest = min((row.count for row in gpu.rows if row.stage == "backward"), default=1)
    return max(gpu.traced.digest.steps, rarest)
