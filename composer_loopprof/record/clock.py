"""The one clock of all timings, in nanoseconds."""

import time

now = time.perf_counter_ns
