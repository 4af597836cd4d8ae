"""Samples, tokens and padding: what is read from batches, and what the user counts."""

import numpy as np
import pytest
import torch
from pytest import approx

from composer_loopprof import Profiler
from composer_loopprof.record.batches import sizes_of, sizes_of_input


def text(*lengths, width=10):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.ones(mask.shape, dtype=torch.long), "attention_mask": mask.long()}


class Hostile(dict):
    def __contains__(self, key):
        raise RuntimeError


PADDED = {"samples": 2, "tokens": 6, "padding": 14, "excess_padding": 12}


@pytest.mark.parametrize(
    ("batch", "sizes"),
    [
        (torch.ones(3, 5), {"samples": 3}),
        ([torch.ones(3, 5), np.ones(3), torch.tensor(1), "name"], {"samples": 3}),
        ({"x": torch.ones(3, 5), "edges": torch.ones(2, 9)}, {}),
        (text(2, 4), PADDED),
        ((text(2, 4), torch.ones(2)), PADDED),
        ({name: part.flip(1) for name, part in text(2, 4).items()}, PADDED),
        (text(10, 10), {"samples": 2, "tokens": 20, "padding": 0, "excess_padding": 0}),
        ({"input_ids": torch.ones(2, 7)}, {"samples": 2, "tokens": 14}),
        ({**text(2, 4), "attention_mask": torch.zeros(2, 1, 10, 10)}, {"samples": 2, "tokens": 20}),
        ({name: part.to("meta") for name, part in text(2, 4).items()}, {"samples": 2, "unread_masks": 1}),
        (Hostile(), {}),
        (7, {}),
        ([], {}),
    ],
)
def test_sizes(batch, sizes):
    assert sizes_of(batch) == sizes


def test_a_models_input_that_is_one_vector_is_no_batch():
    assert sizes_of_input(torch.ones(4)) == {}
    assert sizes_of_input(torch.ones(4, 1)) == sizes_of_input(torch.arange(4)) == {"samples": 4}


def report_of(clock, batch, each=lambda profiler: None):
    """Each step takes 100 s."""
    with Profiler(trace_streams=[], folder="run", quiet=True) as profiler:
        for _ in profiler.iterate([batch] * 12):
            with profiler.marker("forward"):
                clock.advance(100)
            each(profiler)
    return profiler.summary().to_dict()


def rates(report):
    throughput = report["streams"]["train"]["throughput"]
    values = (throughput[key] for key in ("samples_per_s", "tokens_per_s", "padding_share"))
    return [None if value is None else approx(value, rel=0.01) for value in values]


@pytest.mark.parametrize(
    ("batch", "expected", "at_stake"),
    [
        (text(2, 4), [0.02, 0.06, 0.7], {"longest sample": 720}),
        (text(1, 1, 1, 1, 1, 10), [0.06, 0.15, 0.75], {"like length": 900}),
        (text(2, 10), [0.02, 0.12, 0.4], {}),
        (text(10, 10), [0.02, 0.2, 0], {}),
        ("unknown", [None, None, None], {}),
    ],
)
def test_rates_and_the_padding_finding(clock, batch, expected, at_stake):
    report = report_of(clock, batch)
    assert rates(report) == expected
    found = [finding for finding in report["findings"] if finding["kind"] == "padding"]
    for finding, (advice, seconds) in zip(found, at_stake.items(), strict=True):
        assert advice in finding["advice"] and finding["seconds"] == approx(seconds, rel=0.01)


def test_padding_on_a_device_is_said_to_be_unmeasured(clock):
    report = report_of(clock, {name: part.to("meta") for name, part in text(2, 4).items()})
    assert rates(report) == [0.02, None, None]
    assert any(sentence.startswith("Padding in train") for sentence in report["not_checked"])


def test_the_users_counts_add_up_and_replace_the_batchs(clock):
    def count(profiler):
        profiler.count(tokens=np.int64(300))
        profiler.count(tokens=torch.tensor(200))

    assert rates(report_of(clock, torch.ones(4), count)) == [0.04, 5, None]
    assert rates(report_of(clock, torch.ones(4), lambda p: p.count(9))) == [0.09, None, None]


@pytest.mark.parametrize("wrong", [-1, float("nan"), "8", torch.ones(2), torch.ones(1, device="meta")])
def test_a_wrong_count_is_one_warning(clock, warned, wrong):
    report = report_of(clock, torch.ones(4), lambda profiler: profiler.count(samples=wrong))
    assert rates(report)[0] == 0.04
    assert len(warned) == 1 and "profiler.count needs samples" in warned[0]
