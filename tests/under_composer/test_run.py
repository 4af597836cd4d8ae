from pathlib import Path

from composer_loopprof import load

from ..hosts.test_run import TIMED_ONLY, loopprof_run, steps, write
from ..support import traces

# One launch for three trainers, because each process takes seconds to import Composer.
SCRIPT = """
import os, torch, composer_loopprof
from composer.profiler import JSONTraceHandler, Profiler, cyclic_schedule
from tests.support.composer_job import At, loader, trainer

meeting = f"file://{os.getcwd()}/ranks"  # so nothing listens on the launcher's port
torch.distributed.init_process_group("gloo", meeting, rank=int(os.environ["RANK"]), world_size=2)
trainer(None, train_dataloader=loader(3, sized=False), max_duration="3ba").fit()

handler = JSONTraceHandler(folder="markers")
profiler = Profiler(cyclic_schedule(wait=2, warmup=1, active=2), [handler], torch_prof_folder="theirs")
marked = At("batch_end", lambda state: profiler.marker("mine")(lambda: None)())
data = {"train_dataloader": loader(6, sized=False), "max_duration": "6ba"}
trainer(profiler, **data, callbacks=marked, run_name="second").fit()

attached = trainer(None, **data, run_name="third")
composer_loopprof.Profiler(folder="own", trace_streams=[]).attach(attached)
attached.fit()
"""


def test_under_its_launcher_ours_joins_a_trainer_or_takes_the_place_of_composers_profiler():
    launcher = ["-m", "composer.cli.launcher", "-n", 2, "--master_port", 29500]
    arguments = ["--config", write("c.yaml", TIMED_ONLY), write("train.py", SCRIPT)]
    status, out, err = loopprof_run(*arguments, launcher=launcher)
    assert status == 0 and "loopprof:" not in err, out + err
    assert [steps("run", rank=rank) for rank in (0, 1)] == [{"train": 3}] * 2

    assert traces.traced_steps("theirs") == [[3, 4]] * 2
    assert load("second").to_dict()["run"]["ranks"] == [0, 1]
    assert Path("markers/merged_trace.json").exists()
    (marker,) = load("second").to_dict()["streams"]["train"]["markers"]
    assert (marker["name"], marker["count"]) == ("mine", 6)
    assert steps("own") == {"train": 6}
