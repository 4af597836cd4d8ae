"""The text about the model and the whole job: throughput, modules, compiles and goodput."""

from ..analysis.report import StreamReport
from .tables import paragraph


def throughput_line(stream: StreamReport) -> list[str]:
    if not (rates := stream.get("throughput")):
        return []
    facts = []
    if samples := rates["samples_per_s"]:
        facts.append(f"{_amount(samples)} samples/s")
    if tokens := rates["tokens_per_s"]:
        share = rates["padding_share"]
        facts.append(f"{_amount(tokens)} tokens/s" + (f" (without {share:.0%} padding)" if share else ""))
    return paragraph(f"Throughput: {', '.join(facts)}.", "  ", "    ") if facts else []


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
