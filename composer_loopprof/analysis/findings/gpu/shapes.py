"""Tensors whose sizes or layout keep the fastest kernels from running."""

from collections.abc import Iterator

from ....traces.operator_calls import OperatorCalls
from ...report import Fix
from ..base import Context, Finding
from .kernels import CHANGES_ROUNDING, VOLTA, BusyGpu, busy_gpus, largest

# Tensor cores are fastest if each row of a matrix begins at a multiple of 16 bytes.
_MULTIPLES = {"half": 8, "tf32": 4}
# A large size costs little more at a multiple of a whole tile.
_TILE, _LARGE = 64, 1000
# An odd size is harmless in some kernels, so it counts only where a call takes this much longer than usual.
_SLOWER = 1.5
# What the other layout is taken to save of a slow convolution, if no kernel's name shows a transposition.
_LAYOUT_SHARE = 0.3

_CHANNELS_LAST = {
    "composer": "Pass algorithms=[ChannelsLast()] to the Trainer",
    "fastai": "Give the Learner cbs=ChannelsLast()",
}


def unaligned_shapes(context: Context) -> Iterator[Finding]:
    """Finds slow products and convolutions whose weights have a size that tensor cores do not take."""
    for gpu in busy_gpus(context):
        odd = {(row.module, size) for row in gpu.rows for size in _odd_sizes(row, gpu)}
        sizes = {
            row: max(found)
            for row in gpu.rows
            if row.flops and row.seconds > _SLOWER * gpu.usual_s(row) and gpu.precision(row) in _MULTIPLES
            if (found := [size for shape in row.shapes for size in shape if (row.module, size) in odd])
        }
        if gpu.capability < VOLTA or not sizes:
            continue
        savings = {row: row.seconds - gpu.usual_s(row) for row in sizes}
        size = largest(savings, sizes.__getitem__)
        others = sorted(set(sizes.values()) - {size}, reverse=True)[:3]
        place = {row: seconds for row, seconds in savings.items() if sizes[row] == size}
        too = "".join(f", and {_aligned(other):,} for {other:,}" for other in others)
        resize = f": for a vocabulary, call model.resize_token_embeddings({_aligned(size)})"
        how = gpu.in_trainer({"transformers": resize}, "") if size > _LARGE else ""
        yield from gpu.finding(
            "unaligned_shapes",
            "A size does not suit the tensor cores",
            savings,
            f"the size {size:,}{gpu.inside(place)} is no multiple of 8, so slower kernels run. They take",
            f"Use {_aligned(size):,} in place of {size:,}{too}{how}. That adds weights, so it changes the "
            "results a little, and the shapes in checkpoints.",
            place=gpu.place(place),
            subject=str(size),
            fix=Fix(id="aligned_size", value=_aligned(size)),
        )


def _odd_sizes(row: OperatorCalls, gpu: BusyGpu) -> list[int]:
    """Lists those of a forward call's second factor, or of a convolution's channels. Rows may be odd."""
    multiple = _MULTIPLES.get(gpu.precision(row))
    if not (multiple and row.flops and len(row.shapes) > 1) or row.stage != "forward" or row.attention:
        return []
    weights = row.shapes[2 if "add" in row.name and len(row.shapes) > 2 else 1]
    sizes = {"matmul": weights[-2:], "convolution": weights[:2]}.get(row.kind, ())
    return [size for size in sizes if size % multiple and size > 8]  # an image's 3 colours must stay


def _aligned(size: int) -> int:
    return size + -size % (_TILE if size > _LARGE else _MULTIPLES["half"])


def memory_layout(context: Context) -> Iterator[Finding]:
    """Finds images in channels-first layout. Tensor cores take the other, and batch norm is faster in it."""
    for gpu in busy_gpus(context):
        rows = [row for row in gpu.rows if row.is_channels_first]
        convolutions = [row for row in rows if row.kind == "convolution" and gpu.precision(row) in _MULTIPLES]
        if gpu.capability < VOLTA or not convolutions:
            continue
        savings = {
            row: row.transposing_s or min(_LAYOUT_SHARE * row.seconds, row.seconds - gpu.usual_s(row))
            for row in convolutions
        }
        norms = {row: row.seconds - gpu.usual_s(row) for row in rows if row.kind == "normalization"}
        is_3d = any(len(shape) == 5 for row in convolutions for shape in row.shapes)
        layout = "channels_last_3d" if is_3d else "channels_last"
        change = f"Call model.to(memory_format=torch.{layout}), and the same on each batch"
        inside = gpu.inside(savings | norms)
        yield from gpu.finding(
            "memory_layout",
            "Images are in the slower layout",
            savings | norms,
            f"convolutions{' and batch norms' * bool(norms)}{inside and f', above all{inside},'} work on "
            "channels-first tensors for",
            f"{change if is_3d else gpu.in_trainer(_CHANNELS_LAST, change)}. {CHANGES_ROUNDING}",
            subject="channels first",
            fix=Fix(id="memory_format", value=layout),
        )
