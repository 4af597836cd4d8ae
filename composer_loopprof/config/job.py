"""A whole Composer job. Its top-level keys are the Trainer's arguments, and `_target_` builds objects."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from composer import Trainer
from composer.utils import reproducibility

from ..profiler import Profiler
from ..words import suggestion
from .arguments import check_arguments, joined
from .block import from_document
from .document import ConfigError, Document, read_file

_SPECIAL_KEYS = ("_target_", "_args_", "_partial_")


@dataclass(frozen=True)
class JobFile:
    document: Document
    arguments: dict[str, Any]
    profiler: Profiler | None

    def build(self) -> Any:
        arguments = dict(self.arguments)
        if arguments.get("seed") is not None:  # the Trainer would seed only after the weights are drawn
            reproducibility.seed_all(arguments["seed"])
        built = {"model": self._build("model", arguments.pop("model"))}
        if (optimizer := arguments.pop("optimizers", None)) is not None:
            built["optimizers"] = self._build("optimizers", optimizer, built["model"].parameters())
        built.update({key: self._build(key, value) for key, value in arguments.items()})
        return self._call("", Trainer, **built, profiler=self.profiler)

    def _build(self, path: str, node: Any, *first: Any) -> Any:
        if isinstance(node, list):
            return [self._build(joined(path, index), item, *first) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        values = {key: self._build(joined(path, key), value) for key, value in node.items()}
        if "_target_" not in node:
            return values
        target, args = resolve_name(values.pop("_target_")), (*first, *values.pop("_args_", ()))
        if values.pop("_partial_", False):
            return functools.partial(target, *args, **values)
        return self._call(path, target, *args, **values)

    def _call(self, path: str, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return target(*args, **kwargs)
        except (TypeError, ValueError, OSError, ImportError) as error:
            name = getattr(target, "__name__", "it")
            raise self.document.error(path, f"{name} failed: {' '.join(str(error).split())}") from error


def read_job(path: str, overrides: Sequence[str]) -> JobFile:
    """Checks the whole file before anything is built."""
    document = read_file(path, overrides)
    keys = document.keys()
    arguments = {key: document.value(key) for key in keys if key not in ("variables", "profiler")}
    check_arguments(document, "", arguments, Trainer.__init__, also=("variables",))
    for key in ("model", "train_dataloader", "max_duration"):
        if arguments.get(key) is None:
            raise document.error(key, "is missing, and a job needs it")
    for key in (
        "model",
        "train_dataloader",
        "optimizers",
        "schedulers",
        "callbacks",
        "algorithms",
        "loggers",
    ):
        value = arguments.get(key) or []
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict) or "_target_" not in item:
                raise document.error(key, f"expected a block with a `_target_` line, not {item!r}")
    profiler = from_document(Profiler, document) if "profiler" in keys else None
    _check_targets(document, "", arguments)
    return JobFile(document, arguments, profiler)


def _check_targets(document: Document, path: str, node: Any) -> None:
    if isinstance(node, dict) and "_target_" in node:
        target = _resolve(document, joined(path, "_target_"), node["_target_"])
        check_arguments(
            document, path, node, target.__init__ if _has_init(target) else target, also=_SPECIAL_KEYS
        )
    for key, value in (
        node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    ):
        _check_targets(document, joined(path, key), value)


def _has_init(target: Any) -> bool:
    # A generic class's signature is that of __new__, which takes anything.
    return inspect.isclass(target) and inspect.isfunction(target.__init__)


def _resolve(document: Document, path: str, name: Any) -> Any:
    try:
        return resolve_name(str(name))
    except AttributeError:
        raise _no_such_name(document, path, str(name)) from None
    except (ImportError, ValueError) as error:
        raise document.error(path, f"cannot import {name}: {error}") from None


def _no_such_name(document: Document, path: str, name: str) -> ConfigError:
    owner, _, last = name.rpartition(".")
    public = [member for member in dir(_resolve(document, path, owner)) if not member.startswith("_")]
    return document.error(path, f"{owner} has no `{last}`; {suggestion(last, public)}")
