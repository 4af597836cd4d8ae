"""A job that ran out of memory: where, why, and what would fit."""

from collections.abc import Iterator

from ...store.schema import Holder
from ...text import size
from ..memory.peak import where_of
from ..report import Fix
from ..shortage import Shortage
from .base import Claim, Context, Finding
from .memory import GROWTH_ADVICE, at_line, kept_by, limit_of

# Every card has some fragments, and some memory that is not torch's. Less than this share is no cause.
CAUSE_SHARE = 0.1
# A host is always shared, so more must be the others' there.
_HOST_SHARE = 0.5
# What an estimate from an unfinished step may fill of the room.
_FILL = 0.95
_ONLY_MAPPED = "of that went to libraries and threads, which reserve addresses that they do not use"
_BATCH_SETTINGS = {
    "composer": 'Set device_train_microbatch_size, or on a GPU "auto", which keeps the results.',
    "transformers": "Lower per_device_train_batch_size, and raise gradient_accumulation_steps to match.",
    "lightning": "Raise accumulate_grad_batches to match.",
}
_INFERRED = {
    "killed": "The process was killed, most likely for a lack of memory,",
    "killed worker": "A worker of the loader was killed, most likely for a lack of memory,",
    "unseen error": "The job failed, most likely for a lack of GPU memory,",
}


def out_of_memory(context: Context) -> Iterator[Finding]:
    """Explains the lack of memory that ended a job. It needs no finished step."""
    if (shortage := context.shortage) is None:
        return
    subject, line, fix = cause_of(shortage), shortage.line, None
    if subject == "growing":
        why, advice = _growth(shortage)
        line = next((one.line for one in _keepers(shortage) if one.line), line)
    elif subject == "other process":
        why, advice = _other_processes(shortage)
    elif subject == "fragmented":
        why, advice = _fragments(shortage)
        line, fix = (
            pin.line if (pin := _stranding(shortage)) else line,
            Fix(id="expandable_segments", value=True),
        )
    else:
        modelled = context.memory.largest_batch if context.memory else None
        why, (advice, fix) = _too_large(shortage), _what_fits(shortage, modelled)
    stream = next((one for one in context.all_streams if one.name == shortage.stream), None)
    yield Finding(
        "out_of_memory",
        "Out of memory",
        subject,
        Claim(stream, 0.0),
        _what_happened(shortage),
        advice,
        " ".join(filter(None, (why, _in_use(shortage), _lines(shortage) * (subject == "too large")))),
        fix,
        location=where_of(line),
        module=shortage.module if line == shortage.line else None,
        rank=shortage.rank,
        is_fatal=True,
    )


def cause_of(shortage: Shortage) -> str:
    """Names the cause without which the allocation would have fitted. Growth comes first."""
    if shortage.growth and shortage.growth.bytes >= shortage.missing:
        return "growing"
    if memory := shortage.memory:
        others, least_share = _not_the_jobs(shortage), CAUSE_SHARE if shortage.on_gpu else _HOST_SHARE
        would_fit = (shortage.used or 0) + (shortage.asked or 0) <= memory.limit_bytes
        is_in_the_way = (shortage.room or 0) < memory.limit_bytes and others >= shortage.missing
        if would_fit and is_in_the_way and others >= least_share * memory.limit_bytes:
            return "other process"
    unused = shortage.unused or 0
    would_fit = unused >= (shortage.asked or 0) or (bool(shortage.room) and not shortage.missing)
    return (
        "fragmented" if would_fit and unused > CAUSE_SHARE * (unused + (shortage.used or 0)) else "too large"
    )


def _not_the_jobs(shortage: Shortage) -> int:
    memory = shortage.memory
    assert memory
    if not shortage.on_gpu:  # the node's other ranks are taken to need as much as this one
        return (memory.other_processes_bytes or 0) - (shortage.local_ranks - 1) * (shortage.used or 0)
    if memory.other_processes_bytes is not None:
        return memory.other_processes_bytes
    return (memory.capacity_bytes or memory.limit_bytes) - (memory.usable_bytes or memory.limit_bytes)


