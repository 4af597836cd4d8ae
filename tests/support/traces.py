"""Reading traces as a viewer would, with none of the package's code."""

import gzip
import json
from collections import defaultdict
from pathlib import Path


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def read_json(path):
    content = Path(path).read_bytes()
    text = (gzip.decompress(content) if str(path).endswith(".gz") else content).decode()
    return json.loads(text, parse_constant=_refuse)


def trace_paths(folder):
    return sorted([*Path(folder).rglob("*.pt.trace.json"), *Path(folder).rglob("*.pt.trace.json.gz")])


def spans(path, category=None):
    events = read_json(path)["traceEvents"]
    chosen = [event for event in events if event["ph"] == "X" and category in (None, event["cat"])]
    return sorted(chosen, key=lambda event: (event["ts"], -event["dur"]))


def names(path, category=None):
    return [span["name"] for span in spans(path, category)]


def steps_in(path):
    return [int(name.partition("#")[2]) for name in names(path) if name.startswith("ProfilerStep#")]


def traced_steps(folder):
    """The steps of each trace in a folder."""
    return sorted(map(steps_in, trace_paths(folder)))


def with_parents(path):
    """Each span with the names of those around it, outermost first. Fails if two spans cross."""
    stacks = defaultdict(list)
    for span in spans(path):
        start = round(span["ts"] * 1000)
        end, stack = start + round(span["dur"] * 1000), stacks[span["pid"], span["tid"]]
        while stack and stack[-1][1] <= start:
            stack.pop()
        assert not stack or end <= stack[-1][1], f"{span['name']} crosses {stack[-1][0]}"
        yield span, [name for name, _ in stack]
        stack.append((span["name"], end))


def assert_nested(path):
    assert list(with_parents(path))
