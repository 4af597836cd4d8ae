"""Against an S3 server on loopback. It goes by a host name, as real ones do, so clients must look it up."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import boto3
import fsspec
import psutil
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.store.remote import RemoteFolder
from composer_loopprof.store.uploader import uploader
from tests.support import forked
from tests.support.composer_job import trainer
from tests.support.loop import fit, steps
from tests.support.processes import has_ended, python, wait_for
from tests.support.traces import steps_in

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://localhost:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    settings = {"AWS_ENDPOINT_URL": endpoint, "S3_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    settings |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for name, value in {**settings, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "localhost"}.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return boto3.Session().resource("s3", endpoint_url=endpoint).create_bucket(Bucket=uuid.uuid4().hex)


def keys(bucket):
    return sorted(item.key for item in bucket.objects.all())


def trace_keys(bucket):
    return [key for key in keys(bucket) if key.endswith(".pt.trace.json")]


def test_the_folder_may_be_a_url(bucket, loopprof, warned):
    url = f"s3://{bucket.name}/jobs/run"
    for batches in (6, 7):
        trainer(Profiler(cyclic_schedule(), folder=f"s3://{bucket.name}/jobs/{{run_name}}"), batches).fit()
    assert not warned and not os.listdir()

    assert len(trace_keys(bucket)) == 2
    report = json.loads(loopprof("report", url, "--format", "json")[1])
    assert report["streams"]["train"]["steps"] == 7
    assert load(url, run=1).to_dict()["streams"]["train"]["steps"] == 6
    bucket.download_file(report["traces"][0]["path"].removeprefix(f"s3://{bucket.name}/"), "trace.json")
    assert steps_in("trace.json") == [1, 2, 3, 4]
    status, _, error = loopprof("report", f"s3://{bucket.name}/nothing")
    assert status == 2 and len(error.splitlines()) == 1


def test_a_remote_file_name_may_be_a_url(bucket, warned):
    name = f"s3://{bucket.name}/t/{{rank}}.pt.trace.json"
    job = trainer(Profiler(cyclic_schedule(), torch_prof_remote_file_name=name))
    job.fit()
    job.close()
    assert trace_keys(bucket) == ["t/0.pt.trace.json"] and not warned


def test_a_bucket_that_does_not_exist_gives_one_warning(bucket, warned, scratch):
    profiler = Profiler(cyclic_schedule(), folder="s3://no-such-bucket/run")
    trainer(profiler, max_duration="2ep").fit()
    assert (
        len(warned) == 1
        and "upload" in warned[0]
        and f"kept in {next(scratch.glob('loopprof-*'))}" in warned[0]
    )
    assert profiler.summary().to_dict()["streams"]["train"]["steps"] == 12
    assert not Path("s3:").exists()


ENDS_AT_EXIT = """
import atexit, sys, threading
from composer_loopprof import Profiler

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

loops = [Profiler(folder=url, trace_streams=[]).iterate(range(99)) for url in sys.argv[1:]]
for _ in zip(range(21), *loops):
    pass
