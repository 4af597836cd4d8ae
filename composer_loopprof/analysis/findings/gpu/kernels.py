"""What the rules on a busy GPU share: its operators' calls, and a finding made from what a change saves."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ....text import duration, module_name
from ....traces.call_sites import CallSite
from ....traces.operator_calls import OperatorCalls, is_fp32_product
from ...peaks import Card, card_of
from ...roofline import estimated_card, precision_of, usual_s
from ..base import LEAST_SHARE, Context, Finding, Side
from ..prediction import predict_faster_gpu
from .traced import Traced, function_name, traced_gpus, where_of

# Compute capabilities: the first with tensor cores, and the first with bf16 and TF32.
VOLTA, AMPERE = 7, 8
CHANGES_ROUNDING = "That changes the rounding a little."
# However little it does, a kernel takes about this long.
_SHORTEST_KERNEL_S = 4e-6

# The seconds of each row that a change saves.
Savings = dict[OperatorCalls, float]


@dataclass(frozen=True)
class BusyGpu:
    """A GPU's traced steps, with the calls of the model and the optimizer."""

    traced: Traced
    rows: list[OperatorCalls]

    @cached_property
    def card(self) -> Card | None:
        return card_of(self.traced.detail.device_name) or estimated_card(self.rows)

    @property
    def capability(self) -> int:
        return self.traced.detail.compute_capability or 0

    def in_trainer(self, changes: dict[str, str], otherwise: str) -> str:
        """Chooses how to word a change, by the name of the job's host."""
        stream = self.traced.stream
        return changes.get(stream.trainer if stream else "", otherwise)

    def precision(self, row: OperatorCalls) -> str:
        return precision_of(row, self.card) if self.card else row.precision

    def usual_s(self, row: OperatorCalls, precision: str = "", size: float = 1.0) -> float:
        """Gives a row's time with well-made kernels, for another type of `size` times the bytes if given.

        That is its measured time if it is as fast already, or if its work or the card is not known.
        """
        precision = precision or self.precision(row)
        if not self.card or not row.bytes or (row.flops and not precision):
            return row.seconds
        seconds = usual_s(row.kind, self.card, precision, row.flops, size * row.bytes)
        return min(row.seconds, max(seconds, row.kernels * _SHORTEST_KERNEL_S))

    def place(self, savings: Savings) -> CallSite:
        """Gives the module and the line that save most, with their main operator."""
        placed = {row: seconds for row, seconds in savings.items() if row.module or row.line} or savings
        module, line = largest(placed, lambda row: (row.module, row.line))
        there = {row: seconds for row, seconds in savings.items() if (row.module, row.line) == (module, line)}
        name, seconds = largest(there, lambda row: row.name), sum(row.seconds for row in there)
        return CallSite(name, line, module, module, sum(row.count for row in there), seconds)

    def inside(self, savings: Savings) -> str:
        """Words that place as " in blocks.*.mlp", or is empty if the trace does not tell it."""
        place = self.place(savings)
        where = where_of(place)
        names = (module_name(place.module), where and function_name(where))
        return "".join(f" in {name}" for name in names if name)

    def finding(
        self,
        kind: str,
        title: str,
        savings: Savings,
        what: str,
        advice: str,
        *,
        least_share: float = LEAST_SHARE,
        spared_launches: float = 0.0,
        place: CallSite | None = None,
        **rest: Any,
    ) -> Iterator[Finding]:
        """Yields a finding if the savings are `least_share` of a step, and the host lets it get shorter.

        Args:
            what: Begins the evidence, which goes on with the rows' time.
            spared_launches: How many of the traced steps' launches the change removes.
        """
        traced, saved_s = self.traced, sum(savings.values())
        prediction = predict_faster_gpu(traced, saved_s, spared_launches)
        whole_s = prediction.step_s * traced.digest.steps if prediction else traced.whole_s
        seconds = min(saved_s, prediction.gain_s * traced.digest.steps) if prediction else saved_s
        if (
            saved_s < least_share * whole_s
            or seconds < LEAST_SHARE * whole_s
            or not traced.matters(seconds, 0)
        ):
            return
        claim = replace(
            traced.claim(seconds, LEAST_SHARE, side=Side.GPU, prediction=prediction),
            # What earlier findings leave of the savings must still reach the share.
            least_s=seconds * traced.scale * least_share * whole_s / saved_s,
            operators={row: part_s / row.seconds for row, part_s in savings.items()},
            spares_launches=bool(spared_launches),
        )
        taken, saved = traced.amount(seconds_of(savings)), duration(seconds / (traced.digest.steps or 1))
        evidence = (
            f"{what} {taken}, and a fix saves {'all' if traced.amount(seconds) == taken else saved} of that"
        )
        idle_s = prediction.gain_s - saved_s / traced.digest.steps if prediction else 0.0
        if prediction and idle_s > LEAST_SHARE * prediction.step_s:
            evidence += f". With fewer launches, the GPU also waits {duration(idle_s)} less for the host"
        place = place or self.place(savings)
        if not (place.frame or place.module or traced.stream):
            advice += " To see the module and the line, set with_stack=True in torch.profiler."
        yield traced.finding(kind, title, claim, evidence, advice, place, **rest)


def busy_gpus(context: Context) -> Iterator[BusyGpu]:
    for traced in traced_gpus(context):
        rows = context.operators[traced.stream.name if traced.stream else ""]
        if rows is None:  # the traces are gone, and only the kernels' names are left
            rows = [
                OperatorCalls(name="products", kind="matmul", stage="", precision="float", seconds=one.self_s)
                for one in traced.digest.kernels
                if is_fp32_product(one.name)
            ]
        yield BusyGpu(traced, [row for row in rows if row.seconds and row.stage != "other"])


def seconds_of(rows: Iterable[OperatorCalls]) -> float:
    return sum(row.seconds for row in rows)


def largest(savings: Savings, key: Callable[[OperatorCalls], Any]) -> Any:
    """Gives the key whose rows save most together."""
    totals: defaultdict[Any, float] = defaultdict(float)
    for row, seconds in savings.items():
        totals[key(row)] += seconds
    return max(totals, key=totals.__getitem__)
