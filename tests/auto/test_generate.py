import pytest

from composer_loopprof import load

from .support import SCRIPTS, planted, streams


def test_a_script_that_only_generates(server):
    assert server.run(SCRIPTS / "generates.py", "alone", settings=[]).status == 0
    ((name, stream),) = streams().items()
    assert (name, stream["steps"], planted(stream)) == ("generate", 5, {"forward": 5000, "other": 500})
    assert stream["throughput"]["generated_tokens_per_s"] == pytest.approx(10 / 1000, rel=0.01)


def test_a_script_that_trains_on_its_answers_and_evaluates_by_generating(server):
    assert server.run(SCRIPTS / "generates.py", settings=[]).status == 0
    found = {name: (stream["steps"], planted(stream)) for name, stream in streams().items()}
    assert found.pop("generate") == (11, {"forward": 11_000})
    assert found == {"train": (6, {}), "rollout": (6, {}), "eval": (4, {})}
    assert load("run").to_dict()["findings"] == []


@pytest.mark.parametrize(("how", "decoding_s", "causes"), [("cached", 300, []), ("anew", 1500, ["cache"])])
def test_a_generate_of_the_models_own(server, how, decoding_s, causes):
    assert server.run(SCRIPTS / "own_generate.py", how, settings=[]).status == 0
    found = {name: (stream["steps"], planted(stream)) for name, stream in streams().items()}
    assert found == {"train": (12, {"forward": 1200}), "generate": (4, {"forward": 4 * (300 + decoding_s)})}
    generate = streams()["generate"]
    means = {row["name"]: round(row["mean_s"], -2) for row in generate["markers"]}
    assert means == {"prefill": 300, "decoding": decoding_s}
    rates = generate["throughput"]
    assert rates["generated_tokens_per_s"] == pytest.approx(8 / (300 + decoding_s), rel=0.01)
    assert rates["padding_share"] is None
    assert [(one["subject"], one["fix"]) for one in load("run").to_dict()["findings"]] == [
        (cause, None) for cause in causes
    ]


def test_answers_that_are_rewarded_make_a_rollout_with_the_rewards_time(server):
    assert server.run(SCRIPTS / "rewarded.py", settings=[]).status == 0
    found = {name: (stream["steps"], planted(stream)) for name, stream in streams().items()}
    assert found == {"train": (6, {}), "rollout": (6, {"other": 3000}), "generate": (6, {"forward": 6000})}
    assert load("run").to_dict()["lifetime"]["parts"]["evaluation"] < 100
