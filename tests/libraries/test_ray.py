"""Ray Train's workers, which the script starts on this machine or finds in a cluster."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from composer_loopprof import load

from ..support.processes import ROOT
from .ranks import check_ranks

JOBS = Path(__file__).with_name("jobs")
RUN = [sys.executable, "-m", "composer_loopprof", "run", "--folder", "run", JOBS / "ray_train.py"]
CLUSTER = [sys.executable, JOBS / "ray_cluster.py"]
# torch's TCP store listens on every interface, so the job gets a network that has only loopback.
# All its processes end with the first.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray binds to 127.0.0.1, and looks for no other address
    "RAY_USAGE_STATS_ENABLED": "0",
    "TPU_VISIBLE_CHIPS": "",  # Ray asks a cloud's metadata address about what it takes for a TPU
    "RES_OPTIONS": "attempts:0",  # no name is looked up in DNS
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture
def ray(tmp_path):
    """Runs a command that may start Ray."""
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the right to make namespaces")
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory() as short:  # the path of a socket has at most 107 bytes
        own = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "PYTHONPATH": str(ROOT)}
        options = {"env": inherited | OFFLINE | own, "capture_output": True, "text": True, "timeout": 300}
        yield lambda *command: subprocess.run([*ALONE, *command], **options)


@pytest.mark.parametrize("cluster", [[], CLUSTER], ids=["one machine", "cluster"])
def test_each_worker_is_a_rank_and_the_script_is_none(ray, cluster):
    job = ray(*cluster, *RUN)
    assert job.returncode == 0 and "loopprof:" not in job.stderr, job.stderr
    assert job.stderr.count("train: 12 steps") == 1
    check_ranks(steps=12, samples=8, pauses={"data": 0.008, "forward": 0.04, "backward": 0.08})


def test_an_error_that_ray_catches_ends_the_run(ray):
    job = ray(*CLUSTER, *RUN, "--fail")
    assert job.returncode == 1 and "the loss has diverged" in job.stderr
    assert "composer_loopprof/" not in job.stderr
    report = load("run").to_dict()
    assert (report["state"], report["error"]["type"]) == ("failed", "ArithmeticError")
    assert report["error"]["where"]["function"] == "train" and not report["other_runs"]
