"""Keeps a short run from reaching trackers and clusters, and from having a shell change files."""

import os
import re
import subprocess
from typing import Any

from .patches import forcing, wrap, wrap_on_import
from .plan import Plan

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_CHANGES_FILES = re.compile(r"(^|[;&|(\n]|-c |-exec |xargs )\s*(\S*/)?(rm|rmdir|mv|cp|ln|rsync)\s")


def silence_trackers(plan: Plan) -> None:
    """Sets their variables, and the arguments that would overrule those. The overlay takes any files."""
    store = plan.path("mlflow").as_uri()
    os.environ.update(_TRACKERS_OFF, MLFLOW_TRACKING_URI=store)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # that store has neither
        os.environ.pop(name, None)
    wrap_on_import("wandb:init", forcing(mode="disabled"))
    wrap_on_import("neptune:Run.__init__", forcing(mode="debug"))
    wrap_on_import("mlflow:set_tracking_uri", forcing(uri=store))
    wrap_on_import("mlflow:MlflowClient.__init__", forcing(tracking_uri=store))


def skip_file_commands() -> None:
    """Runs `true` in place of a command such as `rm -rf checkpoints`, which knows nothing of the overlay."""

    def harmless(command: Any) -> Any:
        is_one = isinstance(command, str | bytes | os.PathLike)
        words = [command] if is_one else list(command)
        if _CHANGES_FILES.search(" ".join(map(os.fsdecode, words))):
            return "true"
        return command if is_one else words

    def start(original: Any, process: Any, args: Any, *others: Any, **options: Any) -> None:
        original(process, harmless(args), *others, **options)

    wrap(os, "system", lambda system, command: system(harmless(command)))
    wrap(subprocess.Popen, "__init__", start)


def refuse_ray() -> None:
    """Ray's workers are no children of the script, so they would train to the end, and save."""

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError("loopprof cannot end Ray Train's workers or protect their files in a short run")

    wrap_on_import("ray.train.torch:TorchTrainer.__init__", refuse)
