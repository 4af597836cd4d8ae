"""`loopprof train`, and the jobs in yamls/."""

import logging
import sys
from pathlib import Path

import pytest
import torch

from composer_loopprof import load
from tests.support.processes import ROOT

QUICKSTART = ROOT / "yamls/quickstart.yaml"

OWN_JOB = """\
run_name: own
seed: 3
max_duration: 2ba
progress_bar: false
save_folder: checkpoints
model: {_target_: own_code.model}
train_dataloader: {_target_: tests.support.composer_job.loader, _args_: [4]}
callbacks:
  - _target_: tests.support.composer_job.At
    event: batch_end
    action: {_target_: own_code.note, _partial_: true, text: step}
"""
OWN_CODE = """\
from tests.support.composer_job import Model as model

def note(state, text):
    if text == "fail":
        raise ValueError("the user's own")
    print(text, int(state.timestamp.batch))
"""


@pytest.fixture(autouse=True)
def leave_the_process_as_it_was(monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.path_importer_cache, "", raising=False)
    caplog.set_level(logging.INFO, "composer_loopprof")
    yield
    sys.modules.pop("own_code", None)


@pytest.fixture
def own_job():
    Path("own_code.py").write_text(OWN_CODE)
    Path("own.yaml").write_text(OWN_JOB)
    return "own.yaml"


def trained(loopprof, name, *overrides):
    status, _, err = loopprof("train", ROOT / f"yamls/{name}.yaml", "progress_bar=false", *overrides)
    assert status == 0, err
    assert f"tensorboard --logdir runs/{name}" in err
    return load(f"runs/{name}").to_dict()


def test_the_quickstart_accounts_for_its_time(loopprof):
    report = trained(loopprof, "quickstart", "train_subset_num_batches=15", "eval_subset_num_batches=2")
    train = report["streams"]["train"]
    assert (train["steps"], report["streams"]["eval"]["steps"]) == (30, 4)
    assert [trace["steps"] for trace in report["traces"]] == [[6, 7, 8, 9], [21, 22, 23, 24]]
    assert {"SpeedMonitor", "LRMonitor", "OptimizerMonitor"} <= {row["name"] for row in train["callbacks"]}
    assert train["phases"]["other"]["share"] < 0.10


def test_the_quickstart_ends_with_its_modules_its_tokens_and_its_wall_time(loopprof):
    few_steps = ("max_duration=1ep", "train_subset_num_batches=12", "eval_subset_num_batches=2")
    closing = loopprof("train", QUICKSTART, *few_steps)[2].partition("Where the time went")[2]
    assert all(words in closing for words in ("blocks.layers.*", "tokens/s", "goodput"))
    assert len(closing.partition("Wall time")[0].splitlines()) <= 30


def test_resnet_trains_on_a_folder_of_images(loopprof):
    from torchvision.utils import save_image

    for split, count in (("train", 10), ("val", 2)):
        for index in range(count):
            folder = Path("images", split, f"class{index % 2}")
            folder.mkdir(parents=True, exist_ok=True)
            save_image(torch.rand(3, 40, 40), folder / f"{index}.png")
    variables = ("images=images", "classes=2", "size=32", "batch_size=2", "workers=1")
    report = trained(loopprof, "resnet", *(f"variables.{variable}" for variable in variables))
    assert {name: stream["steps"] for name, stream in report["streams"].items()} == {"train": 5, "eval": 1}
    assert [trace["steps"] for trace in report["traces"]] == [[2, 3, 4]]


def test_resnet_asks_for_its_images(loopprof):
    status, _, err = loopprof("train", ROOT / "yamls/resnet.yaml")
    assert status == 2
    assert "add the override variables.images=" in err


def test_a_hugging_face_model_is_fine_tuned(loopprof):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    Path("text").mkdir()
    Path("text/a.txt").write_text("Where did the time go? " * 100)
    pairs = ByteLevelBPETokenizer()
    pairs.train("text/a.txt", vocab_size=270, show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=pairs).save_pretrained("tiny")
    GPT2LMHeadModel(GPT2Config(vocab_size=270, n_embd=16, n_layer=1, n_head=2)).save_pretrained("tiny")
    overrides = ("variables.model=tiny", "variables.text=text", "variables.length=16", "max_duration=5ba")
    report = trained(loopprof, "huggingface", *overrides)
    assert report["streams"]["train"]["steps"] == 5
    assert [trace["steps"] for trace in report["traces"]] == [[2, 3]]


def test_a_job_uses_code_in_the_working_folder_and_needs_no_profiler(loopprof, own_job):
    status, out, err = loopprof("train", own_job, "callbacks.0.action.text=batch")
    assert (status, out) == (0, "batch 1\nbatch 2\n"), err


