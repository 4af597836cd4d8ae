"""A GPU's traced steps, of a run's stream or of plain trace files, as the rules see them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....text import duration
from ....traces.callers import FRAME, Source
from ....traces.digest import Digest
from ....traces.gpu import GpuDetail, GpuTotals
from ...report import Where
from ...streams import Stream
from ..base import Context, Finding


@dataclass(frozen=True)
class Traced:
    """Its seconds are those of all traced steps together. Plain trace files have no stream."""

    context: Context
    stream: Stream | None
    digest: Digest
    gpu: GpuTotals
    # None in an older run folder.
    detail: GpuDetail | None

    @property
    def working_s(self) -> float:
        return self.detail.own_work_s if self.detail else self.gpu["busy_s"] + self.gpu["copy_s"]

    @property
    def idle_causes(self) -> dict[str, float]:
        """In a trace without steps, `other` is left out: there it is start-up, or the trace's own ends."""
        causes = self.gpu.get("idle_causes", {"other": self.gpu["idle_s"]})
        return causes if self.digest.steps else {**causes, "other": 0.0}

    @property
    def whole_s(self) -> float:
        """What the steps take. Tracing slows the host, so in a run that goes by the untraced steps."""
        if self.stream:
            return self.stream.usual_step_s * self.digest.steps
        return self.working_s + sum(self.idle_causes.values())

    @property
    def unexplained_idle_s(self) -> float:
        """The idle time in `whole_s` that no earlier finding has claimed."""
        if not (stream := self.stream):
            # A GPU that waits for a straggler is busy, in a collective.
            return self.whole_s - self.working_s - self.claimed_s("input_bound") - self.claimed_s("host_sync")
        left_s = stream.in_steps_s(stream.without_profiler) - self.context.explained_s(stream)
        return min(self.whole_s, left_s / self.scale) - self.working_s

    @property
    def scale(self) -> float:
        """From the traced steps to all."""
        return self.stream.step_count / self.digest.steps if self.stream else 1.0

    def claimed_s(self, kind: str) -> float:
        """What earlier findings of a kind have claimed, in as many steps as were traced."""
        found = (one for one in self.context.found if (one.stream, one.kind) == (self.stream, kind))
        return sum(finding.seconds for finding in found) / self.scale

    def matters(self, seconds: float, share: float) -> bool:
        is_large = seconds > 0 and seconds >= share * self.whole_s
        return is_large and (not self.stream or self.context.matters(seconds * self.scale))

    def amount(self, seconds: float) -> str:
        """Words seconds of the traced steps for the evidence."""
        steps = self.digest.steps
        return f"{duration(seconds / steps)} a step" if steps else duration(seconds)

    def sources(self, kind: str) -> list[Source]:
        return self.detail.sources.get(kind, []) if self.detail else []

    def finding(
        self,
        kind: str,
        title: str,
        seconds: float,
        evidence: str,
        advice: str,
        *,
        subject: str = "gpu",
        source: Source | None = None,
        remarks: str = "",
    ) -> Finding:
        """Makes a finding. `evidence` begins in lower case and has no end."""
        if self.stream:
            evidence = f"In {self.stream.name}, {evidence}"
        else:
            share = f": {seconds / self.whole_s:.0%} of the traced steps" if self.digest.steps else ""
            evidence = f"In the trace, {evidence}{share}"
        return Finding(
            kind,
            title,
            self.stream,
            subject,
            seconds * self.scale,
            evidence,
            advice,
            remarks,
            where=where_of(source) if source else None,
            module=source.module or None if source else None,
        )


def traced_gpus(context: Context) -> Iterator[Traced]:
    """Yields what has kernels. A trace that lacks many would show an idle GPU where there was none."""
    digests = [(stream, context.digests[stream.name]) for stream in context.streams]
    for stream, digest in [*digests, *([(None, context.trace)] if context.trace else [])]:
        if digest.gpu and (digest.steps or not stream) and not digest.lacks_many_kernels:
            yield Traced(context, stream, digest, digest.gpu, digest.gpu_detail)


def where_of(source: Source) -> Where | None:
    frame = FRAME.fullmatch(source.frame)
    return frame and Where(file=frame["file"], line=int(frame["line"]), function=frame["function"])


def described(source: Source) -> str:
    """Words a source as `aten::item in log (train.py:9)`, or without a stack as `aten::item in Logger`."""
    where = where_of(source)
    place = f"{where['function']} ({where['file']}:{where['line']})" if where else source.region
    name = "" if source.name in (source.frame, source.region) else source.name
    return " in ".join(filter(None, (name, place))) or "Python code between operators"
