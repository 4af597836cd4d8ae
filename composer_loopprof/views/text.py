"""The text report: what matters first, in 100 columns."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..analysis.report import (
    CallRow,
    FindingRow,
    Overhead,
    Report,
    RunFacts,
    Stats,
    StreamReport,
    TraceRow,
    WorkRow,
)
from ..analysis.results import Analysis
from ..analysis.sections import tables_of
from ..text import counted, duration, module_name, printable, ranges
from .device_first import device_first, is_on_device
from .hot_lines import hot_lines_section
from .memory import memory_section
from .model import kernel_classes, lifetime_line, step_time, throughput_line
from .modules import modules_table
from .no_findings import without_findings
from .rollouts import rollout_lines
from .state import state_section
from .tables import WIDTH, bar, join_sections, notices, paragraph, percent, seconds, section_table, table

_ROWS = 8
_FEW = 5
# Steps that are so much longer than the step time need a word on why the two differ.
NOTABLY_LONGER = 1.05
_IDLE = {
    "data": "the host waited for a batch",
    "host_sync": "the host had waited for the GPU, and lost its lead",
    "launch": "the host launched work too slowly",
    "host_code": "the host was busy with something else",
    "other": "queued work did not start, or a CUDA call took long",
}


def render_text(analysis: Analysis) -> str:
    return join_sections(_sections(analysis))


def _sections(analysis: Analysis) -> Iterator[list[str]]:
    report = analysis.report
    if trace := report.get("trace"):
        which = f", rank {trace['rank']} of {len(trace['ranks']):,} read" if len(trace["ranks"]) > 1 else ""
        yield paragraph(f"{trace['path']}: {counted(trace['steps'], 'step')}{which}")
        yield notices((*report["damage"], *report["warnings"]))
        yield limit_lines(analysis)
        yield findings_section(report["findings"], "total") or paragraph(without_findings(analysis))
        yield not_checked_section(report)
        yield modules_table(trace.get("modules", []))
        yield from _traced_work(trace)
        yield memory_section(analysis.memory)
        yield from map(section_table, tables_of(report, None))
        return
    if analysis.dumps:
        folder, ranks = analysis.dumps
        yield paragraph(f"{folder}: flight recorder dumps of {counted(len(ranks), 'rank')}")
        yield notices((*report["damage"], *report["warnings"]))
        yield findings_section(report["findings"]) or paragraph(without_findings(analysis))
        return
    if analysis.snapshot:
        yield paragraph(f"{analysis.snapshot}: a snapshot of torch's CUDA allocator")
        yield findings_section(report["findings"]) or paragraph(without_findings(analysis))
        yield not_checked_section(report)
        yield memory_section(analysis.memory)
        return
    run = report["run"]
    if run:
        yield [*_heading(run), *state_section(analysis.statuses, report.get("error"))]
    yield notices((*report.get("damage", ()), *report["warnings"]))
    if not run or not report["streams"]:
        yield findings_section(report["findings"])
        yield ["No step has been timed."]
        return
    yield limit_lines(analysis)
    yield findings_section(report["findings"]) or paragraph(without_findings(analysis))
    yield not_checked_section(report)
    for name, stream in sorted(report["streams"].items(), key=lambda item: -item[1]["wall_s"]):
        split = rollout_lines(name, stream)
        stream, total = device_first(stream), "host" if is_on_device(stream) else "total"
        yield [*_stream_heading(name, stream), *_phases(stream), *split, *throughput_line(stream)]
        yield _calls("callback", stream["callbacks"], stream["wall_s"], total)
        yield _calls("marker", stream["markers"], stream["wall_s"], total)
        if "other" in stream["phases"] and stream["phases"]["other"]["share"] > 0.1:
            yield _calls("other, between events", stream["between_events"], stream["wall_s"], total, _FEW)
        yield hot_lines_section(stream)
        yield _slowest_steps(stream)
        yield modules_table(stream.get("modules", []))
        yield from _traced_work(stream)
        yield from map(section_table, tables_of(report, name))
    yield from map(section_table, tables_of(report, None))
    yield memory_section(analysis.memory)
    yield lifetime_line(report.get("lifetime"))
    yield _traces(report["traces"], run["folder"])
    yield _overhead(report["overhead"], list(report["streams"].values()))
    if others := report["other_runs"]:
        listed = "; ".join(f"{other['number']}: {other['name']}, {other['started']}" for other in others[-5:])
        yield paragraph(f"This folder has {counted(len(others), 'other run')} (choose with --run). {listed}")


def limit_lines(analysis: Analysis) -> list[str]:
    """Says what limits the longest stream on a GPU. If that is not known, "Not checked" says why."""
    name, limit = next(iter(analysis.limits.items()), ("", None))
    if not limit or not limit.name:
        return []
    text = f"{limit.headline}. {limit.evidence}"
    return paragraph(
        f"In {name}, {text[0].lower()}{text[1:]}" if name in analysis.report["streams"] else text
    )


def not_checked_section(report: Report) -> list[str]:
    lines = [line for text in report.get("not_checked", ()) for line in paragraph(text, "  - ", "    ")]
    return ["Not checked", *lines] if lines else []


def _heading(run: RunFacts) -> list[str]:
    facts = [run["host"], f"started {run['started']}", run["machine"].get("gpu")]
    if run["world_size"] > 1:
        facts.append(f"rank {run['rank']} of {run['world_size']}")
    if len(run["ranks"]) < run["world_size"]:
        facts.append(f"only {counted(len(run['ranks']), 'rank')} read")
    if run["attempts"] > 1:
        facts.append(counted(run["attempts"], "attempt"))
    return paragraph(f"Run {run['name']} ({', '.join(filter(None, facts))})")


def findings_section(findings: list[FindingRow], whole: str = "this run") -> list[str]:
    lines = ["What to fix"] if findings else []
    for number, finding in enumerate(findings, start=1):
        at_stake = f", {duration(finding['seconds'])} at stake in {whole}" if finding["seconds"] else ""
        lines.append(f"{number:3}. {finding['kind']}{at_stake}")
        lines += paragraph(finding["evidence"], "     ", "     ")
        lines += paragraph(finding["advice"], "     -> ", "        ")
    return lines


def _stream_heading(name: str, stream: StreamReport) -> list[str]:
    text = f"{name}: {counted(stream['steps'], 'step')} in {duration(stream['wall_s'])}"
    text += step_time(stream)
    if stream["traced_steps"]:
        text += f" ({stream['traced_steps']:,} under torch.profiler)"
    return [*paragraph(text), *paragraph(stream.get("step_definition", ""), "  ", "  ")]


def _longest(row: Stats) -> str:
    return "-" if row["max_s"] is None else f"{duration(row['max_s'])} ({row['max_step']})"


def _phases(stream: StreamReport) -> list[str]:
    rows = []
    for name, row in sorted(stream["phases"].items(), key=lambda item: -item[1]["total_s"]):
        spread = [seconds(row["mean_s"]), seconds(row["p50_s"]), seconds(row["p95_s"]), _longest(row)]
        share = row["share"]
        rows.append([name, duration(row["total_s"]), percent(share), *spread, *_on_host(row), bar(share)])
    total, host = ("device", ["host"]) if is_on_device(stream) else ("total", [])
    header = ["phase", total, "share", "mean", "p50", "p95", "max (step)", *host, ""]
    lines = table(header, rows, left=(0, len(header) - 1))
    means_s = sum(row["mean_s"] or 0.0 for row in stream["phases"].values())
    if means_s > NOTABLY_LONGER * (stream.get("step_s") or means_s):
        lines.append(
            "  These times include start-up and traced steps. The step time and the findings do not."
        )
    if waits := stream.get("data_wait"):
        lost, covered = duration(waits["lost_s"]), duration(waits["covered_s"])
        lines.append(f"  Data wait: {lost} on the GPU; up to {covered} was covered by queued work.")
    return lines


def _on_host(row: Mapping[str, Any]) -> list[str]:
    """Gives the side column of a row whose figures are the GPU's."""
    return [duration(row["host_s"])] if "host_s" in row else []


