"""The package's public surface as a set of facts, so that a later release must hold a superset.

To record a release's, put its package first on the path and run `python -m tests.support.surface`.
"""

import argparse
import inspect
import io
import json
import shutil
import tempfile
from contextlib import redirect_stdout, suppress
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import composer_loopprof as package
from composer_loopprof.cli.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
_METHODS = {
    "Marker": "start finish instant counter categories __call__ __enter__ __exit__",
    "Profiler": "__init__ __enter__ __exit__",
    "JSONTraceHandler": "__init__",
}
_PLACEHOLDERS = """
    run_name rank local_rank world_size local_world_size node_rank epoch batch batch_in_epoch sample
    sample_in_epoch token token_in_epoch total_wct epoch_wct batch_wct step stream stream_epoch
"""


def _signature(name, member):
    yield name
    if not inspect.isroutine(member):
        return
    parameters = [p for p in inspect.signature(member).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {position}"
        if parameter.default is not parameter.empty:
            yield f"{name} has {parameter.name}={parameter.default!r}"


def _public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def python():
    import torch

    profiler, handler = package.Profiler(), package.JSONTraceHandler()
    yield from package.__all__
    yield from _signature("load", package.load)
    yield from _signature("cyclic_schedule", package.cyclic_schedule)
    yield from map(repr, package.ProfilerAction)
    with profiler.attach(torch.nn.Identity()) as handle:
        classes = {"Handle": (type(handle), ["remove", "__enter__", "__exit__"])}
    classes["Summary"] = (type(profiler.summary()), ["to_dict", "to_csv"])
    classes["Marker"] = (package.Marker, [])
    classes["Profiler"] = (package.Profiler, _public(package.Profiler))
    classes["TraceHandler"] = (package.TraceHandler, _public(package.TraceHandler))
    classes["JSONTraceHandler"] = (package.JSONTraceHandler, [])
    for name, (kind, members) in classes.items():
        for member in (*members, *_METHODS.get(name, "").split()):
            yield from _signature(f"{name}.{member}", getattr(kind, member))
    for instance in (profiler, handler):
        yield from (
            f"{type(instance).__name__}().{name}" for name in _public(instance) if name in vars(instance)
        )


def yaml_keys():
    def defaults(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    blocks = {
        "schedule": defaults(package.cyclic_schedule),
        "json_trace_handler": defaults(package.JSONTraceHandler),
        "trace_on_slowdown": {"factor": 2.0, "steps": 5, "cooldown_s": 600.0, "max_captures": 3},
    }
    settings = {
        f"{key}.{name}": {key: {name: block[name]}} for key, block in blocks.items() for name in block
    }
    settings |= {name: {name: value} for name, value in defaults(package.Profiler).items()}
    settings |= {f"{{{name}}}": {"torch_prof_filename": f"{{{name}}}.json"} for name in _PLACEHOLDERS.split()}
    for name, block in settings.items():
        with suppress(ValueError):
            package.Profiler.from_config({"profiler": block})
            yield name


def flags():
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    ) as parse:
        with suppress(SystemExit):
            main([])
        parser = parse.call_args.args[0]
    [commands] = (action.choices for action in parser._actions if action.choices)
    for name, command in commands.items():
        positionals = [action for action in command._actions if not action.option_strings]
        yield from (f"{name} takes an argument at {position}" for position in range(len(positionals)))
        for action in command._actions:
            for flag in set(action.option_strings) - {"-h", "--help"}:
                yield f"{name} {flag}, by default {action.default!r}"
                yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def routes():
    """Of the plugin that the package's own pyproject.toml names."""
    project = (Path(package.__file__).parents[1] / "pyproject.toml").read_text()
    target = project.partition("[project.entry-points.tensorboard_plugins]")[2].split('"')[1]
    plugin = EntryPoint("", target, "").load()(SimpleNamespace(logdir=""))
    return [plugin.plugin_name + route for route in plugin.get_plugin_apps()]


def _keys(node, path):
    yield path
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _keys(value, f"{path}.{key}")
    elif isinstance(node, list):
        for item in node:
            yield from _keys(item, f"{path}[]")


def _output(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, arguments))) == 0
    return output.getvalue()


def result_keys():
    with tempfile.TemporaryDirectory() as folder:
        copies = shutil.copytree(FIXTURES, Path(folder, "fixtures"))
        traced, ranks, kernels = (
            copies / "format1",
            copies / "released/ranks",
            copies / "released/kernels.json",
        )
        commands = [("report", traced), ("report", ranks), ("report", kernels), ("status", traced)]
        for command in (*commands, ("compare", ranks, ranks), ("compare", traced, traced)):
            for path in _keys(json.loads(_output(*command, "--format=json")), command[0]):
                yield path.removesuffix("[]")  # whether a list has plain items is a result, not a key
        header = _output("report", traced, "--format=csv").splitlines()[0]
    yield from (f"csv has {column} at {position}" for position, column in enumerate(header.split(",")))


PARTS = {part.__name__: part for part in (python, yaml_keys, flags, routes, result_keys)}

if __name__ == "__main__":
    print(json.dumps({name: sorted(set(part())) for name, part in PARTS.items()}, indent=0))
