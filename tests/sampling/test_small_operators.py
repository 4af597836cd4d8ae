"""Which Python loops count as loops over small operators."""

import pytest
import torch

from composer_loopprof.analysis.loops import Loops

from .jobs import line, train
from .test_findings import of_kind


class Gate(torch.nn.Linear):
    is_looping = True

    def forward(self, rows):
        if self.is_looping:
            return torch.stack([row * row.mean().sigmoid() for row in super().forward(rows)])  # line: gate
        rows = super().forward(rows)
        return rows * rows.mean(1, keepdim=True).sigmoid()


def test_a_loop_over_rows_is_named(profiler):
    [found] = of_kind(train(profiler, [torch.ones(1000, 4)] * 40, model=Gate(4, 4)), "small_operators")
    assert found["where"] == {"file": __file__, "line": line("gate", __file__), "function": "forward"}
    assert "more in backward" in found["evidence"]


def test_the_same_work_on_whole_tensors_is_no_finding(profiler):
    model = Gate(4, 4)
    model.is_looping = False
    assert not of_kind(train(profiler, [torch.ones(1000, 4)] * 40, model=model), "small_operators")


@pytest.mark.parametrize(
    ("source", "is_over_data"),
    [
        ("for row in rows: total += row.sum()", True),
        ("for i in range(500): total += rows[i]", True),
        ("[one.sum() for one in rows.chunk(500)]", True),
        ("[one.sum() for one in (*rows, last)]", True),
        ("[one.sum() for part in (a, b) for one in part]", True),
        ("while total < 1: total += step", True),
        ("[one.transpose(1, 2) for one in self.project(hidden).chunk(3, dim=-1)]", False),
        ("[one.transpose(1, 2) for one in (query, key, value)]", False),
        ("for i in range(2): total += rows[i]", False),
        ("for layer in self.layers: hidden = layer(hidden)", False),
        ("for batch in loader: model(batch).backward()", False),
    ],
)
def test_only_loops_over_data_count(tmp_path, source, is_over_data):
    (file := tmp_path / "model.py").write_text(source)
    assert bool(Loops({(str(file), 1): source}).around(str(file), 1)) == is_over_data
