"""A short run sees its own changes to files, and leaves none behind."""

import io
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from composer_loopprof.auto.short.files import FileGuard

from ..support.short_runs import contents, in_a_short_run

NAMES = ["a", "b", "latest", "d", "d/a", "d/e", "d/e/a", "n", "n/a", "to_d/a", "d/new"]


def make_files(folder):
    Path(folder, "d/e").mkdir(parents=True)
    for name in ("a", "d/a", "d/e/a"):
        Path(folder, name).write_text(name)
    Path(folder, "latest").symlink_to("d/a")
    Path(folder, "to_d").symlink_to("d")


def change(path, mode):
    with open(path, mode) as file:
        file.write(b"x")


OPERATIONS = [
    *(lambda path, _, mode=mode: change(path, mode) for mode in ("wb", "ab", "xb", "r+b")),
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.mkdir(path),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.truncate(path, 1),
    lambda path, _: Path(path).touch(),
    lambda path, other: os.symlink(os.path.basename(other), path),
    lambda path, other: os.replace(path, other),
    shutil.copy2,
]


def random_changes(folder, seed):
    """Lists whether each operation worked, and what the folder then held."""
    chance, history = random.Random(seed), []
    for _ in range(25):
        number, names = chance.randrange(len(OPERATIONS)), chance.sample(NAMES, 2)
        try:
            worked = OPERATIONS[number](*(f"{folder}/{name}" for name in names)) or True
        except OSError:
            worked = False
        history.append((number, names, bool(worked), contents(folder)))
    return history


def test_random_changes_look_real_and_are_not():
    seeds = range(30)
    for seed in seeds:
        make_files(f"real{seed}"), make_files(f"guarded{seed}")
    expected = [random_changes(f"real{seed}", seed) for seed in seeds]
    before = contents()

    def job():
        for seed in seeds:
            for seen, real in zip(random_changes(f"guarded{seed}", seed), expected[seed], strict=True):
                assert seen == real, (seed, seen, real)

    in_a_short_run(job)
    assert contents() == before


def test_each_kind_of_checkpoint_loads_again_and_replaces_nothing():
    safetensors = pytest.importorskip("safetensors.torch")
    tokenizers = pytest.importorskip("tokenizers")
    names = ["a.pt", "ä.pt", "a.safetensors", "a.npy", "a.json", "a.jit", "a.bin"]
    Path("old").mkdir()
    for name in names:
        Path("old", name).write_text("the user's")
    Path("link").symlink_to(Path("old").absolute())
    before, weights = contents(), torch.arange(3.0)

    def job():
        os.makedirs("new/checkpoint-20")
        for folder in map(Path, ("old", "link", "new/checkpoint-20")):
            for name in ("a.pt", "ä.pt"):
                torch.save(weights, folder / name)
                assert torch.load(str(folder / name), mmap=True).equal(weights)
            safetensors.save_file({"w": weights}, folder / "a.safetensors")
            assert safetensors.load_file(folder / "a.safetensors")["w"].equal(weights)
            np.save(folder / "a.npy", weights.numpy())
            assert np.load(folder / "a.npy", mmap_mode="r+").tolist() == [0, 1, 2]
            tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "a.json"))
            assert tokenizers.Tokenizer.from_file(str(folder / "a.json")).get_vocab_size() == 0
            if hasattr(torch.jit, "script"):
                torch.jit.save(torch.jit.script(torch.nn.Identity()), folder / "a.jit")
                assert torch.jit.load(folder / "a.jit")(weights).equal(weights)
            for place in (folder, None):
                with tempfile.NamedTemporaryFile(dir=place, delete=False) as file:
                    file.write(b"new")
                os.replace(file.name, folder / "a.bin")
                assert (folder / "a.bin").read_bytes() == b"new"
        os.chdir("new/checkpoint-20")  # as Hydra does
        assert Path.cwd().name == "checkpoint-20" and Path("../../old/a.bin").read_bytes() == b"new"
        assert {path.name for path in Path().glob("*.pt")} == {"a.pt", "ä.pt"}

    in_a_short_run(job)
    assert contents() == before


def test_other_ways_to_a_file_are_refused_or_skipped():
    make_files(".")
    before = contents()

    def job():
        with pytest.raises(PermissionError, match="loopprof"):
            io.FileIO("a", "w")
        with pytest.raises(PermissionError, match="loopprof"):
            os.remove("a", dir_fd=os.open("d", os.O_RDONLY))
        assert os.system("cd d && rm -r e") == subprocess.call(["mv", "a", "b"]) == 0
        assert subprocess.check_output(["cat", "a"]) == b"a"

    in_a_short_run(job)
    assert contents() == before


