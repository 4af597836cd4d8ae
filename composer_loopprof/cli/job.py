"""A whole Composer job. Its top-level keys are the Trainer's arguments."""

from typing import Any

from composer import Trainer
from composer.models import ComposerModel
from composer.utils import reproducibility

from ..config.arguments import check_flags, check_keys, joined, wrong_value
from ..config.block import from_document
from ..config.document import Document
from ..config.targets import build, call, check_targets
from ..profiler import Profiler

_REQUIRED = ("model", "train_dataloader", "max_duration")
_OBJECTS = ("model", "train_dataloader", "optimizers")
_LISTS_OF_OBJECTS = ("eval_dataloader", "schedulers", "callbacks", "algorithms", "loggers")


def build_trainer(document: Document) -> Any:
    """Builds the Trainer. All keys are checked first, so that a typo does not wait for the model."""
    arguments = _checked_arguments(document)
    profiler = from_document(Profiler, document) if "profiler" in document.top_keys() else None
    if arguments.get("seed") is not None:  # the Trainer would seed only after the weights are drawn
        call(document, "seed", reproducibility.seed_all, arguments["seed"])
    model = build(document, "model", arguments.pop("model"))
    if not isinstance(model, ComposerModel):
        problem = f"it is of type {type(model).__name__}, not a ComposerModel; try ComposerClassifier"
        raise document.error("model", problem)
    optimizer = build(document, "optimizers", arguments.pop("optimizers", None), model.parameters())
    others = build(document, "", arguments)
    return call(document, "", Trainer, model=model, optimizers=optimizer, profiler=profiler, **others)


def _checked_arguments(document: Document) -> dict[str, Any]:
    keys = document.top_keys()
    check_keys(document, "", keys, Trainer, also=["variables"])
    arguments = {key: document.value(key) for key in keys if key not in ("variables", "profiler")}
    check_flags(document, "", arguments, Trainer)
    for key in _REQUIRED:
        if arguments.get(key) is None:
            raise document.error(key, "is missing, and a job needs it")
    check_targets(document, "", arguments)
    for key, value in arguments.items():
        if key in _LISTS_OF_OBJECTS and isinstance(value, list):
            for index, item in enumerate(value):
                _check_is_object(document, joined(key, index), item)
        elif key in (*_OBJECTS, *_LISTS_OF_OBJECTS) and value is not None:
            _check_is_object(document, key, value)
    return arguments


def _check_is_object(document: Document, path: str, node: Any) -> None:
    if not isinstance(node, dict) or "_target_" not in node:
        raise wrong_value(document, path, "a block with a `_target_` line", node)
