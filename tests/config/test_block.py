"""The `profiler:` block. Whole jobs are in under_composer/test_train.py."""

import sys
from inspect import signature
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from composer_loopprof import JSONTraceHandler, Profiler, ProfilerAction, cyclic_schedule

JOB = """\
variables:
  traced: 3
save_folder: ${a_resolver_of_the_jobs_own:x}
scheduler: {name: cosine}
profiler:
  folder: 'résultats/{run_name}'
  sys_prof_net : yes
  torch_prof_use_gzip: true
  json_trace_handler:
    folder: events
  schedule:
    skip_first: 2
    active: ${variables.traced}
"""


def read(content, *overrides):
    Path("job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Profiler.from_yaml("job.yaml", overrides)


def refusal(content, *overrides):
    with pytest.raises(ValueError, match=r"^job\.yaml: [^\n]*\Z") as raised:
        read(content, *overrides)
    return str(raised.value).removeprefix("job.yaml: ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_block_is_read_from_a_whole_job_however_it_was_saved(encoding, line_end):
    mark = "\ufeff" if "16" in encoding else ""
    profiler = read((mark + JOB.replace("\n", line_end)).encode(encoding))
    assert profiler.schedule == cyclic_schedule(skip_first=2, active=3)
    assert [handler.folder for handler in profiler.trace_handlers] == ["events"]
    assert profiler._settings.folder == "résultats/{run_name}"
    assert profiler._settings.system.net is True


@pytest.mark.parametrize("content", ["seed: 1\nprofiler:\n", "profiler: null\nfolder: mine\n"])
def test_an_empty_block_is_off(content):
    assert read(content) is None


def test_empty_braces_are_the_defaults():
    assert read("profiler: {}").schedule == Profiler().schedule


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("sys_prof_dsk: true", "sys_prof_dsk: unknown key; did you mean `sys_prof_disk`?"),
        ("schedule: {warm_up: 1}", "schedule.warm_up: unknown key; did you mean `warmup`?"),
        ("json_trace_handler: {foldr: a}", "json_trace_handler.foldr: unknown key; did you mean `folder`?"),
        ("schedule:\n    repeat: 2,", "schedule.repeat: must be an integer of at least 0, not '2,'"),
        ("schedule: {active: '2'}", "schedule.active: must be an integer of at least 1, not '2'"),
        ("schedule: {active: true}", "schedule.active: must be an integer of at least 1, not True"),
        ("schedule: {active: 0}", "schedule.active: must be an integer of at least 1, not 0"),
        ("sys_prof_cpu: [no]", "sys_prof_cpu: expected true or false, not [False]"),
        ("schedule: 4", "schedule: expected `auto` or indented `key: value` lines, not 4"),
        ("sys_prof_cpu: 'false'", "sys_prof_cpu: expected true or false, not 'false'"),
        ("quiet: false,", "quiet: expected true or false, not 'false,'"),
        ("json_trace_handler: {overwrite: 1}", "json_trace_handler.overwrite: expected true or false"),
        ("json_trace_handler: {folder: }", "json_trace_handler.folder: has no value"),
        ("torch_prof: None", "torch_prof: expected true or false, not 'None'"),
        ("folder: 2024", "folder: must be text, not 2024"),
        ("folder: {run_name}", "folder: must be text, not {'run_name': None}"),
        ("folder: '{runname}'", "folder: cannot use {runname}; did you mean `run_name`?"),
        ("ranks: [0, a]", "ranks: must be a list of rank numbers, not [0, 'a']"),
        ("ranks: [-1]", "ranks: must be a list of rank numbers, not [-1]"),
        ("trace_on_slowdown: -1", "trace_on_slowdown: "),
        ("trace_on_slowdown: {steps: 0}", "trace_on_slowdown.steps: "),
        ("trace_on_slowdown: {cooldown: 1}", "trace_on_slowdown.cooldown: "),
        ("trace_handlers: []", "trace_handlers: cannot be set here; use json_trace_handler"),
        ('"a\\e[0m\\n": 1', "a\\x1b[0m\\n: unknown key"),
        ("folder: ${nowhere}", "folder: Interpolation key 'nowhere' not found"),
        ("folder: ???", "folder: has no value yet"),
    ],
)
def test_a_mistake_is_named_by_its_whole_path(block, message):
    assert refusal(f"profiler:\n  {block}\n").startswith(f"profiler.{message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Profile: {}\n", "there is no `profiler` key; is `Profile` meant to be `profiler`?"),
        ("schedule: {}\n", "there is no `profiler` key; the settings go indented under one"),
        ("seed: 1\nmodel: a\nscheduler: b\n", "there is no `profiler` key"),
        ("", "there is no `profiler` key"),
        (
            "profiler:\nschedule: {}\n",
            "schedule: is outside the empty `profiler:` block above it; indent it",
        ),
        ("profiler:\nfolder: a\n", "folder: is outside the empty `profiler:` block"),
        ("profiler: off\n", "profiler: expected indented `key: value` lines, not False"),
        ("- profiler\n", "expected `key: value` lines at the top level"),
        ("profiler\n", "expected `key: value` lines at the top level"),
        ("profiler:\n\tfolder: a\n", "found character '\\t' that cannot start any token"),
        ("profiler:\n\xa0\xa0folder: a\n", "line 2: found a pasted character (no-break space)"),
        (
            "profiler:\n\xa0\xa0folder: a\n".encode("utf-16"),
            "line 2: found a pasted character (no-break space)",
        ),
        ("profiler:\n  folder:\xa0a\n", "line 2: found a pasted character (no-break space)"),
        ("profiler:\n\u3000quiet: true\n", "line 2: found a pasted character (ideographic space)"),
        ("```yaml\nprofiler:\n```\n", "line 1: while scanning for the next token, found character '`'"),
        ("profiler:\n---\nprofiler:\n", "line 2: expected a single document in the stream"),
        (
            "profiler:\n  folder: a\n  folder: b\n",
            "line 3: while constructing a mapping, found duplicate key folder",
        ),
    ],
)
def test_a_malformed_file_is_refused_with_the_cause(content, message):
    assert message in refusal(content)


