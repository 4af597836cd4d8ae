"""A `Block` spells out `enter` and `leave`, and must agree with them."""

import itertools
import random
import threading

import pytest

from composer_loopprof.record import timeline as module
from composer_loopprof.record.labels import PHASE
from composer_loopprof.record.timeline import Block, Timeline

LABELS = [PHASE["forward"], None, PHASE["optimizer"]]


class Plain:
    def __init__(self, timeline, labels):
        self.timeline, self.labels, self.open = timeline, itertools.cycle(labels), []

    def __enter__(self):
        label = next(self.labels)
        self.open.append(label and self.timeline.enter(label))

    def __exit__(self, *_):
        if self.open and (span := self.open.pop()):
            self.timeline.leave(span)


class Log(list):
    def entered(self, span):
        self.append(span.start)

    def left(self, span):
        self.append(span.end)


def new_timeline():
    timeline = Timeline()
    timeline.reset(threading.get_ident())
    timeline.clock, timeline.since = itertools.count(1).__next__, 0
    return timeline


def outcome(kind, seed):
    timeline, log, chance = new_timeline(), Log(), random.Random(seed)
    moves = [lambda: timeline.watch(log), lambda: timeline.unwatch(log)]
    for block in (kind(timeline, LABELS), kind(timeline, [PHASE["data"]])):
        moves += [block.__enter__, lambda block=block: block.__exit__(None, None, None)] * 3
    for _ in range(200):
        chance.choice(moves)()
    spans = [(span.label.id, span.start, span.end, span.own) for span in timeline.row.spans]
    return spans, timeline.row.phases, timeline.top.start, timeline.top.own, log


@pytest.mark.parametrize("seed", range(5))
def test_blocks_in_any_order_give_the_spans_of_enter_and_leave(seed, monkeypatch):
    monkeypatch.setattr(module, "MAX_SPANS_PER_ROW", 30)
    spans, *rest = outcome(Block, seed)
    assert len(spans) == 30 and (spans, *rest) == outcome(Plain, seed)


def test_a_block_on_another_thread_is_not_timed():
    timeline = new_timeline()
    timeline.thread += 1
    with Block(timeline, LABELS):
        pass
    assert timeline.row.spans == [] and timeline.since == 0
