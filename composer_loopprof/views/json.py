"""The report as JSON."""

import json
from collections.abc import Mapping


def render_json(report: Mapping[str, object]) -> str:
    return json.dumps(report, indent=2, allow_nan=False)