def _calls(title: str, rows: list[CallRow], wall: float, total: str, most: int = _ROWS) -> list[str]:
    """Lists the largest rows. `total` heads their totals, unless those are the GPU's."""

    def label(row: CallRow) -> str:
        return f"{row['name']} at {row['event']}" if row.get("event") else row["name"]

    called = [row for row in rows if row["count"]]
    shown = [row for row in called[:most] if title == "marker" or row["total_s"] >= 0.001 * wall]
    cells = [
        [
            label(row),
            duration(row["total_s"]),
            percent(row["total_s"] / wall),
            f"{row['count']:,}",
            seconds(row["mean_s"]),
            seconds(row["p95_s"]),
            _longest(row),
            *_on_host(row),
        ]
        for row in shown
    ]
    total, host = ("device", ["host"]) if any(map(_on_host, shown)) else (total, [])
    header = [title, total, "share", "calls", "mean", "p95", "max (step)", *host]
    lines = table(header, cells) if shown else []
    if rest := called[len(shown) :]:
        what = f"and {len(rest)} more" if shown else f"{title}: {counted(len(rest), 'small row')}"
        lines.append(f"  {what}, {duration(sum(row['total_s'] for row in rest))} together")
    if idle := [label(row) for row in rows if not row["count"]]:
        lines += paragraph(f"not triggered: {', '.join(idle)}", "  ", "    ")
    return lines


