"""The page's roofline plot: the report's costliest operators, placed against the card's limits."""

from collections import Counter
from typing import Any

from ...analysis.peaks import card_of
from ...analysis.report import StreamReport
from ...analysis.roofline import bound_of, precision_of
from ...analysis.sections.roofline import NEAR, at_the_limit
from ...traces.digest import Digest
from ...traces.operator_calls import operator_calls

_PLOTTED = 10


def roofline_plot(stream: StreamReport, digest: Digest) -> dict[str, Any] | None:
    """An operator without FLOPs has no place in the plot, and only its nearness to the memory's limit."""
    roofline = stream.get("roofline")
    if not roofline or not roofline["operators"] or not (card := card_of(roofline["card"])):
        return None
    calls = [row for row in digest.rows(operator_calls) or [] if bound_of(row, card)]
    operators: list[dict[str, Any]] = [dict(row) for row in roofline["operators"][:_PLOTTED]]
    for operator in (one for one in operators if one["flops_per_s"]):
        own = [row for row in calls if row.name == operator["name"]]
        precisions = Counter[str]()
        for row in own:
            precisions[precision_of(row, card)] += round(row.flops)
        operator["precision"] = precisions.most_common(1)[0][0]
        operator["flops_per_byte"] = sum(row.flops for row in own) / sum(row.bytes for row in own)
    return {"card": card, "near": NEAR, "operators": operators, "summary": at_the_limit(stream)}
