"""How often TensorBoard's log folder is searched."""

import os
from types import SimpleNamespace

from benchmarks.simulated import write_run
from composer_loopprof.tensorboard_plugin import log_folder


def test_a_large_log_folder_is_seldom_searched(monkeypatch, clock):
    walks, walk = [], os.walk

    def slow_walk(top):
        walks.append(top)
        clock.advance(10)
        return walk(top)

    monkeypatch.setattr(os, "walk", slow_walk)
    monkeypatch.setattr(log_folder, "time", SimpleNamespace(monotonic=lambda: clock() / 1e9))
    logs = log_folder.LogFolder(".")
    for _ in range(5):
        assert not logs.run_folders()
        clock.advance(30)
    assert len(walks) == 1
    write_run("run", steps=10)
    clock.advance(600)
    assert list(logs.run_folders()) == ["run"]
