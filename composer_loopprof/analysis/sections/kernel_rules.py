"""What the rules on a busy GPU could not check in a trace."""

from collections.abc import Iterator

from ...traces.digest import Digest
from ...traces.operator_calls import operator_calls
from ..findings.base import LEAST_SHARE
from ..peaks import card_of
from ..report import Report
from ..run import RunData

_WHAT = "Fusion, sizes, layout, recomputation and slow kernels"
# With less of the kernel time in torch's own operators, the rules have seen too little.
_SEEN_SHARE = 0.5


def unseen_kernels(report: Report, data: RunData) -> Iterator[str]:
    sentences = (one for digest in data.digests.values() for one in unchecked_in(digest, is_run=True))
    yield from dict.fromkeys(sentences)


def unchecked_in(digest: Digest, is_run: bool) -> Iterator[str]:
    rows, detail = digest.rows(operator_calls), digest.gpu_detail
    if not detail or rows == []:
        return
    if rows is None:
        yield f"{_WHAT}: the run's trace files are gone, and its record is too old to tell."
        return
    whole_s = sum(row.seconds for row in rows)
    in_operators_s = sum(row.seconds for row in rows if row.name.startswith(("aten::", "triton_")))
    if in_operators_s < _SEEN_SHARE * whole_s:
        yield (
            f"{_WHAT}: {1 - in_operators_s / whole_s:.0%} of the kernel time is in CUDA graphs or custom "
            "kernels, whose work is not known. Trace a few steps without graphs."
        )
    elif not any(row.shapes for row in rows):
        setting = "torch_prof_record_shapes=True" if is_run else "record_shapes=True in torch.profiler"
        yield f"{_WHAT}: the trace has no shapes. Set {setting}."
    elif not card_of(detail.device_name):
        yield (
            f"The limits of {detail.device_name or 'this GPU'} are not known. Kernels were judged against "
            "the fastest in the trace, so some slow ones may have passed."
        )
    recomputed_s = sum(row.seconds for row in rows if row.stage == "recomputed")
    if recomputed_s > LEAST_SHARE * whole_s and not (is_run or digest.packed_memory):
        yield (
            "Whether activation checkpointing is needed: the trace does not tell how much memory is free. "
            "Set profile_memory=True in torch.profiler."
        )
