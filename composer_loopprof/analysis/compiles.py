"""The compiles in a record."""

from dataclasses import dataclass

from ..store.reader import Record
from .report import Where


@dataclass(frozen=True)
class Compile:
    stream: str
    step: int
    seconds: float
    # forward, backward, runtime (autotuning and CUDA graphs), or eager where torch.compile gave up.
    part: str
    function: str
    frame: str  # tells functions of one name apart
    number: int  # how often the function had been compiled before
    guard: str  # the one that failed, if torch says so
    place: tuple[str, int, str]  # that guard's line, or else the function's

    @property
    def where(self) -> Where | None:
        file, line, function = self.place
        return Where(file=file, line=line, function=function) if file else None

    @property
    def reason(self) -> str:
        if self.part == "backward":
            return f"the backward pass of {self.function}"
        if self.part == "runtime":
            return f"tuning kernels or recording a CUDA graph for {self.function}"
        if not self.number:
            return f"the first call of {self.function}"
        return f"a guard of {self.function} failed" + (f": {self.guard}" if self.guard else "")


def compiles_in(record: Record) -> list[Compile]:
    return [
        Compile(seconds=event.seconds, **event.details) for event in record.events if event.kind == "compile"
    ]
