"""Which Python loops count as loops over small operators."""

import ast

import pytest
import torch

from composer_loopprof.record.sampling.loops import loops_over_data

from .jobs import line, train
from .planted import Slow, spend
from .test_findings import of_kind

BATCHES = [torch.ones(100, 4)] * 40


class Gate(torch.nn.Linear):
    is_looping = True

    def forward(self, rows):
        rows = super().forward(rows)
        rows.register_hook(lambda _: spend(0.002))
        if self.is_looping:
            return torch.stack([row * row.mean(Slow(40e-6)).sigmoid() for row in rows])  # line: gate
        return rows * rows.mean(Slow(0.004)).sigmoid()


def test_a_loop_over_rows_is_named(profiler, planted):
    [found] = of_kind(train(profiler, BATCHES, model=Gate(4, 4)), "small_operators")
    assert found["where"] == {"file": __file__, "line": line("gate", __file__), "function": "forward"}
    assert "more in backward" in found["evidence"]


def test_the_same_work_on_whole_tensors_is_no_finding(profiler, planted):
    model = Gate(4, 4)
    model.is_looping = False
    assert not of_kind(train(profiler, BATCHES, model=model), "small_operators")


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
def test_only_loops_over_data_count(source, is_over_data):
    assert bool(loops_over_data(list(ast.walk(ast.parse(source))))) == is_over_data
