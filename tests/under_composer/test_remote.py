"""Against an S3 server on loopback."""

import json
import os
import uuid
from pathlib import Path

import boto3
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from composer_loopprof import Profiler, load
from tests.support.composer_job import trainer
from tests.support.traces import steps_in


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    settings = {"AWS_ENDPOINT_URL": endpoint, "S3_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    settings |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for name, value in {**settings, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return boto3.Session().resource("s3", endpoint_url=endpoint).create_bucket(Bucket=uuid.uuid4().hex)


def trace_keys(bucket):
    return sorted(item.key for item in bucket.objects.all() if item.key.endswith(".pt.trace.json"))


def test_the_folder_may_be_a_url(bucket, loopprof, warned):
    url = f"s3://{bucket.name}/jobs/run"
    for batches in (6, 7):
        trainer(Profiler(folder=f"s3://{bucket.name}/jobs/{{run_name}}"), batches).fit()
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
    job = trainer(Profiler(torch_prof_remote_file_name=f"s3://{bucket.name}/t/{{rank}}.pt.trace.json"))
    job.fit()
    job.close()
    assert trace_keys(bucket) == ["t/0.pt.trace.json"] and not warned


def test_a_bucket_that_does_not_exist_gives_one_warning(bucket, warned):
    profiler = Profiler(folder="s3://no-such-bucket/run")
    trainer(profiler, max_duration="2ep").fit()
    assert len(warned) == 1 and "upload" in warned[0]
    assert profiler.summary().to_dict()["streams"]["train"]["steps"] == 12
    assert not Path("s3:").exists()
