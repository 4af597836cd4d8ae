"""Each of `tune`'s fixes takes effect in a real step. Those on a GPU are for `make test-gpu`."""

import json
from collections import ChainMap
from pathlib import Path

import pytest

from tests.support import processes

# It prints what its last step saw.
SCRIPT = """
import gc, json, os, sys
from composer_loopprof.auto.short.plan import Trial
from composer_loopprof.auto.short.trial import TrialSetup

device, fixes = sys.argv[1], [{"id": id, "value": value} for id, value in json.loads(sys.argv[2]).items()]
trial = TrialSetup(Trial("run", fixes, 0))
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Note(nn.Module):
    @torch.compiler.disable
    def note(self, maps, is_compiled):
        seen.update(dtype=str(maps.dtype), compile=is_compiled)
        seen.update(memory_format=maps.is_contiguous(memory_format=torch.channels_last))

    def forward(self, maps):
        self.note(maps, torch.compiler.is_compiling())
        return maps

seen, frozen = {}, gc.get_freeze_count()
torch.set_num_threads(2)
model = nn.Sequential(nn.Conv2d(8, 8, 3), Note(), nn.Flatten(), nn.Linear(32, 1)).to(device)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device)
loader, losses = DataLoader(TensorDataset(torch.randn(12, 8, 4, 4)), 4), []
for step, (images,) in enumerate(loader):
    optimizer.zero_grad()
    losses.append(model(images.to(device)).square().mean())
    scaler.scale(losses[-1]).backward()
    scaler.step(optimizer)
    scaler.update()
    if step == 0:
        trial.first_step_ended()
assert trial.losses() == [loss.item() for loss in losses]
seen.update(
    num_workers=loader.num_workers, persistent_workers=loader.persistent_workers,
    pin_memory=device == "cuda" and images.is_pinned(), num_threads=torch.get_num_threads(),
    fused_optimizer=optimizer.param_groups[0]["fused"], gc_freeze=gc.get_freeze_count() > frozen,
    cudnn_benchmark=torch.backends.cudnn.benchmark, tf32=torch.backends.cuda.matmul.allow_tf32,
    blocking="CUDA_LAUNCH_BLOCKING" in os.environ,
)
print(json.dumps([seen, trial.losses()]))
"""
SETTINGS = {"num_workers": 1, "persistent_workers": True, "num_threads": 1, "gc_freeze": True}
ON_ANY_DEVICE = [
    (SETTINGS, SETTINGS),
    ({"fused_optimizer": True}, {"fused_optimizer": True}),
    ({"memory_format": "channels_last", "fused_optimizer": True}, {"memory_format": True}),
    ({"cudnn_benchmark": True}, {"cudnn_benchmark": True}),
    ({"turn_off": "CUDA_LAUNCH_BLOCKING"}, {"blocking": False}),
    ({"precision": "tf32"}, {"tf32": True}),
    ({"precision": "bf16"}, {"dtype": "torch.bfloat16"}),
]
ON_A_GPU = [
    ({"pin_memory": True}, {"pin_memory": True}),
    ({"compile": "default"}, {"compile": True}),
    ({"compile": "reduce-overhead"}, {"compile": True}),
]


@pytest.mark.parametrize(
    ("device", "fixes", "expected"),
    [
        ("cpu", *(dict(ChainMap(*side)) for side in zip(*ON_ANY_DEVICE[:-1], strict=True))),
        ("cpu", *ON_ANY_DEVICE[-1]),
        *(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in (*ON_ANY_DEVICE, *ON_A_GPU)),
    ],
    ids=str,
)
def test_a_fix_takes_effect_and_keeps_the_loss(device, fixes, expected, warm_python):
    def run(fixes):
        done = warm_python(SCRIPT, device, json.dumps(fixes))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    (before, usual_losses), (after, losses) = run({}), run(fixes)
    assert all(before[key] != value == after[key] for key, value in expected.items()), (before, after)
    assert losses == pytest.approx(usual_losses, rel=0.1)


CONVOLUTIONS = """
import torch
from torch import nn

layers = [nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.BatchNorm2d(256), nn.ReLU()) for _ in range(8)]
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    optimizer.zero_grad()
    model(torch.randn(64, 256, 56, 56, device="cuda")).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.gpu
@pytest.mark.usefixtures("card_to_itself")
@pytest.mark.timeout(1800)
def test_tune_speeds_up_convolutions():
    Path("train.py").write_text(CONVOLUTIONS)
    done = processes.run_python(
        "-m", "composer_loopprof", "tune", "--change-rounding", "--format=json", "train.py"
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert {fix["id"] for fix in result["best"]["fixes"]} & {"precision", "memory_format"}
    assert result["best"]["speedup"] > 1.2 and "failed" not in [one["verdict"] for one in result["trials"]]
