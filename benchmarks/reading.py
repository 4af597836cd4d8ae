"""`loopprof report` on 10 million simulated steps and on a 1 GB trace, beside the first release."""

import tempfile
from pathlib import Path

import msgspec

from .finishing import STEPS_FOR_25_MB, exported_job
from .measure import interleaved, show
from .released import COMMIT, released_code
from .report import Command, plant_two_findings
from .simulated import write_run

STEPS, TRACE_BYTES, ROUNDS = 10_000_000, 10**9, 8


def write_large_trace(folder):
    """Repeats a real export until it is large enough, each copy later than the one before."""
    export = exported_job(folder / "job", STEPS_FOR_25_MB).export.read_bytes()
    events = msgspec.json.decode(export)["traceEvents"]
    timed = [event for event in events if event["ph"] != "M"]
    length = max(event["ts"] for event in timed) - min(event["ts"] for event in timed) + 1e6
    with (path := folder / "large.pt.trace.json").open("wb") as file:
        file.write(b'{"traceEvents": [')
        while file.tell() < TRACE_BYTES:
            for event in timed:
                event["ts"] += length
            file.write(msgspec.json.format(msgspec.json.encode(timed), indent=1)[1:-1] + b",")
        file.write(msgspec.json.encode(events[0]) + b"]}")
    return path


def rows_of(title, path, released, least_speed_up, most_gb):
    then, now = Command("report", path, code=released), Command("report", path)
    times = interleaved({"then": then, "now": now}, ROUNDS)
    speed_up = times.paired(lambda one: one["then"] / one["now"])
    result = f"{times['now']:.0f} s, {speed_up:.1f|x faster}"
    return [
        (f"{title}, under {COMMIT}", f"{times['then']:.0f} s, {then.peak_gb:.1f} GB", "", None),
        ("today", result, f"{least_speed_up}x", speed_up.at_least(least_speed_up)),
        ("its peak memory", f"{now.peak_gb:.2f} GB", f"{most_gb} GB", now.peak_gb <= most_gb),
    ]


def main():
    with released_code() as released, tempfile.TemporaryDirectory() as name:
        run = write_run(Path(name, "run"), 1, STEPS, plant_two_findings)
        rows = rows_of("`report` on 10 million steps", run, released, 4, 1)
        rows += rows_of("`report` on a 1 GB trace", write_large_trace(Path(name)), released, 2, 1.5)
    show(rows)


if __name__ == "__main__":
    main()
