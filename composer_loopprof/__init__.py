"""A training-loop profiler for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .imports import own_imports as _own_imports

if TYPE_CHECKING:
    from .comparison import compare
    from .handlers import JSONTraceHandler, TraceHandler
    from .profiler import Profiler
    from .record.markers import Marker
    from .schedule import ProfilerAction, auto_schedule, cyclic_schedule
    from .summary import Summary, load

__version__ = "0.1.0"

__all__ = [
    "JSONTraceHandler",
    "Marker",
    "Profiler",
    "ProfilerAction",
    "Summary",
    "TraceHandler",
    "auto_schedule",
    "compare",
    "cyclic_schedule",
    "load",
]

# Imported on first use, so that reports and the helper process start without torch.
_MODULES = {
    "JSONTraceHandler": "handlers",
    "Marker": "record.markers",
    "Profiler": "profiler",
    "ProfilerAction": "schedule",
    "Summary": "summary",
    "TraceHandler": "handlers",
    "auto_schedule": "schedule",
    "compare": "comparison",
    "cyclic_schedule": "schedule",
    "load": "summary",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _own_imports():
        module = import_module(f".{_MODULES[name]}", __name__)
    globals()[name] = value = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
