"""Real models on a CPU. Only the clock is planted."""

import pytest
import torch

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.record import machine

from .planted import spend
from .test_findings import of_kind


@pytest.mark.parametrize("fused", [None, True])
def test_an_optimizer_that_is_not_fused(planted, profiler, monkeypatch, fused):
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    # Each of the two versions calls one of these.
    monkeypatch.setattr(torch.Tensor, "addcdiv_", lambda *_, **__: spend(0.03))
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: spend(0.03))
    profiler.attach(model, optimizer=optimizer)
    for batch in profiler.iterate([torch.ones(2, 4)] * 12):
        model(batch).sum().backward()
        optimizer.step()
        profiler.marker("loss")(spend)(0.002)
    found = of_kind(profiler.summary().to_dict(), "unfused_optimizer")
    assert len(found) == (not fused)
    for one in found:
        assert "fused=True" in one["advice"] and one["fix"] == {"id": "fused_optimizer", "value": True}
        assert one["expected_step_s"] == pytest.approx(0.002 + 0.03 / 4, rel=0.05)


@pytest.mark.parametrize(
    ("lacks", "is_half", "is_found"),
    [(["bfloat16"], True, True), ([], True, False), (["bfloat16"], False, False)],
)
def test_a_half_type_that_the_cpu_lacks(clock, monkeypatch, lacks, is_half, is_found):
    monkeypatch.setattr(machine, "_half_types_lacking", lambda: lacks)
    model = torch.nn.Linear(256, 256)
    profiler = Profiler(cyclic_schedule(wait=3, active=2), folder="run", sample_stacks=False, quiet=True)
    profiler.attach(model)
    for batch in profiler.iterate([torch.ones(256, 256)] * 8):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            model(batch).sum().backward()
        clock.advance(1)
    found = of_kind(profiler.summary().to_dict(), "full_precision")
    assert [one["fix"] for one in found] == [{"id": "precision", "value": "fp32"}] * is_found
    assert all("bfloat16" in one["evidence"] and "torch.autocast" in one["advice"] for one in found)
