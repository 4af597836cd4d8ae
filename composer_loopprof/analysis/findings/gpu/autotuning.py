"""cuDNN's search for the fastest convolution, which it repeats for each new shape."""

from collections.abc import Iterator

from ....phases import LAUNCHING_PHASES
from ....text import without_numbers
from ....traces.call_sites import CallSite
from ....traces.node import Node
from ....traces.queries import Row, query
from ....traces.tree import Tree
from ...report import Fix
from ..base import Context, Finding, Prediction, Side
from ..prediction import operators_s
from .traced import Traced, described, traced_gpus

# What a step takes without the searches is an estimate, so the steps must be clearly longer than that.
SEARCH_SHARE = 0.25


class Searches(Row):
    """Convolutions that time their kernels. `seconds` is the host's, and `trials_s` the GPU's."""

    name: str
    module: str
    line: str
    is_in_first_step: bool
    seconds: float
    trials_s: float


@query(Searches)
def searches(tree: Tree) -> Iterator[Searches]:
    """A convolution waits for an event only to time a candidate."""
    last_waits: dict[Node | None, float] = {
        call.caller: call.ts
        for call in tree.device.calls
        if call.name.endswith("EventSynchronize") and call.caller and "conv" in call.caller.name
    }
    trials_s = dict.fromkeys(last_waits, 0.0)
    for work in tree.device.all if last_waits else ():
        if work.launch and work.launch.ts < last_waits.get(work.launch.caller, 0.0):
            trials_s[work.launch.caller] += work.seconds
    second_step = min((step.end for step in tree.steps), default=float("inf"))
    for call in filter(None, last_waits):
        module = without_numbers(call.module)
        yield Searches(call.name, module, call.line, call.ts < second_step, call.seconds, trials_s[call])


def autotuning(context: Context) -> Iterator[Finding]:
    """Finds searches that go on after start-up. In a run, the untraced steps must be slow too."""
    for traced in traced_gpus(context):
        rows, steps = traced.digest.rows(searches) or [], traced.digest.steps
        if not any(traced.stream or not row.is_in_first_step for row in rows):
            continue
        left_s = max(
            operators_s(traced.digest, without={row.name for row in rows}),
            traced.working_s - sum(row.trials_s for row in rows),
        )
        parts = {
            part: part.total_s
            for part in context.parts_of(traced.stream)
            if part.kind == "phase" and part.phase in LAUNCHING_PHASES
        }
        launching_s = sum(parts.values()) / traced.scale if traced.stream else traced.whole_s
        seconds = min(sum(row.seconds for row in rows), launching_s - left_s)
        if not traced.matters(seconds, SEARCH_SHARE):
            continue
        step_s = traced.stream.step_s if traced.stream else traced.whole_s / steps
        claim = traced.claim(
            seconds,
            SEARCH_SHARE,
            spread={part: total_s * seconds / launching_s for part, total_s in parts.items()},
            side=Side.EITHER,
            prediction=Prediction(step_s, step_s - seconds / steps, None),
        )
        first = max(rows, key=lambda row: (row.name != "aten::convolution_backward", row.seconds))
        source = CallSite(first.name, first.line, first.module, first.module, first.count, first.seconds)
        evidence = (
            f"cuDNN searches for the fastest kernel {sum(row.count for row in rows) / steps:,.0f} times a "
            f"step, for example for {described(source)}, because the shapes keep changing. "
            f"That takes {traced.amount(seconds)}"
        )
        title, fix = "cuDNN searches again for each new shape", Fix(id="cudnn_benchmark", value=False)
        yield traced.finding(
            "autotuning", title, claim, evidence, _advice(traced), source, subject="cudnn.benchmark", fix=fix
        )


def _advice(traced: Traced) -> str:
    change = "Set torch.backends.cudnn.benchmark = False"
    if traced.stream and traced.stream.trainer == "lightning":
        change = "Pass benchmark=False to the Trainer"
    return f"{change}, or pad the batches to a few fixed shapes. Other kernels may round differently."
