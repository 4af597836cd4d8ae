"""A slow script is run, the advice is applied, and the comparison shows the finding gone."""

import json
from pathlib import Path

import pytest

from composer_loopprof import compare, load

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

SCRIPT = """import time
import torch
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.15)
        return torch.ones(4)

model = torch.nn.Linear(4, 4)
model.register_forward_hook(lambda *_: time.sleep(0.1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in DataLoader(Rows(), num_workers=0):
    model(x).sum().backward()
    optimizer.step()
"""


def test_the_finding_is_gone(server, loopprof):
    Path("job.py").write_text(SCRIPT)
    server.run("job.py", settings=["trace_streams=[]"])
    status, _, err = loopprof("compare", "run")
    assert status == 2 and "only one run" in err
    before = load("run")
    (finding,) = [row for row in before.to_dict()["findings"] if row["kind"] == "input_bound"]
    assert "num_workers" in finding["advice"]

    Path("fixed.py").write_text(SCRIPT.replace("num_workers=0", "num_workers=4"))
    server.run("fixed.py", settings=["trace_streams=[]"])
    status, out, _ = loopprof("compare", "run", "--format", "json")
    result = json.loads(out)
    assert status == 0 and finding in result["findings"]["gone"]
    train = result["streams"]["train"]
    assert train["phases"]["data"]["verdict"] == "faster"
    step_s = train["a_s"]
    assert train["predicted_gain"] == pytest.approx(1 - finding["expected_step_s"] / step_s, abs=0.15)
    assert train["measured_gain"] == pytest.approx(1 - train["b_s"] / step_s)
    assert any(row["source"] == "time.sleep(0.15)" and row["change_s"] < 0 for row in train["lines"])
    assert not any("register_forward_hook" in row["source"] for row in train["lines"]), "it only moved"

    text = loopprof("compare", "run")[1]
    assert "Findings that are gone\n  - input_bound" in text and "predicted a gain of" in text
    assert text.strip() == str(compare(before, load("run"))).strip()
