"""What a sampled stack means: which line it blames, what that line calls, and what kind of work it is."""

import re
import sys
from dataclasses import dataclass
from enum import Enum, auto

from ..store.schema import NATIVE, OPERATOR, UNNAMED, Frame, Stack
from ..whose_code import TRAINER_PACKAGES

_TRAINERS_ENTRY = re.compile(
    r"(^|Trainer\.|Engine\.|Learner\.|MainLoop\.)"
    r"(fit\w*|fine_tune|train|run\w*|eval|evaluate|validate|test|predict)$"
)
_LOADERS = ("torch", "torchdata")
_PLUMBING = {
    *_LOADERS,
    "multiprocessing",
    "threading",
    "queue",
    "contextlib",
    "selectors",
    "runpy",
    "importlib",
}
_WRAPPER = re.compile(r"(^|\.)(_[a-zA-Z]\w*|\w*wrap\w*|inner\w*|decorat\w*|new_func|__call__|<\w+>)$")
_MODEL_FILES = re.compile(r"torch/(nn|autograd|optim|amp|distributed|_dynamo|_inductor|_functorch)/")
_FILES_OF_NO_ARITHMETIC = re.compile(
    r"torch/(serialization|utils/(data|tensorboard)|cuda/memory)|torchmetrics/|torchdata/"
)
_FETCHER = re.compile(r"torch.utils.data._utils.fetch")  # with either kind of slash
_TENSOR_PACKAGES = ("torch", "einops", "triton", "flash_attn", "xformers", "apex", "deepspeed", "accelerate")
# A direct call into any other compiled module may well be a custom kernel.
_OTHER_COMPILED = {*sys.stdlib_module_names, "numpy", "scipy", "pandas", "cv2", "PIL", "h5py", "pyarrow"}
_SHARED_WITH_TENSORS = {"split", "sort", "values"}
_METHODS_OF_BUILT_INS = {f".{name}" for name in {*dir(str), *dir(list), *dir(dict)} - _SHARED_WITH_TENSORS}


class Work(Enum):
    MODEL = auto()  # inside a module, autograd or an optimizer
    TENSORS = auto()  # what is or may be a torch operator
    PYTHON = auto()  # the line's own bytecode, and built-ins
    LIBRARY = auto()  # any other call


@dataclass(frozen=True)
class Blame:
    """The line that a stack's time is put down to."""

    file: str
    line: int
    function: str
    is_users: bool
    calls: str | None
    work: Work
    waits_for_workers: bool


def blame(stack: Stack) -> Blame:
    """Picks the deepest line of the user's own code, or else the deepest one of a library that says much."""
    at = _position(stack)
    frame, beneath = stack[at], stack[at + 1 :]
    waits = any(one.function.endswith("_get_data") and one.package in _LOADERS for one in beneath or stack)
    return Blame(
        frame.file, frame.line, _name(frame), not frame.package, _calls(beneath), _work(beneath), waits
    )


def _position(stack: Stack) -> int:
    in_python = [at for at, frame in enumerate(stack) if frame.file != NATIVE]
    own = [at for at in in_python if not stack[at].package]
    if own and not _is_trainers_entry(stack[own[-1] + 1 :]):
        return own[-1]
    telling = [at for at in in_python if stack[at].package and stack[at].package not in _PLUMBING]
    return (telling or in_python or [0])[-1]


def _is_trainers_entry(beneath: Stack) -> bool:
    """Whether the line above only starts a trainer, as `trainer.fit()` does. All time lies under that."""
    if any(one.function.endswith(".learn") for one in beneath[:1]):  # the usual name among RL libraries
        return True
    return any(
        one.package in TRAINER_PACKAGES and _TRAINERS_ENTRY.search(one.function) for one in beneath[:3]
    )


def _name(frame: Frame) -> str:
    """Gives the function's own name. A comprehension counts as the function that it stands in."""
    name = re.sub(r"(\.<(\w+comp|genexpr)>)+$", "", frame.function).rpartition(".")[2]
    return re.sub(r"^torch_dynamo_resume_in_(\w+)_at_\d+$", r"\1", name)  # its rest after a graph break


def _calls(beneath: Stack) -> str | None:
    if in_python := _past_iterators([frame for frame in beneath if frame.file != NATIVE]):
        frame = next((one for one in in_python if not _WRAPPER.search(one.function)), in_python[0])
        return f"{frame.package}.{frame.function}"
    return beneath[0].function if beneath and beneath[0].function not in (OPERATOR, UNNAMED) else None


def _past_iterators(frames: list[Frame]) -> list[Frame]:
    """Leaves out what only hands a batch on, such as a progress bar, so that the dataset is named."""
    if not frames or not frames[0].function.endswith(("__iter__", "__next__")):
        return frames
    fetches = [at for at, frame in enumerate(frames) if _FETCHER.search(frame.file)]
    if fetches and fetches[-1] + 1 < len(frames):
        return frames[fetches[-1] + 1 :]
    loader = next((at for at, frame in enumerate(frames) if frame.package in _LOADERS), 0)
    return frames[loader:]


def _work(beneath: Stack) -> Work:
    if not beneath:
        return Work.PYTHON
    files = [frame.file.replace("\\", "/") for frame in beneath]
    if any(map(_FILES_OF_NO_ARITHMETIC.search, files)):
        return Work.LIBRARY
    if any(map(_MODEL_FILES.search, files)):
        return Work.MODEL
    first = beneath[0]
    if first.package == "builtins" or first.function in _METHODS_OF_BUILT_INS:
        return Work.PYTHON
    may_be_kernel = first.file == NATIVE and first.package not in _OTHER_COMPILED
    if may_be_kernel or any(frame.package.startswith(_TENSOR_PACKAGES) for frame in beneath):
        return Work.TENSORS
    return Work.LIBRARY
