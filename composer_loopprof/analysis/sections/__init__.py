"""The report's sections. To add one, declare its keys in report.py and list its functions here."""

from collections.abc import Callable, Iterator

from ..report import Report
from ..run import RunData
from ..tables import Table
from .hot_lines import add_hot_lines
from .job import add_compiles, add_lifetime, compile_tables
from .model import add_modules, rate_tables
from .not_checked import add_not_checked
from .operators import add_operators, add_trace_warnings, collective_tables
from .overhead import add_overhead
from .roofline import add_roofline, roofline_tables
from .run import add_run, add_traces
from .throughput import add_throughput
from .timings import add_timings
from .warnings import add_warnings

SECTIONS: list[Callable[[Report, RunData], None]] = [
    add_run,
    add_timings,
    add_throughput,
    add_modules,
    add_hot_lines,
    add_operators,
    add_roofline,
    add_traces,
    add_overhead,
    add_compiles,
    add_lifetime,
    add_warnings,
    add_trace_warnings,
    add_not_checked,  # last: it reads the others
]

# Each turns a section's keys into the tables that all views show. A key may be absent, as for plain traces.
TABLES: list[Callable[[Report], Iterator[Table]]] = [
    roofline_tables,
    rate_tables,
    compile_tables,
    collective_tables,
]


def tables_of(report: Report, stream: str | None) -> list[Table]:
    """Gives a stream's tables, or with None those that belong to no stream."""
    return [table for make in TABLES for table in make(report) if table.stream == stream]
