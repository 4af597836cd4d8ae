"""Whether the first finding names the mistake and predicts the fixed step, and healthy jobs get none.

python -m benchmarks.casebook [NAME ...], where a name is a job's, or `first`, `later` or `healthy`.
"""

import argparse
import os
from dataclasses import dataclass
from statistics import median

from ..measure import show
from .first import FIRST
from .healthy import HEALTHY
from .later import LATER
from .runner import profiled, py_spy_lines, warm_up

LEAST_NAMED, MOST_ERROR = 0.9, 0.15


@dataclass(frozen=True)
class Result:
    is_named: bool
    is_in_twin: bool
    error: float | None  # of the predicted step, as a share of the twin's
    py_spy_rank: int | None


def try_case(case, options):
    wrong, twin = profiled(case.job, True), profiled(case.job, False)
    first = wrong.findings[0] if wrong.findings else None
    error = None
    if first and first["expected_step_s"]:
        error = first["expected_step_s"] / twin.step_s[first["stream"]] - 1
    lines = [] if options.no_py_spy else py_spy_lines(case.job, True)
    result = Result(
        is_named=bool(first and case.is_named_by(first)),
        is_in_twin=any(map(case.is_named_by, twin.findings)),
        error=error,
        py_spy_rank=next((rank for rank, line in enumerate(lines, 1) if case.is_mistake(*line)), None),
    )
    cells = [
        case.name,
        f"{wrong.wall_s:.1f} s",
        first["kind"] if first else "none",
        "yes" if result.is_named else "NO",
        "-" if error is None else f"{error:+.0%}",
        "THE SAME" if result.is_in_twin else kinds(twin),
        result.py_spy_rank or "-",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    explain(options, wrong, twin)
    return result


def try_healthy(job, options):
    outcome = profiled(job)
    print(f"| {job.__name__} | {outcome.wall_s:.1f} s | {kinds(outcome)} | | | | |", flush=True)
    explain(options, outcome)
    return not outcome.findings


def kinds(outcome):
    return ", ".join(finding["kind"] for finding in outcome.findings) or "none"


def explain(options, *outcomes):
    for outcome in outcomes if options.explain else ():
        print(
            f"    steps: {outcome.step_s}", *(f"    {one['evidence']}" for one in outcome.findings), sep="\n"
        )


def verdicts(name, results, options):
    count, named = len(results), sum(one.is_named for one in results)
    twins = sum(one.is_in_twin for one in results)
    errors = [abs(one.error) for one in results if one.error is not None]
    yield f"{name}: first finding is right", f"{named} of {count}", "90%", named >= LEAST_NAMED * count
    if not options.no_py_spy:
        spied = sum(one.py_spy_rank == 1 for one in results)
        yield f"{name}: py-spy's largest line is right", f"{spied} of {count}", "", None
    yield f"{name}: twins with that finding", twins, "0", not twins
    if errors:
        error = f"{median(errors):.0%} over {len(errors)} predictions"
        yield f"{name}: median error of the step", error, "15%", median(errors) <= MOST_ERROR


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--no-py-spy", action="store_true", help="leave out the runs under py-spy")
    parser.add_argument("--explain", action="store_true", help="print each finding's evidence")
    options = parser.parse_args()
    known = {"first", "later", "healthy", *(c.name for c in FIRST + LATER), *(j.__name__ for j in HEALTHY)}
    if unknown := set(options.names) - known:
        parser.error(f"no job is named {', '.join(sorted(unknown))}")

    def is_chosen(*names):
        return not options.names or not set(names).isdisjoint(options.names)

    warm_up()
    print("| job | run | first finding | is right | predicted step | twin's findings | py-spy's rank |")
    print("| --- " * 7 + "|")
    groups = {
        name: [try_case(case, options) for case in book if is_chosen(name, case.name)]
        for name, book in (("first", FIRST), ("later", LATER))
    }
    if all(groups.values()):
        groups["all"] = groups["first"] + groups["later"]
    rows = [row for name, results in groups.items() if results for row in verdicts(name, results, options)]
    if clean := [try_healthy(job, options) for job in HEALTHY if is_chosen("healthy", job.__name__)]:
        rows.append(("healthy jobs with no finding", f"{sum(clean)} of {len(clean)}", "all", all(clean)))
    load = f"{os.getloadavg()[1]:.1f} on {os.cpu_count()} cores"
    show([*rows, ("the machine's load over five minutes", load, "", None)])


if __name__ == "__main__":
    main()
