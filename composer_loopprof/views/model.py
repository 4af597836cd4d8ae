"""The text about the model and the whole job: step time, throughput, kernel time and goodput."""

from collections.abc import Iterator

from ..analysis.report import Lifetime, StreamReport
from ..phases import DECODING, PREFILL
from ..text import duration, flops
from .device_first import is_on_device
from .tables import paragraph, percent


def step_time(stream: StreamReport) -> str:
    """Gives the end of a stream's heading."""
    if not (step_s := stream.get("step_s")):
        return ""
    return f", step time {duration(step_s)}" + (" on the GPU" if is_on_device(stream) else "")


def throughput_line(stream: StreamReport) -> list[str]:
    if not (rates := stream.get("throughput")):
        return []
    facts = []
    if samples := rates["samples_per_s"]:
        facts.append(f"{_amount(samples)} samples/s")
    if tokens := rates["tokens_per_s"]:
        share = rates["padding_share"]
        facts.append(f"{_amount(tokens)} tokens/s" + (f" (without {share:.0%} padding)" if share else ""))
    if generated := rates["generated_tokens_per_s"]:
        facts.append(f"{_amount(generated)} generated tokens/s")
    if rate := rates["flops_per_s"]:
        facts.append(f"{flops(rate)}/s" + (f" (MFU {percent(rates['mfu'])})" if rates["mfu"] else ""))
    text = " ".join([f"Throughput: {', '.join(facts)}.", *(_generation(stream) if generated else ())])
    return paragraph(text, "  ", "    ") if facts else []


def _generation(stream: StreamReport) -> Iterator[str]:
    means = {row["name"]: row["mean_s"] or 0.0 for row in stream["markers"]}
    if PREFILL in means and DECODING in means:
        yield f"In a call, prefill takes {duration(means[PREFILL])} and decoding {duration(means[DECODING])}."
    if (share := stream["throughput"]["padding_share"] or 0.0) >= 0.005:
        yield f"{share:.0%} of the slots only wait for their batch's longest answer."


def kernel_classes(stream: StreamReport) -> list[tuple[str, float, float]]:
    """Gives each class of kernel that ran with its seconds and its share of kernel time, largest first."""
    gpu = stream.get("gpu")
    seconds = sorted(gpu.get("kernel_classes", {}).items(), key=lambda item: -item[1]) if gpu else []
    return [(name, time, time / gpu["kernel_s"]) for name, time in seconds if gpu and time]


def kernel_classes_line(stream: StreamReport) -> list[str]:
    listed = ", ".join(f"{name} {share:.0%}" for name, _, share in kernel_classes(stream) if share >= 0.02)
    return paragraph(f"Kernel time: {listed}.", "  ", "    ") if listed else []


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