@pytest.mark.parametrize("value", ["2.5", "{factor: 2.5}"])
def test_trace_on_slowdown_is_a_factor_or_a_block(value):
    assert read(f"profiler:\n  trace_on_slowdown: {value}")._settings.slowdown.factor == 2.5


def test_unusual_spaces_in_text_and_comments_are_kept():
    profiler = read("profiler:  #\xa0pasted\n  folder: a\xa0b\nnote: '\xa0'")
    assert profiler._settings.folder == "a\xa0b"


@pytest.mark.parametrize("value", ["", "true", "2", "-1.5", "a,", "[1]", "{a: 1}"])
def test_any_value_of_any_key_is_read_or_refused_by_that_key(value):
    blocks = {"": Profiler, "json_trace_handler.": JSONTraceHandler, "schedule.": cyclic_schedule}
    for key in [prefix + name for prefix, target in blocks.items() for name in signature(target).parameters]:
        try:
            assert read("profiler: {}", f"profiler.{key}={value}")
        except ValueError as error:
            assert str(error).startswith(f"job.yaml: profiler.{key}")


def test_other_causes_are_named():
    assert "put quotes around a value that starts with a {" in refusal("profiler:\n  folder: {run_name}/a\n")
    assert "not text in UTF-8 or UTF-16" in refusal("profiler: {folder: été}".encode("cp1252"))
    with pytest.raises(ValueError, match=r"^absent\.yaml: No such file"):
        Profiler.from_yaml("absent.yaml")


def test_nothing_that_the_file_names_is_imported_or_run(monkeypatch, tmp_path):
    Path("named_in_the_file.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert read("model: {_target_: named_in_the_file.Model}\nprofiler: {}")
    assert "unknown key" in refusal("profiler: {schedule: {_target_: named_in_the_file.schedule}}")
    assert "text" in refusal("profiler: {folder: {_target_: named_in_the_file.folder}}")
    assert "constructor" in refusal("profiler: !!python/object/apply:os.mkdir [made]")
    assert "named_in_the_file" not in sys.modules
    assert not Path("made").exists()


def test_overrides_change_add_and_remove():
    profiler = read(JOB, "variables.traced=5", "profiler.schedule.wait=1", "profiler.folder={run_name}/a=b")
    assert profiler.schedule == cyclic_schedule(skip_first=2, wait=1, active=5)
    assert profiler._settings.folder == "{run_name}/a=b"
    assert read(JOB, "profiler.ranks=[0, 2]", "a_key_of_the_job=1")._settings.ranks == {0, 2}
    assert read(JOB, "profiler=null") is None
    assert read("profiler:\n", "profiler.schedule.active=2").schedule == cyclic_schedule(active=2)
    assert read("variables: {}\nprofiler:\n  folder: ${variables.out}", "variables.out=a")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("profiler.folder", "the override profiler.folder: expected dotted.key=value"),
        ("profiler.ranks=[0", "the override profiler.ranks=[0: line 1: "),
        ("profiler.schedule.activ=2", "profiler.schedule.activ: unknown key; did you mean `active`?"),
        ("variables.trace=2", "there is no such variable; did you mean `traced`?"),
        ("schedule.active=2", "schedule: this override would change nothing; start it with `profiler.`"),
        ("profile.folder=a", "profile: this override would change nothing; start it with `profiler.`"),
    ],
)
def test_a_mistaken_override_is_refused(override, message):
    assert message in refusal(JOB, override)


