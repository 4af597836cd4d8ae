"""A profiler's results. Tests plant multiples of 100 s, so that real time never shows."""


def streams(profiler):
    return profiler.summary().to_dict()["streams"]


def steps(profiler):
    return {name: stream["steps"] for name, stream in streams(profiler).items()}


def phases(profiler, stream="train"):
    """Those that hold something planted."""
    totals = {name: round(row["total_s"], -2) for name, row in streams(profiler)[stream]["phases"].items()}
    return {name: seconds for name, seconds in totals.items() if seconds}


def callbacks(profiler, stream="train"):
    return {(row["name"], row["event"]): row for row in streams(profiler)[stream]["callbacks"]}


def markers(profiler, stream="train"):
    return {row["name"]: row for row in streams(profiler)[stream]["markers"]}


def calls_and_seconds(row):
    return row["count"], round(row["total_s"], -2)