def _what_happened(shortage: Shortage) -> str:
    text = _INFERRED.get(shortage.end) or f"The job ran out of {'GPU' if shortage.on_gpu else 'host'} memory"
    if shortage.rank is not None:
        text += f" on rank {shortage.rank}"
    if shortage.step is not None:
        text += (
            f" {'after' if shortage.end == 'killed' else 'in'} step {shortage.step:,} of {shortage.stream}"
        )
    elif shortage.trainer:
        text += " outside its steps"
    if shortage.phase and (shortage.step is not None or not shortage.trainer):
        text += f"{',' * (shortage.step is not None)} in the phase {shortage.phase}"
    if shortage.line:
        text += f", {at_line(shortage.line)}"
    if shortage.module:
        text += f" (module {shortage.module})"
    return f"{text}, when it asked for {size(shortage.asked)}" if shortage.asked else text


def _in_use(shortage: Shortage) -> str:
    memory, used = shortage.memory, shortage.used
    if used is None:
        return f"The limit is {limit_of(memory)}." if memory else ""
    text = f"{'torch' if shortage.on_gpu else 'The process'} held {size(used)}"
    rest = {"were reserved and unused": shortage.unused}
    if memory:
        state = {"parameters": memory.parameters_bytes, "optimizer state": memory.optimizer_bytes}
        if parts := [f"{size(held)} of {name}" for name, held in state.items() if held and 100 * held > used]:
            text += f", with {' and '.join(parts)}"
        text += f". The limit is {limit_of(memory)}"
        if (shortage.room or 0) < memory.limit_bytes:
            outside = "lay outside torch's allocator" if shortage.on_gpu else _ONLY_MAPPED
            rest |= {outside: memory.outside_bytes, "were other processes'": memory.other_processes_bytes}
    others = [f"{size(held)} {what}" for what, held in rest.items() if held and 100 * held > used]
    return f"{text}. Another {', and '.join(others)}." if others else f"{text}."


def _lines(shortage: Shortage) -> str:
    lines = [f"{size(one.size)} {at_line(one.line)}" for one in shortage.held if one.line]
    return f"Most was allocated by these lines: {'; '.join(lines)}." if lines else ""


def _keepers(shortage: Shortage) -> list[Holder]:
    return shortage.growth.holders if shortage.growth else []


def _growth(shortage: Shortage) -> tuple[str, str]:
    growth = shortage.growth
    assert growth
    why = f"Memory had been growing by {size(growth.per_step)} a step, and {size(growth.bytes)} in all."
    advice = GROWTH_ADVICE["cuda" if shortage.on_gpu else "cpu"]
    if shortage.builds_graph:
        advice = f"Run {shortage.stream} under torch.no_grad(): each result keeps its activations. {advice}"
    return f"{why} {kept_by(growth.holders)}".rstrip(), f"{advice} A smaller batch only puts the end off."


def _other_processes(shortage: Shortage) -> tuple[str, str]:
    held = size(_not_the_jobs(shortage))
    if not shortage.on_gpu:
        advice = "The loader's workers are among them: use fewer, or give the job more memory."
        return f"Other processes held {held} under the same limit.", advice
    is_known = shortage.memory and shortage.memory.other_processes_bytes is not None
    who = "Other processes" if is_known else "Other processes, or a library beside torch,"
    return (
        f"{who} held {held} of the card. Without that it would have fitted.",
        "`nvidia-smi` lists them. End them, or choose a free card with CUDA_VISIBLE_DEVICES. If they are "
        "this job's other ranks, call torch.cuda.set_device() first, and load with map_location='cpu'.",
    )


def _stranding(shortage: Shortage) -> Holder | None:
    pin = shortage.stranding
    return pin if pin and 4 * pin.size >= (shortage.unused or 0) else None


def _fragments(shortage: Shortage) -> tuple[str, str]:
    why = "Memory was fragmented: enough was free, but in no single piece."
    if (pin := _stranding(shortage)) and pin.line:
        why += f" Tensors that were allocated {at_line(pin.line)} lie between {size(pin.size)} of the gaps."
    return why, (
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If that is set, keep shapes fixed, and make "
        "long-lived tensors before short-lived ones."
    )


