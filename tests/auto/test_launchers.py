"""The real command, with the launchers that start a script's ranks."""

import sys
from pathlib import Path

import pytest

from ..hosts.test_run import loopprof_run
from ..support import processes
from .support import SCRIPTS, streams

BIN = Path(sys.executable).parent
# They meet through a file, because torch's TCP store listens on every interface.
TORCHRUN = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
TORCHRUN += ["--rdzv-endpoint=agents", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ([*TORCHRUN, SCRIPTS / "distributed.py", "ddp"], 2),
        ([SCRIPTS / "distributed.py", "ddp", "spawn"], 2),
        ([BIN / "accelerate", "launch", "--cpu", "--num_processes=1", SCRIPTS / "with_accelerate.py"], 1),
    ],
    ids=["torchrun", "mp.spawn", "accelerate launch"],
)
def test_each_rank_is_profiled_and_the_launcher_is_not(command, ranks):
    options = ["--folder", "my run/node {node_rank} with {local_world_size}", "--set", "trace_streams=[]"]
    status, _, err = loopprof_run(*options, *command, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert status == 0 and "loopprof:" not in err, err
    assert err.count("train: 12 steps") == 1
    assert len(list(Path("my run").rglob("*.record"))) == ranks
    for rank in range(ranks):
        train = streams(f"my run/node 0 with {ranks}", rank=rank)["train"]
        assert (train["steps"], train["traced_steps"]) == (12, 0)


def test_the_local_rank_that_a_launcher_puts_first_goes_to_the_script():
    Path("show.py").write_text("import sys; print(*sys.argv[1:])")
    job = processes.run_python("-m", "composer_loopprof", "--local_rank=3", "run", "show.py", "--epochs=2")
    assert job.stdout == "--local_rank=3 --epochs=2\n"