def multiplying(line):
    """Thirty levels, each of which uses the one before twice."""
    levels = [line.format(this=f"a{level + 1}", last=f"a{level}") for level in range(30)]
    return "\n".join(["a0: &a0 x", *levels, "profiler:\n  folder: ${a30}"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("profiler: {}\n#" + "x" * 1_000_000, "limit of 1,000,000 bytes", id="bytes"),
        pytest.param(multiplying("{this}: &{this} [*{last}, *{last}]"), "10,000 values", id="aliases"),
        pytest.param(multiplying("{this}: ${{{last}}}${{.{last}}}"), "references", id="references"),
        pytest.param("profiler: &itself {folder: *itself}", "10,000 values", id="circular alias"),
        pytest.param("a: ${profiler}\nprofiler:\n  folder: ${a}", "circular", id="circular reference"),
        pytest.param("profiler: " + "[" * 100_000, "limit of 40 levels", id="depth"),
    ],
)
def test_a_file_past_a_limit_is_refused_before_it_is_expanded(content, message):
    assert message in refusal(content)


def test_aliases_and_merge_keys_work_within_the_limits():
    profiler = read("base: &base {wait: 2, active: 9}\nprofiler:\n  schedule: {<<: *base, active: 1}")
    assert profiler.schedule == cyclic_schedule(wait=2, active=1)


def test_from_config_takes_a_job_or_its_block_alone():
    job = OmegaConf.create(JOB)
    for mapping in (job, job.profiler, OmegaConf.to_container(job)):
        assert Profiler.from_config(mapping).schedule == cyclic_schedule(skip_first=2, active=3)
    assert Profiler.from_config(None) is None
    assert Profiler.from_config({"seed": 1, "profiler": None}) is None
    assert Profiler.from_config({}).schedule == Profiler().schedule


def test_a_block_may_refer_to_a_key_of_the_same_name_in_its_job():
    job = OmegaConf.create({"folder": "a", "profiler": {"folder": "${folder}"}})
    assert Profiler.from_config(job.profiler)._settings.folder == "a"


@pytest.mark.parametrize("schedule", [lambda state: ProfilerAction.SKIP, cyclic_schedule(wait=3)])
def test_from_config_takes_python_values(schedule):
    profiler = Profiler.from_config({"schedule": schedule, "folder": Path("a"), "ranks": (0, 1)})
    assert (profiler.schedule, profiler._settings.folder, profiler._settings.ranks) == (schedule, "a", {0, 1})


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"torch_prof_gzip": True}, "^profiler.torch_prof_gzip: unknown key; did you mean `torch_prof_use_"),
        ({"model": "a", "seed": 1, "scheduler": {}}, "^profiler.model: unknown key"),
        ("job.yaml", "^expected a mapping"),
    ],
)
def test_from_config_refuses_as_a_file_does(mapping, message):
    with pytest.raises(ValueError, match=message):
        Profiler.from_config(mapping)


@settings(max_examples=150)
@given(st.integers(0, len(JOB)), st.integers(0, 12), st.text("\n\t :,{}[]$&*!?#|%-.'\"\\019aé\0", max_size=4))
def test_any_slip_of_the_hand_is_read_or_refused_in_one_line(position, deleted, typed):
    try:
        profiler = read(JOB[:position] + typed + JOB[position + deleted :])
    except ValueError as error:
        assert str(error).startswith("job.yaml: ")
        assert "\n" not in str(error)
    else:
        assert profiler is None or callable(profiler.schedule)
