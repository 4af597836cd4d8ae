"""The report's sections. To add one, declare its keys in report.py and list its function here."""

from collections.abc import Callable

from ..report import Report
from ..run import RunData
from .hot_lines import add_hot_lines
from .job import add_compiles, add_lifetime
from .model import add_modules
from .not_checked import add_not_checked
from .operators import add_operators, add_trace_warnings
from .overhead import add_overhead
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
    add_traces,
    add_overhead,
    add_compiles,
    add_lifetime,
    add_warnings,
    add_trace_warnings,
    add_not_checked,  # last: it reads the others
]