def _too_large(shortage: Shortage) -> str:
    if shortage.batch and shortage.earlier_batch and shortage.batch > shortage.earlier_batch:
        return (
            f"The batch was too large: it had {shortage.batch:,} samples, and no earlier one had more than "
            f"{shortage.earlier_batch:,}."
        )
    if shortage.has_trained and shortage.step and shortage.end == "error":
        return "This step was too large, and earlier ones fitted: look for a longer sample, or extra work."
    return "The job is too large for its limit."


def _what_fits(shortage: Shortage, modelled: int | None) -> tuple[str, Fix | None]:
    """Gives the advice for a job that is too large. `modelled` is the largest batch by its finished steps."""
    shrink = "Load the model in bfloat16, shard it with FSDP, or train fewer of its weights."
    if shortage.phase == "optimizer":
        return f"A smaller batch will not help the update. Pass fused=True to the optimizer. {shrink}", None
    if shortage.step is None and shortage.trainer:
        return f"Make what this line builds smaller, or give the job more memory. {shrink}", None
    if shortage.end.startswith("killed") or shortage.phase == "data":
        return (
            "Give the job more memory, or use a smaller batch, fewer workers or a lower prefetch_factor.",
            None,
        )
    keep = _BATCH_SETTINGS.get(shortage.trainer, "Accumulate gradients to keep the results.")
    rest = f"{keep} Activation checkpointing and bfloat16 make room too."
    if not shortage.trains:
        rest = f"Check that {shortage.stream} runs under torch.no_grad(), which keeps no activations."
    if (shares := _shares_that_fit(shortage)) is None:
        return f"Use a smaller batch. {rest}", None
    likely, most = shares
    if likely <= 0:
        return (
            f"No batch is likely to fit beside the weights, their gradients and their state. {shrink}",
            None,
        )
    if not shortage.batch:
        return f"Use a smaller batch: an estimated {likely:.0%} of this one fits. {rest}", None
    if (most_samples := min(shortage.batch - 1, int(most * shortage.batch))) < 1:
        return (
            "Not even one sample fits. Check the sizes in this line, and use shorter or smaller samples.",
            None,
        )
    batch = min(most_samples, max(1, int(likely * shortage.batch)))
    batch -= batch % 10 ** max(0, len(str(batch)) - 2)  # it is good for two digits at most
    if shortage.trains and shortage.earlier_batch and shortage.earlier_batch <= most_samples:
        batch = max(shortage.earlier_batch, modelled if modelled and modelled <= most_samples else batch)
    advice = f"Use a batch of {batch:,} in place of {shortage.batch:,}. That is an estimate"
    if most_samples < shortage.batch - 1:  # otherwise the error itself has said as much
        advice += f", and more than {most_samples:,} cannot fit"
    return f"{advice}. {rest}", Fix(id="batch_size", value=batch)


def _shares_that_fit(shortage: Shortage) -> tuple[float, float] | None:
    """Gives the share of the batch that is likely to fit, and the share past which this very moment fails.

    The step did not reach its peak. So the layers that had not run are taken to need as much as those that
    had, the backward pass two gradients as large as what was asked for, and a first update two moments for
    each weight. An evaluation keeps no layer's result, but a later layer may need four more of that size.
    """
    memory, room, used, asked = shortage.memory, shortage.room, shortage.used, shortage.asked
    if not (memory and room and used and asked) or shortage.standing is None:
        return None
    standing = min(used, max(shortage.standing, memory.parameters_bytes or 0))
    # The host is read after the failed operator has freed its temporaries. With them, the room was full.
    so_far = max(used + asked, room) - standing
    whole, later = so_far + 4 * asked, 0
    if shortage.trains or shortage.builds_graph:
        whole = round(so_far / (shortage.progress or 1)) + asked * (1 if shortage.phase == "backward" else 2)
    if shortage.trains:
        later = (memory.trainable_bytes or 0) * (1 if shortage.has_trained else 3)
    spare = room - standing - later
    return min(_FILL * spare / whole, _FILL), (room - standing) / so_far