def test_only_a_new_log_is_really_written():
    Path("old.log").write_text("old\n")

    def job():
        for name in ("old.log", "new.log", "new.log"):
            with open(name, "a") as log:
                log.write("line\n")
        assert Path("old.log").read_text() == "old\nline\n"

    in_a_short_run(job)
    assert contents() == {"old.log": b"old\n", "new.log": b"line\nline\n"}


STAND_INS = {
    "wandb": "def init(project=None, *, mode=None): return mode",
    "neptune": "class Run:\n def __init__(self, *, mode=None): self.mode = mode\ninit_run = Run",
    "mlflow": "def set_tracking_uri(uri): return uri\n"
    "class MlflowClient:\n def __init__(self, tracking_uri=None): self.uri = tracking_uri",
}


def test_trackers_get_nothing(monkeypatch):
    from torch.utils.tensorboard import SummaryWriter

    for name, source in STAND_INS.items():
        Path(f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("WANDB_MODE", "online")
    before = contents()

    def job():
        import mlflow
        import neptune
        import wandb

        assert wandb.init("mine", mode="online") == os.environ["WANDB_MODE"] == "disabled"
        assert neptune.init_run(mode="async").mode == "debug" and os.environ["COMET_AUTO_LOG_DISABLE"] == "1"
        stores = {mlflow.set_tracking_uri("theirs"), mlflow.MlflowClient("theirs").uri}
        assert stores == {os.environ["MLFLOW_TRACKING_URI"]} and stores.pop().startswith("file://")
        with SummaryWriter(".") as writer:
            writer.add_scalar("loss", 1.0)
        assert list(Path().glob("events.*"))

    in_a_short_run(job)
    assert contents() == before


def test_nothing_is_written_to_s3():
    session = pytest.importorskip("botocore.session")
    from botocore.config import Config

    with socket.create_server(("127.0.0.1", 0)) as server:
        config = Config(retries={"max_attempts": 0}, read_timeout=1, proxies={}, defaults_mode="legacy")
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}

        def job():
            s3 = session.Session().create_client(
                "s3", "us-east-1", endpoint_url=endpoint, config=config, **keys
            )
            s3.put_object(Bucket="bucket", Key="latest.pt", Body=b"new")
            s3.delete_object(Bucket="bucket", Key="latest.pt")

        in_a_short_run(job)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_hdf5_checkpoint_changes_only_in_the_view():
    with h5py.File("old.h5", "w") as file:
        file["step"] = 1
    before = contents()

    def job():
        for name, mode in (("old.h5", "a"), ("old.h5", "r+"), ("old.h5", "w"), ("new.h5", "x")):
            with h5py.File(name, mode) as file:
                assert ("step" in file) == (mode in ("a", "r+"))
                file[mode] = 2
            with h5py.File(Path(name)) as file:
                assert file[mode][()] == 2
        with pytest.raises(FileExistsError):
            h5py.File("old.h5", "w-")

    in_a_short_run(job)
    assert contents() == before


def test_nothing_is_pushed_to_the_hub():
    hub = pytest.importorskip("huggingface_hub")
    Path("model.bin").write_bytes(b"new")
    with socket.create_server(("127.0.0.1", 0)) as server:

        def job():
            socket.setdefaulttimeout(1)
            api = hub.HfApi(f"http://127.0.0.1:{server.getsockname()[1]}", token="made-up")
            hub.hf_api.api.endpoint = api.endpoint
            for client in (api, hub.hf_api):
                assert client.upload_folder(repo_id="me/model", folder_path=".", run_as_future=True).done()
                client.upload_file(repo_id="me/model", path_or_fileobj="model.bin", path_in_repo="model.bin")
                client.delete_file("model.bin", "me/model")

        in_a_short_run(job)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


class Bucket(LocalFileSystem):
    """Google's storage, in local files that the view does not cover."""

    protocol = ("gs", "gcs")


def test_a_bucket_is_read_and_not_changed(monkeypatch):
    monkeypatch.setattr(FileGuard, "install", lambda guard: None)
    Path("latest.pt").write_bytes(b"old")
    before = contents()

    def job():
        bucket = Bucket()
        with bucket.transaction, bucket.open("latest.pt", "wb") as file:  # as Lightning saves
            torch.save(torch.ones(2), file)
        bucket.write_text("notes.txt", "new")
        bucket.upload(__file__, "latest.pt")
        bucket.move("latest.pt", "older.pt")
        bucket.delete("latest.pt")
        assert bucket.cat_file("latest.pt") == b"old"

    in_a_short_run(job)
    assert contents() == before


def test_composer_uploads_to_none_of_its_object_stores():
    stores = pytest.importorskip("composer.utils.object_store")

    def job():
        for kind in set(stores.ObjectStore.__subclasses__()) - {stores.S3ObjectStore}:
            if kind.__module__.startswith("composer."):
                assert object.__new__(kind).upload_object("latest.pt", __file__) is None  # it has no client

    in_a_short_run(job)
