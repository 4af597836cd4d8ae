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


BAR = library("tqdm/std.py", "tqdm.__iter__")
LOADER = library("torch/utils/data/dataloader.py", "_BaseDataLoaderIter.__next__")
FETCH = library("torch/utils/data/_utils/fetch.py", "_MapDatasetFetcher.fetch")
DATASET = library("torchvision/datasets/mnist.py", "MNIST.__getitem__")


@pytest.mark.parametrize(
    ("beneath", "calls"),
    [
        ([BAR, LOADER, FETCH, DATASET], "torchvision.MNIST.__getitem__"),
        ([LOADER, FETCH, DATASET], "torchvision.MNIST.__getitem__"),
        ([BAR, LOADER, FETCH], "torch._BaseDataLoaderIter.__next__"),
        ([BAR, library("tqdm/std.py", "tqdm.update")], "tqdm.tqdm.__iter__"),
        ([library("timm/utils.py", "validate"), BAR, LOADER, FETCH, DATASET], "timm.validate"),
    ],
)
def test_a_loop_over_a_librarys_dataset_names_the_dataset_and_not_the_progress_bar(beneath, calls):
    assert blame((MAIN, *beneath)).calls == calls


def test_the_line_that_starts_a_trainer_is_not_blamed_for_its_work():
    blamed = blame((MAIN, FIT, *MODULE, library("torch/nn/functional.py", "gelu")))
    assert (blamed.file, blamed.is_users, blamed.calls) == ("/site-packages/timm/vit.py", False, "torch.gelu")
