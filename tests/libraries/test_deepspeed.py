"""Two ranks of DeepSpeed ZeRO on the CPU, under DeepSpeed's own launcher."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import processes
from .ranks import check_ranks

JOB = Path(__file__).with_name("jobs") / "zero.py"
DEEPSPEED = [Path(sys.executable).with_name("deepspeed"), "--hostfile=none"]
RUN = ["composer_loopprof", "run", "--folder", "run"]


@pytest.mark.parametrize(
    "command",
    [
        ["-m", *RUN, *DEEPSPEED, JOB, "--stage=2"],
        [*DEEPSPEED, "--module", *RUN, JOB, "--stage=3"],
        [*DEEPSPEED, JOB, "--stage=2", "--attach=run"],
        [*DEEPSPEED, JOB, "--stage=3", "--attach=run"],
    ],
    ids=["run, stage 2", "run behind the launcher, stage 3", "attach, stage 2", "attach, stage 3"],
)
def test_an_update_is_one_step_with_all_its_batches(command, tmp_path):
    env = {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2", "HOME": str(tmp_path)}
    with processes.python(
        *command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        out, err = job.communicate()
    assert job.returncode == 0 and "loopprof:" not in err, err
    assert sorted(re.findall(r"rank (\d) made (\d+) updates", out)) == [("0", "12"), ("1", "12")]
    pauses = {"data": 0.008, "forward": 0.04, "backward": 0.08, "optimizer": 0.01}
    check_ranks(steps=12, samples=16, pauses=pauses)