atexit.register(setattr, threading.Thread, "start", refuse)  # as Python 3.12 does
"""


def test_a_recording_that_ends_at_exit_keeps_its_steps_in_the_bucket_or_says_where(bucket, scratch):
    urls = [f"s3://{bucket.name}/run", "s3://no-such-bucket/run"]
    with python("-c", ENDS_AT_EXIT, *urls, stderr=subprocess.PIPE, text=True) as job:
        last_line = job.communicate()[1].splitlines()[-1]
        assert job.returncode == 0 and not in_session(job.pid)
    [kept] = scratch.glob("loopprof-*")
    assert last_line == f"loopprof: {urls[1]} lacks the end of this run, which is kept in {kept}"
    assert steps(urls[0]) == steps(kept) == 21


def in_session(leader):
    def is_member(pid):
        with suppress(ProcessLookupError):
            return os.getsid(pid) == leader and not has_ended(pid)

    return list(filter(is_member, psutil.pids()))


def stops_after_its_first_upload(url, environment):
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Composer has set a handler
    os.environ.update(environment)
    tempfile.tempdir = None
    profiler = Profiler(cyclic_schedule(warmup=1, active=2), folder=url)

    def wait():
        profiler.summary()  # which writes the record up to here
        if os.fork() == 0:  # as a loader's worker, which may outlive the job
            os.setsid()
            wait_for(Path("over").exists)
            os._exit(0)
        Path("loop").write_text(str(fsspec.asyn.loop))
        time.sleep(600)

    fit(profiler, at={5: lambda: wait_for(Path("uploaded").exists), 8: wait})


def test_a_job_that_is_terminated_keeps_its_steps_and_leaves_nothing(bucket, scratch):
    url = f"s3://{bucket.name}/run"
    with forked.started(stops_after_its_first_upload, url, dict(os.environ)) as [job]:
        try:
            wait_for(lambda: trace_keys(bucket) and any(key.endswith(".record") for key in keys(bucket)))
            Path("uploaded").touch()
            wait_for(lambda: Path("loop").exists() and Path("loop").read_text())
            for pid in in_session(job.pid):  # as a scheduler does
                os.kill(pid, signal.SIGTERM)
            wait_for(lambda: not in_session(job.pid))
        finally:
            Path("over").touch()
    assert steps(url) == 8 and len(load(url).to_dict()["traces"]) == 1
    assert not list(scratch.glob("loopprof-*"))
    assert Path("loop").read_text() == "[None]"  # fsspec's, which would hang the job's forks


def test_an_upload_that_hangs_does_not_outlive_the_job(bucket, monkeypatch):
    program = (
        "import sys, threading; from composer_loopprof.store.remote import with_local_copy\n"
        "remote = with_local_copy('s3://bucket/run'); (path := remote.local / 'file').touch()\n"
        "threading.Thread(target=remote.upload, args=[path], daemon=True).start(); sys.stdin.read()"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{silent.getsockname()[1]}")
        silent.settimeout(120)
        with python("-c", program, stdin=subprocess.PIPE) as job, silent.accept()[0]:
            assert len(in_session(job.pid)) == 2
            job.communicate()
            assert not in_session(job.pid)


@pytest.fixture
def upload(bucket, tmp_path):
    remote = RemoteFolder(f"s3://{bucket.name}", tmp_path)

    def upload(name):
        Path(name).touch()
        remote.upload(tmp_path / name)

    return upload


def test_uploads_follow_what_the_job_sets_after_its_start(bucket, upload, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(OSError, match="AWS_SECRET_ACCESS_KEY"):
        upload("a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    upload("b")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"s3_additional_kwargs": {"Metadata": {"by": "conf"}}})
    upload("c")
    assert keys(bucket) == ["b", "c"] and bucket.Object("c").metadata == {"by": "conf"}


def test_an_uploader_that_was_killed_is_replaced(bucket, upload):
    upload("a")
    uploader.kill()
    upload("b")
    assert keys(bucket) == ["a", "b"]


def test_a_file_system_that_the_job_put_in_the_place_of_s3_is_used(bucket, upload, monkeypatch):
    class Renaming(s3fs.S3FileSystem):
        async def _put_file(self, local, remote, **options):
            await super()._put_file(local, f"{remote}.renamed", **options)

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", Renaming)
    monkeypatch.setattr(fsspec.asyn, "loop", [None])
    upload("a")
    assert keys(bucket) == ["a.renamed"] and fsspec.asyn.loop == [None]


def test_a_recording_that_is_discarded_leaves_the_bucket_too(bucket):
    profiler = fit(Profiler(folder=f"s3://{bucket.name}/run", trace_streams=[]))
    assert keys(bucket)
    profiler._recorder.discard()
    assert not keys(bucket)
