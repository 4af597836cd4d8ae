"""The fixes that can be tried without an edit: how each is applied to a job, and how the user writes it.

The batch size changes what is learned, so it is not among them.
"""

import functools
import gc
import os
import sys
import tracemalloc
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from .patches import forcing, wrap


class Moment(Enum):
    """When a change is applied."""

    START = auto()  # before the script's first line
    TORCH = auto()  # once torch is imported
    STEP = auto()  # after the first step, when the script has made its own settings
    MODELS = auto()  # then too, and it is given the outermost modules of that step


class Change(NamedTuple):
    moment: Moment
    apply: Callable[..., None]  # is given the fix's value
    # What to write, with {} for the value, and the same for the trainers that have a setting of their own.
    line: str
    in_trainer: Mapping[str, str] = {}
    changes_rounding: bool = False


def _torch() -> Any:
    return sys.modules["torch"]


def _set_in_loaders(name: str, value: Any) -> None:
    data = _torch().utils.data

    def construct(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if name == "num_workers":
            # Unless a stream divides its samples among the workers, each of them would yield all.
            if value == 1 or loader.num_workers > 1 or not isinstance(loader.dataset, data.IterableDataset):
                vars(loader).update(num_workers=value, prefetch_factor=loader.prefetch_factor or 2)
        elif name == "pin_memory" or loader.num_workers:
            vars(loader)[name] = value

    wrap(data.DataLoader, "__init__", construct)


def _limit_threads(most: int) -> None:
    wrap(_torch(), "set_num_threads", lambda original, threads: original(min(threads, most)))
    _torch().set_num_threads(most)


def _fuse_optimizers(_: bool) -> None:
    for kind in (_torch().optim.Adam, _torch().optim.AdamW, _torch().optim.SGD):
        wrap(kind, "__init__", forcing(fused=True, foreach=None))


def _unset(variable: str) -> None:
    def set_item(original: Any, environment: Any, name: str, value: str) -> None:
        if name != variable:
            original(environment, name, value)

    os.environ.pop(variable, None)
    wrap(type(os.environ), "__setitem__", set_item)


def _stop_anomaly_detection(_: str) -> None:
    wrap(_torch(), "set_anomaly_enabled", lambda original, *args, **kwargs: original(False))
    _torch().set_anomaly_enabled(False)


def _set_autotuning(is_on: bool) -> None:
    _torch().backends.cudnn.benchmark = is_on


def _set_memory_format(name: str) -> None:
    """Converts the weights after they are drawn, and before DDP or an optimizer copies their layout."""
    torch, dimensions = _torch(), 5 if name.endswith("3d") else 4

    def convert(parameters: Any) -> None:
        for weights in parameters:
            if weights.dim() == dimensions:
                weights.data = weights.data.to(memory_format=getattr(torch, name))

    def add_group(original: Any, optimizer: Any, param_group: Any) -> None:
        original(optimizer, param_group)
        convert(param_group["params"])

    def distribute(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        convert(module.parameters())
        original(wrapper, module, *args, **kwargs)

    wrap(torch.optim.Optimizer, "add_param_group", add_group)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", distribute)


def _allow_tf32(_: str) -> None:
    _torch().set_float32_matmul_precision("high")
    _torch().backends.cudnn.allow_tf32 = True


def _use_bf16(_: str, models: list[Any]) -> None:
    torch = _torch()

    def widened(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def in_bf16(forward: Any, device: str) -> Any:
        @functools.wraps(forward)
        def forward_in_bf16(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device, torch.bfloat16):
                outputs = forward(*args, **kwargs)
            return torch.utils._pytree.tree_map_only(torch.Tensor, widened, outputs)

        return forward_in_bf16

    for model in models:
        model.forward = in_bf16(model.forward, next(model.parameters()).device.type)


def _stop_autocast(_: str) -> None:
    wrap(_torch().autocast, "__init__", forcing(enabled=False))


def _compile(mode: str, models: list[Any]) -> None:
    for model in models:
        # `Module.compile` would skip a model that has only torch's own classes.
        model.forward = _torch().compile(model.forward, mode=mode)


def _loader_setting(name: str) -> Change:
    in_transformers = {"transformers": f"TrainingArguments(..., dataloader_{name}={{}})"}
    return Change(
        Moment.TORCH,
        functools.partial(_set_in_loaders, name),
        f"DataLoader(..., {name}={{}})",
        in_transformers,
    )


def _precision(composer: str, lightning: str, transformers: str) -> dict[str, str]:
    return {
        "composer": f'Trainer(..., precision="{composer}")',
        "lightning": f'Trainer(..., precision="{lightning}")',
        "transformers": f"TrainingArguments(..., {transformers})",
    }


# By a fix's id, with its value where only that value can be applied.
CHANGES = {
    "num_workers": _loader_setting("num_workers"),
    "persistent_workers": _loader_setting("persistent_workers"),
    "pin_memory": _loader_setting("pin_memory"),
    "num_threads": Change(Moment.TORCH, _limit_threads, "torch.set_num_threads({})"),
    "fused_optimizer": Change(
        Moment.TORCH,
        _fuse_optimizers,
        "torch.optim.AdamW(..., fused=True)  # or Adam or SGD, whichever you have",
        {"transformers": 'TrainingArguments(..., optim="adamw_torch_fused")'},
    ),
    "gc_freeze": Change(
        Moment.STEP, lambda _: gc.freeze(), "gc.freeze()  # once the model and data are built"
    ),
    "turn_off=anomaly detection": Change(
        Moment.STEP,
        _stop_anomaly_detection,
        "# remove torch.autograd.set_detect_anomaly(True) or detect_anomaly()",
        {"lightning": "Trainer(..., detect_anomaly=False)  # and remove any set_detect_anomaly(True)"},
    ),
    "turn_off=CUDA_LAUNCH_BLOCKING": Change(Moment.START, _unset, "# unset {}"),
    "turn_off=TORCH_DISTRIBUTED_DEBUG": Change(Moment.START, _unset, "# unset {}"),
    "turn_off=tracemalloc": Change(Moment.STEP, lambda _: tracemalloc.stop(), "# remove tracemalloc.start()"),
    "turn_off=Python tracer": Change(Moment.STEP, lambda _: sys.settrace(None), "# run without a debugger"),
    "turn_off=Python profiler": Change(Moment.STEP, lambda _: sys.setprofile(None), "# run without cProfile"),
    "cudnn_benchmark": Change(
        Moment.STEP,
        _set_autotuning,
        "torch.backends.cudnn.benchmark = {}",
        {"lightning": "Trainer(..., benchmark={})"},
    ),
    "memory_format": Change(
        Moment.TORCH, _set_memory_format, "model.to(memory_format=torch.{})  # before DDP and the optimizer"
    ),
    "precision=tf32": Change(
        Moment.STEP, _allow_tf32, 'torch.set_float32_matmul_precision("high")', changes_rounding=True
    ),
    "precision=bf16": Change(
        Moment.MODELS,
        _use_bf16,
        "with torch.autocast(device.type, torch.bfloat16):  # around the forward pass and the loss",
        _precision("amp_bf16", "bf16-mixed", "bf16=True"),
        changes_rounding=True,
    ),
    "precision=fp32": Change(
        Moment.TORCH,
        _stop_autocast,
        "# remove torch.autocast",
        _precision("fp32", "32-true", "bf16=False, fp16=False"),
        changes_rounding=True,
    ),
    "compile": Change(
        Moment.MODELS,
        _compile,
        'model = torch.compile(model, mode="{}")',
        {
            "composer": 'Trainer(..., compile_config={{"mode": "{}"}})',
            "lightning": 'trainer.fit(torch.compile(model, mode="{}"), ...)',
            "transformers": 'TrainingArguments(..., torch_compile=True, torch_compile_mode="{}")',
        },
        changes_rounding=True,
    ),
}


def change_for(fix: Mapping[str, Any]) -> Any:
    """Returns the `Change` that applies a fix; None if it takes an edit."""
    return CHANGES.get(f"{fix['id']}={fix['value']}") or CHANGES.get(fix["id"])