def _slowest_steps(stream: StreamReport) -> list[str]:
    """Lists the slowest steps, if they are clearly slower than the median."""
    rows = []
    for row in stream["slowest_steps"][:_FEW]:
        cause = row["cause"]
        if row["start_up"]:
            cause += " (start-up)"
        elif row["traced"]:
            cause += " (traced)"
        if row["seconds"] > 1.25 * (stream["step"]["p50_s"] or 0):
            rows.append([row["step"], row["epoch"], duration(row["seconds"]), cause])
    return table(["slowest step", "epoch", "time", "cause"], rows, left=(0, 3)) if rows else []


def _traced_work(source: StreamReport) -> Iterator[list[str]]:
    if gpu := source["gpu"]:
        whole = gpu["busy_s"] + gpu["copy_s"] + gpu["idle_s"] or 1.0
        text = (
            f"GPU in traced steps: busy {duration(gpu['busy_s'])} ({gpu['busy_s'] / whole:.0%}), "
            f"copying {duration(gpu['copy_s'])}, idle {duration(gpu['idle_s'])}; "
            f"{counted(gpu['kernels'], 'kernel')} take {duration(gpu['kernel_s'])}."
        )
        if gpu["communication_kernels"]:
            exposed = duration(gpu["exposed_communication_s"])
            text += f" Communication takes {duration(gpu['communication_s'])}; "
            text += f"{exposed} is not hidden by compute."
        if carried_over := gpu.get("carried_over_s"):
            text += f" Of the kernels' time, {duration(carried_over)} was queued before the trace began."
        yield paragraph(text, "  ", "  ")
        causes = sorted(gpu.get("idle_causes", {}).items(), key=lambda item: -item[1])
        if idle := [
            [name, duration(time), percent(time / whole), _IDLE[name]] for name, time in causes if time
        ]:
            yield table(["GPU idle", "time", "share", "because"], idle, left=(0, 3))
        if classes := [
            [name, duration(time), percent(share), bar(share)] for name, time, share in kernel_classes(source)
        ]:
            yield table(["kernels by class", "time", "share", ""], classes, left=(0, 3))
    if kernels := [
        [row["short_name"], row["operator"] or "-", module_name(row["module"] or "-"), *_self_time(row)]
        for row in source["kernels"][:_FEW]
    ]:
        header = ["kernel (traced steps)", "operator", "mostly in", "phase", "self time", "calls"]
        yield table(header, kernels, left=(0, 1, 2, 3))
    if operators := [[row["name"], *_self_time(row)] for row in source["operators"][:_FEW]]:
        yield table(["operator (traced steps)", "phase", "self time", "calls"], operators, left=(0, 1))


def _self_time(row: WorkRow) -> list[str]:
    return [row["phase"] or "-", duration(row["self_s"]), f"{row['count']:,}"]


def _traces(traces: list[TraceRow], folder: str) -> list[str]:
    """Lists the newest traces. Paths are never cut or wrapped, so that they can be copied."""
    if not traces:
        return []
    which = f", the last {_FEW}," if len(traces) > _FEW else ""
    lines = [f"{counted(len(traces), 'trace')}{which} in {printable(folder)}"]
    for trace in traces[-_FEW:]:
        facts = [trace["stream"], f"steps {ranges(trace['steps'])}"]
        if trace["partial"]:
            facts.append("partial")
        if trace["reason"] != "schedule":
            facts.append(trace["reason"])
        path, about = printable(trace["path"].removeprefix(f"{folder}/")), f"({', '.join(facts)})"
        line = f"  {path}  {printable(about)}"
        lines += [line] if len(line) <= WIDTH else [f"  {path}", *paragraph(about, "    ", "    ")]
    return lines


def _overhead(cost: Overhead, streams: list[StreamReport]) -> list[str]:
    text = f"The profiler cost {duration(cost['total_s'])} ({percent(cost['share'] or 0)}): "
    text += f"{duration(cost['saving_s'])} to start and save traces, "
    if cost["traced_steps_s"] is not None:
        text += f"{duration(cost['traced_steps_s'])} in slower traced steps, "
    if cost["after_tracing_s"] is not None:
        text += f"about {duration(cost['after_tracing_s'])} in slower launches after the first trace, "
    if cost["start_and_end_s"] is not None:
        text += f"{duration(cost['start_and_end_s'])} to start up and to finish its files, "
    if cost["sampling_s"] is not None:
        text += f"about {duration(cost['sampling_s'])} to sample stacks, "
    text += f"and about {duration(cost['timing_s'])} to time all steps."
    if any(stream["traced_steps"] for stream in streams) and cost["traced_steps_s"] is None:
        text += " What tracing added to its steps could not be told from their own time, and is not counted."
    if slower := cost["slower_after_cycle"]:
        text += f" Steps stayed {slower:.0%} slower after the first cycle."
    if (slower and any(map(is_on_device, streams))) or cost["after_tracing_s"] is not None:
        text += (
            " On a GPU, CUPTI stays attached after a trace and slows each launch. Trace later or with "
            "auto_schedule(), or try TEARDOWN_CUPTI=1 (not with CUDA graphs)."
        )
    return paragraph(text)
