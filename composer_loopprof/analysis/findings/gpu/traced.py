"""A GPU's traced steps, of a run's stream or of plain trace files, as the rules see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ....text import TOP_LEVEL, duration, module_name, phase_name, without_numbers
from ....traces.call_sites import CallSite
from ....traces.digest import Digest
from ....traces.gpu import GpuDetail, GpuTotals
from ....traces.node import FRAME
from ...after_tracing import estimated_s
from ...report import Where
from ...streams import Stream
from ..base import Claim, Context, Finding, SampledLine
from .lines import line_of_call


@dataclass(frozen=True)
class Traced:
    """Its seconds are those of all traced steps together. Plain trace files have no stream."""

    context: Context
    stream: Stream | None
    digest: Digest
    gpu: GpuTotals
    detail: GpuDetail

    @property
    def working_s(self) -> float:
        return self.detail.own_work_s

    @property
    def idle_causes(self) -> dict[str, float]:
        """In a trace without steps, `other` is left out: there it is start-up, or the trace's own ends."""
        causes = self.gpu["idle_causes"]
        return causes if self.digest.steps else {**causes, "other": 0.0}

    @cached_property
    def whole_s(self) -> float:
        """What the steps take. Tracing slows the host, so in a run that goes by the untraced steps.

        Those after the first trace stay slower too, and that is taken off.
        """
        if stream := self.stream:
            step_s = float(np.median(stream.without_profiler[stream.is_usual]))
            return (step_s - estimated_s(stream, self.context.digests)) * self.digest.steps
        return self.working_s + sum(self.idle_causes.values())

    @property
    def idle_s(self) -> float:
        """The idle time in `whole_s`."""
        return min(self.whole_s, self._all_steps_s / self.scale) - self.working_s

    @property
    def share_of_syncs(self) -> float:
        """The share of the idle time that follows waits for the GPU. Tracing stretches each cause alike."""
        causes = self.idle_causes
        return causes["host_sync"] / max(sum(causes.values()) - causes["data"], 1e-9)

    @property
    def lost_to_syncs_s(self) -> float:
        return min(self.idle_causes["host_sync"], self.share_of_syncs * self.idle_s)

    @property
    def communicating_s(self) -> float:
        """The time in `whole_s` in which the GPU only communicates."""
        exposed_s = self.detail.own_exposed_communication_s
        # A rank that starts its trace late makes the others wait, as it does in no untraced step.
        return min(exposed_s, self.whole_s - (self.working_s - exposed_s))

    @cached_property
    def _all_steps_s(self) -> float:
        """What all steps take, the rare long ones included."""
        if not (stream := self.stream):
            return self.whole_s
        added_s = estimated_s(stream, self.context.digests) * stream.step_count
        return stream.in_steps_s(stream.without_profiler) - added_s

    @property
    def scale(self) -> float:
        """From the traced steps to all."""
        return self.stream.step_count / self.digest.steps if self.stream else 1.0

    def matters(self, seconds: float, share: float) -> bool:
        return seconds > 0 and seconds * self.scale >= self._least_s(share)

    def _least_s(self, share: float) -> float:
        return max(share * self.whole_s * self.scale, self.context.least_s() if self.stream else 0.0)

    def claim(self, seconds: float, least_share: float, **rest: Any) -> Claim:
        """Claims seconds of the traced steps, and as many in each other step."""
        whole_s = self.whole_s if self.digest.steps and not self.stream else None
        return Claim(
            self.stream, seconds * self.scale, least_s=self._least_s(least_share), whole_s=whole_s, **rest
        )

    def idle_claim(self, seconds: float, least_share: float, share: float = 1.0) -> Claim:
        """Claims idle time, of which it keeps at most `share` of what earlier findings leave."""
        within_s = self._all_steps_s - self.working_s * self.scale
        return self.claim(seconds, least_share, within_s=within_s, share=share)

    def amount(self, seconds: float) -> str:
        """Words seconds of the traced steps for the evidence."""
        steps = self.digest.steps
        return f"{duration(seconds / steps)} a step" if steps else duration(seconds)

    def sources(self, kind: str) -> list[CallSite]:
        return self.detail.sources.get(kind, [])

    def finding(
        self,
        kind: str,
        title: str,
        claim: Claim,
        evidence: str,
        advice: str,
        source: CallSite | None,
        *,
        subject: str | None = None,
        stands_still: bool = False,
        **rest: Any,
    ) -> Finding:
        """Makes a finding about a source, which is its subject by default.

        Args:
            evidence: Begins in lower case and has no end.
            stands_still: Whether the host stands still in the source, so that stack samples find its line.
        """
        location, sampled = where_of(source) if source else None, None
        if source and stands_still and self.stream:
            line = line_of_call(self.stream, source, min(source.seconds * self.scale, claim.seconds or 0.0))
            if line and (not location or location["function"] == line.function):
                sampled = SampledLine(line)
        if source and stands_still and not (location or sampled):
            setting = "torch_prof_with_stack=True" if self.stream else "with_stack=True in torch.profiler"
            advice += f" To see the line, set {setting}."
        evidence = f"In {self.stream.name if self.stream else 'the trace'}, {evidence}"
        subject, module = subject or (source.name if source else "gpu"), source.module if source else None
        return Finding(
            kind,
            title,
            subject,
            claim,
            evidence,
            advice,
            sampled=sampled,
            location=location,
            module=self._first_of(module) if module else None,
            **rest,
        )

    def _first_of(self, module: str) -> str:
        """Gives the first of the layers that a name such as `blocks.*.mlp` stands for, or else that name."""
        modules = self.digest.model.modules if self.digest.model else []
        return next((one.name for one in modules if without_numbers(one.name) == module), module)


def traced_gpus(context: Context) -> Iterator[Traced]:
    """Yields what has kernels. A trace that lacks many would show an idle GPU where there was none."""
    digests = [(stream, context.digests[stream.name]) for stream in context.streams]
    for stream, digest in [*digests, *([(None, context.trace)] if context.trace else [])]:
        if (
            digest.gpu
            and digest.gpu_detail
            and (digest.steps or not stream)
            and not digest.lacks_many_kernels
        ):
            yield Traced(context, stream, digest, digest.gpu, digest.gpu_detail)


def where_of(source: CallSite) -> Where | None:
    frame = FRAME.fullmatch(source.frame)
    return frame and Where(file=frame["file"], line=int(frame["line"]), function=frame["function"])


def described(source: CallSite) -> str:
    """Words a source as `aten::item in log (train.py:9)`, or without a stack as `aten::item in Logger`."""
    where = where_of(source)
    place = function_name(where) if where else phase_name(module_name(source.region))
    name = "" if source.name in (source.frame, source.region) else source.name
    return " in ".join(filter(None, (name, place))) or "Python code between operators"


def function_name(where: Where) -> str:
    """Words a function as `log (train.py:9)`. A trace has the line at which it starts."""
    line = f"{where['file']}:{where['line']}"
    return line if where["function"] == TOP_LEVEL else f"{where['function']} ({line})"
