"""The digests of several cycles add up to whole rows."""

import json

import msgspec

from composer_loopprof.traces import trace_file
from composer_loopprof.traces.digest import Digest, Work, digest


def cycle(microseconds):
    """The digest of a trace in which each operator ran once."""
    events = [
        {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": 1, "ts": 1000 * index, "dur": length}
        for index, (name, length) in enumerate(microseconds.items())
    ]
    return digest(trace_file.parse(json.dumps({"traceEvents": events}).encode()))


def as_format_1_cut_it(whole):
    largest = sorted(whole.operators, key=lambda row: -row.self_s)[:25]
    return msgspec.convert({"steps": whole.steps, "operators": msgspec.to_builtins(largest)}, Digest)


OTHERS = {f"op{number}": 10 + number for number in range(30)}
CYCLES = [{**OTHERS, "slow at first": 900}, {**OTHERS, "slow at first": 1}]


def test_an_operator_is_counted_in_every_cycle_however_small():
    merged = Digest.merge([cycle(times) for times in CYCLES])
    assert len(merged.operators) == 31 and {row.count for row in merged.operators} == {2}


def test_an_operator_that_a_cut_digest_lacks_is_left_out():
    merged = Digest.merge([as_format_1_cut_it(cycle(times)) for times in CYCLES])
    assert len(merged.operators) == 24 and {row.count for row in merged.operators} == {2}


def test_a_large_operator_stays_though_another_place_of_its_phase_was_cut():
    small = [Work(("forward",), name, 1, 0.001) for name in list(OTHERS)[:25]]
    large = Work(("forward", "backbone"), "convolution", 4, 2.0)
    assert large in Digest.merge([Digest(operators=[*small, large])]).operators
