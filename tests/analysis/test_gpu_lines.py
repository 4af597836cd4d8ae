"""A trace tells where in the step the host holds up the GPU, and the samples tell the line."""

from pathlib import Path

import msgspec
import numpy as np
import pytest

from composer_loopprof import load
from composer_loopprof.phases import PHASES
from composer_loopprof.store import frames
from composer_loopprof.store.schema import COMPUTING, NATIVE, STACK_SAMPLE, Chunk, Frame, LabelInfo, pack
from composer_loopprof.summary import analyse

from .test_gpu_findings import STEPS, run_with, small_launches

ITEM = (Frame("train.py", 9, "forward", ""), Frame(NATIVE, 0, ".item", ""))
COPY = (Frame("train.py", 20, "main", ""), Frame(NATIVE, 0, ".cuda", ""))
SOFTMAX = (Frame("train.py", 7, "forward", ""), Frame(NATIVE, 0, ".softmax", ""))
LAYERS = (Frame("train.py", 8, "forward", ""), Frame("torch/nn/modules/linear.py", 1, "forward", "torch"))
IN_A_LIBRARY = (Frame("transformers/trainer.py", 5, "train", "transformers"), ITEM[1])


def finding_with(step, *sampled):
    """Gives a run's only finding. Each of `sampled` is a phase, a stack and its milliseconds in a step."""
    run_with(step)
    known = len(analyse("run", None, None).streams[0].record.labels)
    labels = [LabelInfo("phase", name, "", index) for index, name in enumerate(PHASES)]
    entries = [
        (row, known + PHASES.index(phase), known, stack, COMPUTING, milliseconds / 1000)
        for row in range(STEPS)
        for stack, (phase, _, milliseconds) in enumerate(sampled)
    ]
    stacks = [msgspec.msgpack.encode(stack) for _, stack, _ in sampled]
    chunk = Chunk(labels=labels, packed_stacks=stacks, stack_samples=pack(np.array(entries, STACK_SAMPLE)))
    frames.append(Path("run/loopprof/rank00000-simulated.record"), chunk)
    [found] = load("run").to_dict()["findings"]
    return found


def sync_in_forward(trace, rank):
    with trace.span("forward", "phase"):
        trace.launch(40_000)
        trace.item()
        small_launches(trace, 100)


def test_a_sync_gets_the_line_at_which_the_host_stands_in_that_phase():
    sampled = ("forward", LAYERS, 8), ("forward", ITEM, 6), ("forward", SOFTMAX, 1), ("backward", COPY, 26)
    found = finding_with(sync_in_forward, *sampled)
    assert (found["kind"], found["where"]) == (
        "host_sync",
        {"file": "train.py", "line": 9, "function": "forward"},
    )
    assert "train.py:9 in forward, which calls the method item()" in found["evidence"]
    assert "with_stack" not in found["advice"]


@pytest.mark.parametrize(
    "sampled",
    [
        pytest.param([("forward", LAYERS, 14), ("forward", SOFTMAX, 1)], id="too short for the wait"),
        pytest.param(
            [("forward", ITEM, 5), ("forward", SOFTMAX, 5), ("forward", COPY, 5)], id="none stands out"
        ),
        pytest.param([("forward", IN_A_LIBRARY, 15)], id="not the user's"),
        pytest.param([("backward", ITEM, 26)], id="another phase"),
    ],
)
def test_no_line_is_guessed(sampled):
    found = finding_with(sync_in_forward, *sampled)
    assert (found["kind"], found["where"]) == ("host_sync", None)
    assert "torch_prof_with_stack=True" in found["advice"]


@pytest.mark.parametrize(("function", "line"), [("forward", 9), ("log", 3)])
def test_samples_add_the_line_to_a_traces_function_and_never_contradict_it(function, line):
    def step(trace, rank):
        with trace.frame(f"train.py(3): {function}"):
            sync_in_forward(trace, rank)

    where = finding_with(step, ("forward", ITEM, 15))["where"]
    assert (where["function"], where["line"]) == (function, line)


def test_a_pageable_copy_gets_its_line():
    def step(trace, rank):
        with trace.span("forward", "phase"):
            trace.copy(12_000, 10**8)
            trace.launch(38_000)

    found = finding_with(step, ("forward", COPY, 12), ("forward", LAYERS, 3))
    assert (found["kind"], found["where"]["line"]) == ("slow_copies", 20)
