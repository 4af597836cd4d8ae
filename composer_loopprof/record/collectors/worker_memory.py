"""The memory that loader workers have to themselves. What they share with the loop is in the loop's."""

from contextlib import suppress

from ..processes import loader_workers, private_bytes
from .occasional import OccasionalCollector


class WorkerMemory(OccasionalCollector):
    name = "workers' memory counter"

    def read(self) -> None:
        with suppress(OSError, StopIteration):  # they are stopping
            if sizes := [private_bytes(pid) for pid in loader_workers()]:
                self.context.writer.add_counters({"memory/workers": {"private_gb": sum(sizes) / 1e9}})
