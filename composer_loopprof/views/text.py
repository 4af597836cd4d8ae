"""The text report: what matters first, in 100 columns."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..analysis.report import (
    CallRow,
    CollectiveRow,
    FindingRow,
    Overhead,
    Report,
    RunFacts,
    Stats,
    StreamReport,
    TraceRow,
)
from ..analysis.status import RankStatus
from ..text import counted, duration, printable, ranges
from .device_first import device_first, is_on_device
from .hot_lines import hot_lines_section
from .model import compiles_table, lifetime_line, rates_table, throughput_line
from .modules import modules_table
from .no_findings import without_findings as without_findings
from .state import state_section
from .tables import WIDTH, bar, join_sections, notices, paragraph, percent, seconds, table

_ROWS = 8
_FEW = 5
_IDLE = {
    "data": "the host waited for a batch",
    "host_sync": "the host had waited for the GPU, and lost its lead",
    "launch": "the host launched work too slowly",
    "host_code": "the host was busy with something else",
    "other": "queued work did not start, or a CUDA call took long",
}


def render_text(report: Report, statuses: list[RankStatus]) -> str:
    return join_sections(_sections(report, statuses))


def _sections(report: Report, statuses: list[RankStatus]) -> Iterator[list[str]]:
    if trace := report.get("trace"):
        which = f", rank {trace['rank']} of {len(trace['ranks']):,} read" if len(trace["ranks"]) > 1 else ""
        yield paragraph(f"{trace['path']}: {counted(trace['steps'], 'step')}{which}")
        yield notices((*report["damage"], *report["warnings"]))
        yield findings_section(report["findings"])
        yield modules_table(trace.get("modules", []))
        yield from _traced_work(trace)
        yield rates_table(trace)
        yield _collectives(report["collectives"])
        return
    run = report["run"]
    if run:
        yield [*_heading(run), *state_section(statuses)]
    yield notices((*report.get("damage", ()), *report["warnings"]))
    if not run or not report["streams"]:
        yield ["No step has been timed."]
        return
    yield findings_section(report["findings"]) or paragraph(without_findings(report))
    yield _not_checked(report)
    for name, stream in sorted(report["streams"].items(), key=lambda item: -item[1]["wall_s"]):
        stream, total = device_first(stream), "host" if is_on_device(stream) else "total"
        yield [*_stream_heading(name, stream), *_phases(stream), *throughput_line(stream)]
        yield _calls("callback", stream["callbacks"], stream["wall_s"], total)
        yield _calls("marker", stream["markers"], stream["wall_s"], total)
        if "other" in stream["phases"] and stream["phases"]["other"]["share"] > 0.1:
            yield _calls("other, between events", stream["between_events"], stream["wall_s"], total, _FEW)
        yield hot_lines_section(stream)
        yield _slowest_steps(stream)
        yield modules_table(stream.get("modules", []))
        yield from _traced_work(stream)
        yield rates_table(stream)
    yield _collectives(report.get("collectives"))
    yield compiles_table(report.get("compiles"))
    yield lifetime_line(report.get("lifetime"))
    yield _traces(report["traces"], run["folder"])
    yield _overhead(report["overhead"], any(stream["traced_steps"] for stream in report["streams"].values()))
    if others := report["other_runs"]:
        listed = "; ".join(f"{other['number']}: {other['name']}, {other['started']}" for other in others[-5:])
        yield paragraph(f"This folder has {counted(len(others), 'other run')} (choose with --run). {listed}")


def _not_checked(report: Report) -> list[str]:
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


def findings_section(findings: list[FindingRow]) -> list[str]:
    lines = ["What to fix"] if findings else []
    for number, finding in enumerate(findings, start=1):
        at_stake = f", {duration(finding['seconds'])} at stake" if finding["seconds"] else ""
        lines.append(f"{number:3}. {finding['kind']}{at_stake}")
        lines += paragraph(finding["evidence"], "     ", "     ")
        lines += paragraph(finding["advice"], "     -> ", "        ")
    return lines


def _stream_heading(name: str, stream: StreamReport) -> list[str]:
    text = f"{name}: {counted(stream['steps'], 'step')} in {duration(stream['wall_s'])}"
    if stream["steps"]:
        text += f", median step {seconds(stream['step']['p50_s'])}"
        text += " on the GPU" if is_on_device(stream) else ""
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
            text += f" Kernels of {duration(carried_over)} have no launch in the trace."
        yield paragraph(text, "  ", "  ")
        causes = sorted(gpu.get("idle_causes", {}).items(), key=lambda item: -item[1])
        if idle := [
            [name, duration(time), percent(time / whole), _IDLE[name]] for name, time in causes if time
        ]:
            yield table(["GPU idle", "time", "share", "because"], idle, left=(0, 3))
    for title, rows in (("kernel", source["kernels"]), ("operator", source["operators"])):
        cells = [
            [r["name"], r["phase"] or "-", duration(r["self_s"]), f"{r['count']:,}"] for r in rows[:_FEW]
        ]
        if cells:
            yield table([f"{title} (traced steps)", "phase", "self time", "calls"], cells, left=(0, 1))


def _collectives(rows: list[CollectiveRow] | None) -> list[str]:
    cells = [
        [
            row["name"],
            f"{row['count']:,}",
            duration(row["transfer_s"]),
            duration(row["wait_s"]),
            row["last_rank"],
        ]
        for row in (rows or [])[:_ROWS]
    ]
    return (
        table(["collective (traced steps)", "calls", "transfer", "wait", "last rank"], cells) if cells else []
    )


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


def _overhead(cost: Overhead, has_traced_steps: bool) -> list[str]:
    text = f"The profiler cost {duration(cost['total_s'])} ({percent(cost['share'] or 0)}): "
    text += f"{duration(cost['saving_s'])} to start and save traces, "
    if cost["traced_steps_s"] is not None:
        text += f"{duration(cost['traced_steps_s'])} in slower traced steps, "
    if cost["start_and_end_s"] is not None:
        text += f"{duration(cost['start_and_end_s'])} to start up and to finish its files, "
    if cost["sampling_s"] is not None:
        text += f"about {duration(cost['sampling_s'])} to sample stacks, "
    text += f"and about {duration(cost['timing_s'])} to time all steps."
    if has_traced_steps and cost["traced_steps_s"] is None:
        text += " What tracing added to its steps could not be told from their own time, and is not counted."
    if slower := cost["slower_after_cycle"]:
        text += (
            f" Steps stayed {slower:.0%} slower after the first cycle. On a GPU that can be CUPTI staying "
            "attached: try TEARDOWN_CUPTI=1 (not with CUDA graphs), or trace fewer ranks."
        )
    return paragraph(text)
