"""The sources of data beside the timeline, one in each file."""

from .allocator import AllocatorWatch
from .base import Collector, CollectorContext
from .compiles import Compiles
from .device import DeviceClock
from .garbage import GarbageCollections
from .heartbeat import HeartbeatWriter
from .holders import Holders
from .memory import Memory
from .modes import Modes
from .scheduling import Scheduling
from .stacks import StackSampler
from .system import SystemCounters
from .worker_memory import WorkerMemory

__all__ = ["COLLECTORS", "Collector", "CollectorContext"]

COLLECTORS: list[type[Collector]] = [
    DeviceClock,
    SystemCounters,
    AllocatorWatch,
    GarbageCollections,
    Compiles,
    HeartbeatWriter,
    StackSampler,
    Scheduling,
    WorkerMemory,
    Memory,
    Holders,
    Modes,
]
