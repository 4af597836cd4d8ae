"""Which line a stack blames, and what kind of work it is."""

import pytest

from composer_loopprof.analysis.stacks import Work, blame
from composer_loopprof.store.schema import NATIVE, Frame

MAIN = Frame("/job/train.py", 9, "main", "")
HOOK = Frame("/job/train.py", 4, "Saver.on_step.<listcomp>", "")


def library(path, function):
    return Frame(f"/site-packages/{path}", 1, function, path.partition("/")[0])


def native(name, package=""):
    return Frame(NATIVE, 0, name, package)


FIT = library("lightning/trainer.py", "Trainer.fit")
MODULE = [library("torch/nn/modules/module.py", "Module._call_impl"), library("timm/vit.py", "Block.forward")]


@pytest.mark.parametrize(
    ("beneath", "calls", "work"),
    [
        ([], None, Work.PYTHON),
        ([native("sorted", "builtins")], "sorted", Work.PYTHON),
        ([native("numpy.sort", "numpy")], "numpy.sort", Work.LIBRARY),
        ([native(".item")], ".item", Work.TENSORS),
        ([native("my_kernels.attend", "my_kernels")], "my_kernels.attend", Work.TENSORS),
        (MODULE, "timm.Block.forward", Work.MODEL),
        ([library("torch/serialization.py", "save")], "torch.save", Work.LIBRARY),
        ([library("lightning/trainer.py", "Trainer.log")], "lightning.Trainer.log", Work.LIBRARY),
    ],
)
def test_the_users_deepest_line_is_blamed(beneath, calls, work):
    blamed = blame((MAIN, FIT, HOOK, *beneath))
    assert (blamed.line, blamed.function, blamed.calls, blamed.work) == (4, "on_step", calls, work)


def test_the_line_that_starts_a_trainer_is_not_blamed_for_its_work():
    blamed = blame((MAIN, FIT, *MODULE, library("torch/nn/functional.py", "gelu")))
    assert (blamed.file, blamed.is_users, blamed.calls) == ("/site-packages/timm/vit.py", False, "torch.gelu")
