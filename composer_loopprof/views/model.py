"""The text about the model and the whole job: throughput, FLOPs, compiles and goodput."""

from ..analysis.report import CompileRow, Lifetime, StreamReport
from ..text import counted, duration, flops
from .tables import paragraph, percent, table

_FEW = 5


def throughput_line(stream: StreamReport) -> list[str]:
    if not (rates := stream.get("throughput")):
        return []
    facts = []
    if samples := rates["samples_per_s"]:
        facts.append(f"{_amount(samples)} samples/s")
    if tokens := rates["tokens_per_s"]:
        share = rates["padding_share"]
        facts.append(f"{_amount(tokens)} tokens/s" + (f" (without {share:.0%} padding)" if share else ""))
    if rate := rates["flops_per_s"]:
        facts.append(f"{flops(rate)}/s" + (f" (MFU {percent(rates['mfu'])})" if rates["mfu"] else ""))
    return paragraph(f"Throughput: {', '.join(facts)}.", "  ", "    ") if facts else []


def rates_table(stream: StreamReport) -> list[str]:
    """Lists the operators with a formula that take longest, and says how much had none."""
    if not (count := stream.get("flop_count")):
        return []
    cells = [
        [
            row["name"],
            row["shapes"],
            duration(row["seconds"]),
            f"{row['count']:,}",
            f"{flops(row['flops_per_s'])}/s",
        ]
        for row in count["rates"][:_FEW]
    ]
    per_step = stream["throughput"]["flops_per_step"] if "throughput" in stream else None
    text = f"A step has {flops(per_step)}. " if per_step else ""
    text += f"Operators with no formula for their FLOPs take {count['uncounted_share']:.0%} of operator time."
    header = ["operator (traced steps)", "inputs", "time", "calls", "rate"]
    return [*(table(header, cells, left=(0, 1)) if cells else []), *paragraph(text, "  ", "  ")]


def compiles_table(compiles: list[CompileRow] | None) -> list[str]:
    """Lists the longest compiles, in the order in which they came."""
    if not compiles:
        return []
    longest = sorted(range(len(compiles)), key=lambda at: -compiles[at]["seconds"])[:_FEW]
    rows = [compiles[at] for at in sorted(longest)]
    cells = [[row["stream"], row["step"], duration(row["seconds"]), row["reason"]] for row in rows]
    whole = f"{counted(len(compiles), 'compile')} in {duration(sum(row['seconds'] for row in compiles))}"
    heading = f"torch.compile: {whole}" + (f"; the {_FEW} longest" if len(compiles) > _FEW else "")
    return [heading, *table(["stream", "step", "time", "reason"], cells, left=(0, 3))]


def lifetime_line(lifetime: Lifetime | None) -> list[str]:
    if not lifetime:
        return []
    wall_s = lifetime["wall_s"]
    parts = sorted(lifetime["parts"].items(), key=lambda part: -part[1])
    listed = ", ".join(
        f"{name.replace('_', '-')} {duration(seconds)}"
        for name, seconds in parts
        if seconds >= 0.005 * wall_s
    )
    return paragraph(f"Wall time: {duration(wall_s)}, goodput {lifetime['goodput']:.0%}: {listed}.", "", "  ")


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