def test_the_profiler_block_decides_which_files_are_left(loopprof, own_job):
    block = """\
profiler:
  schedule: {warmup: 0, active: 1, repeat: 0}
  torch_prof_use_gzip: true
  torch_prof_num_traces_to_keep: 2
  json_trace_handler: {folder: events}
"""
    Path(own_job).write_text(OWN_JOB + block)
    assert loopprof("train", own_job, "max_duration=5ba")[0] == 0
    kept = sorted(path.name for path in Path("own").rglob("*.pt.trace.json*"))
    assert kept == ["rank0.4.pt.trace.json.gz", "rank0.5.pt.trace.json.gz"]
    assert len(list(Path("events").glob("ep*.json"))) == 5


def test_the_seed_fixes_the_initial_weights(loopprof, own_job):
    def weights(folder, seed):
        loopprof("train", own_job, f"save_folder={folder}", f"seed={seed}", "profiler=null")
        return torch.load(f"{folder}/latest-rank0.pt", weights_only=False)["state"]["model"]["net.0.weight"]

    first = weights("a", 3)
    assert torch.equal(first, weights("b", 3))
    assert not torch.equal(first, weights("c", 4))


def test_an_error_in_training_keeps_its_traceback(loopprof, own_job):
    with pytest.raises(ValueError, match="the user's own"):
        loopprof("train", own_job, "callbacks.0.action.text=fail")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_durations=1ep", "max_durations: unknown key; did you mean `max_duration`?"),
        ("profiling.folder=a", "profiling: unknown key; did you mean `profiler`?"),
        ("profiler.schedule.activ=1", "profiler.schedule.activ: unknown key; did you mean `active`?"),
        ("model.widht=8", "model.widht: unknown key; did you mean `width`?"),
        ("callbacks.0.window=3", "callbacks.0.window: unknown key; did you mean `window_size`?"),
        ("train_dataloader.dataset.sample=1", "dataset.sample: unknown key; did you mean `samples`?"),
        ("train_dataloader.batch_size='8'", "train_dataloader: loader raised ValueError"),
        ("optimizers.lr=1e-3,", "optimizers: AdamW raised TypeError"),
        ("progress_bar=flase", "progress_bar: expected true or false, not 'flase'"),
        ("max_duration=null", "max_duration: is missing, and a job needs it"),
        ("callbacks=[LRMonitor]", "callbacks.0: expected a block with a `_target_` line, not 'LRMonitor'"),
        ("eval_dataloader=val", "eval_dataloader: expected a block with a `_target_` line, not 'val'"),
        ("loggers=[{target: a.B}]", "loggers.0: expected a block with a `_target_` line"),
        ("optimizers._target_=torch.optim.Adamw", "there is no `Adamw`; did you mean `AdamW`?"),
        ("optimizers._target_=torch.optin.SGD", "there is no `optin`; did you mean `optim`?"),
        ("model._target_=absent.Model", "model._target_: cannot import absent.Model: No module named"),
        ("model._target_=torch.pi", "model._target_: expected a class or a function, not 'torch.pi'"),
        ("model._target_=7", "model._target_: expected a dotted name, not 7"),
        ("model._args_=7", "model._args_: expected a list, not 7"),
        ("model._target_=torch.nn.Identity", "model: it is of type Identity, not a ComposerModel"),
        ("model.width=7", "model: SmallLanguageModel raised AssertionError at "),
        ("train_dataloader.dataset.folder=.", "train_dataloader.dataset: SourceText raised ValueError"),
        ("max_duration=2 epochs", "Trainer raised ValueError"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_training(loopprof, override, message):
    status, out, err = loopprof("train", QUICKSTART, override)
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    assert line.startswith(f"loopprof: {QUICKSTART}: ")
    assert message in line
    assert not list(Path().rglob("*.pt.trace.json"))


def test_all_keys_are_checked_before_anything_is_built(loopprof, own_job):
    makes_a_folder = "model={_target_: os.mkdir, path: made}"
    status, _, err = loopprof("train", own_job, makes_a_folder, "callbacks.0.evnt=a")
    assert (status, "did you mean `event`?" in err) == (2, True)
    assert not Path("made").exists()


def test_a_module_that_fails_to_import_says_why(loopprof, own_job):
    Path("own_code").mkdir()
    Path("own_code/__init__.py").touch()
    Path("own_code/nets.py").write_text("import not_installed")
    status, _, err = loopprof("train", own_job, "model._target_=own_code.nets.Model")
    assert status == 2
    assert "cannot import own_code.nets.Model: No module named 'not_installed'" in err
