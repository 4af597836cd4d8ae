"""Telling the user's own code from that of libraries, in a running job and in a trace."""

import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import ModuleType

OUR_PACKAGE = __name__.partition(".")[0]
# Lightning goes by its two parts, since users keep code of their own in folders named `lightning`.
_TRAINERS = (
    *("composer", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"),
    *("ignite", "fastai", "emloop", "transformers"),
)
TRAINER_PACKAGES = frozenset(name.partition(".")[0] for name in _TRAINERS)
# These are libraries even when they run from a checkout.
_FRAMEWORKS = (OUR_PACKAGE, "torch", "accelerate", *_TRAINERS)
# Taken as installed where a trace does not say what was. `datasets` is a common name for a user's folder too.
_USUALLY_INSTALLED = (
    *sys.stdlib_module_names,
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "pyarrow", "h5py", "fsspec", "tqdm", "rich"),
    *("torchvision", "torchaudio", "torchmetrics", "torchdata", "torchao", "functorch", "triton", "einops"),
    *("timm", "diffusers", "peft", "trl", "tokenizers", "safetensors", "vllm", "lightning_fabric"),
    *("deepspeed", "apex", "flash_attn", "xformers", "bitsandbytes", "transformer_engine", "fastcore"),
    *("wandb", "mlflow", "tensorboard", "tensorboardX", "hydra", "omegaconf", "lightning_utilities"),
    *("datasets.arrow_dataset", "datasets.iterable_dataset", "datasets.formatting", "datasets.features"),
)
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/")
_ABSOLUTE = re.compile(r"/|\w:/")
_MAIN = ("__main__", "__mp_main__")
_MOST_REMEMBERED = 20_000


@lru_cache(_MOST_REMEMBERED)
def package_of(file: str, module: str) -> str:
    """Names the library that a module of this process belongs to. The user's own code has no name."""
    package = module.partition(".")[0]
    if _is_in(module, _FRAMEWORKS):
        return package
    if _INSTALL_FOLDERS.intersection(file.split(os.sep)):
        main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
        is_the_job = module in _MAIN or package == main.partition(".")[0]
        return "" if is_the_job else package or "library"
    if _is_written_by_torch(file):
        return "torch"
    is_generated = file.startswith("<") and module not in _MAIN
    if is_generated or file.startswith(_STANDARD_LIBRARY):
        return package or "python"
    return ""


def loaded_files() -> Iterator[tuple[str, str]]:
    """Yields each loaded source file of the user's and one of each library, with its `package_of`."""
    libraries = set()  # they have thousands of modules
    for name, module in sys.modules.copy().items():
        if (top := name.partition(".")[0]) in libraries or not issubclass(type(module), ModuleType):
            continue
        # Past the module's own look-up, in which a lazy one would import itself.
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            if (package := package_of(file, name)) == top:
                libraries.add(top)
            yield file, package


def loaded_libraries() -> list[str]:
    """Names the libraries of this process, for the readers of its traces."""
    return sorted({package for _, package in loaded_files() if package.isidentifier()})


def is_users_file(file: str, libraries: Collection[str] | None = None) -> bool:
    """Tells whether a file that a trace names is the user's own.

    torch cuts the entry of `sys.path` from a file's name, and with it the sign that it is installed. So this
    goes by `libraries`, the job's `loaded_libraries`, or for another tool's trace by well-known names.
    """
    file = file.replace("\\", "/")
    parts = file.removesuffix(".py").split("/")
    if _INSTALL_FOLDERS.intersection(parts) or OUR_PACKAGE in parts or _is_written_by_torch(file):
        return False
    if _ABSOLUTE.match(file):  # from an old torch, or outside `sys.path`, so a package may begin anywhere
        in_checkout = any(_is_in(".".join(parts[at:]), _FRAMEWORKS) for at in range(len(parts)))
        return not in_checkout and not _ANY_STANDARD_LIBRARY.search(file)
    installed = _USUALLY_INSTALLED if libraries is None else libraries
    return not _is_in(".".join(parts), (*_FRAMEWORKS, *installed))


def _is_in(module: str, packages: Collection[str]) -> bool:
    parts = module.split(".")
    return parts[0] in packages or ".".join(parts[:2]) in packages


def _is_written_by_torch(file: str) -> bool:
    """Tells whether torch.fx or the compiler has generated a file."""
    return file.startswith("<eval_with_key>") or "torchinductor" in file
