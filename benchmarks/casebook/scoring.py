"""Runs cases and healthy jobs, and holds their findings against the right answers."""

import argparse
import os
from dataclasses import dataclass
from itertools import chain

from ..measure import Estimate, show
from .runner import profiled, py_spy_lines

LEAST_NAMED, MOST_ERROR = 0.9, 0.15


@dataclass(frozen=True)
class Result:
    """One case, with an entry for each round."""

    is_named: list[bool]
    is_in_twin: list[bool]
    errors: list[float]  # of the predicted step, as a share of the twin's; only where there was a prediction
    py_spy_rank: int | None


def try_case(case, options):
    """Runs the job and its twin in turn. The machine's speed differs between them, so there are rounds."""
    pairs = [(profiled(case.job, True), profiled(case.job, False)) for _ in range(options.rounds)]
    firsts = [(wrong.findings[0], twin) for wrong, twin in pairs if wrong.findings]
    lines = [] if options.no_py_spy else py_spy_lines(case.job, True)
    result = Result(
        is_named=[any(map(case.is_named_by, wrong.findings[:1])) for wrong, _ in pairs],
        is_in_twin=[any(map(case.is_named_by, twin.findings)) for _, twin in pairs],
        errors=[
            first["expected_step_s"] / twin.step_s[first["stream"]] - 1
            for first, twin in firsts
            if first["expected_step_s"]
        ],
        py_spy_rank=next((rank for rank, line in enumerate(lines, 1) if case.is_mistake(*line)), None),
    )
    cells = [
        case.name,
        f"{pairs[0][0].wall_s:.1f} s",
        ", ".join(sorted({first["kind"] for first, _ in firsts})) or "none",
        f"{sum(result.is_named)} of {len(pairs)}",
        ", ".join(f"{error:+.0%}" for error in result.errors) or "-",
        "THE SAME" if any(result.is_in_twin) else kinds(*(twin for _, twin in pairs)),
        result.py_spy_rank or "-",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    explain(options, *chain(*pairs))
    return result


def try_healthy(job, options):
    outcome = profiled(job)
    print(f"| {job.__name__} | {outcome.wall_s:.1f} s | {kinds(outcome)} | | | | |", flush=True)
    explain(options, outcome)
    return not outcome.findings


def kinds(*outcomes):
    return ", ".join(sorted({finding["kind"] for one in outcomes for finding in one.findings})) or "none"


def explain(options, *outcomes):
    for outcome in outcomes if options.explain else ():
        print(
            f"    steps: {outcome.step_s}", *(f"    {one['evidence']}" for one in outcome.findings), sep="\n"
        )


def verdicts(name, results, options):
    count, named = len(results) * options.rounds, sum(sum(one.is_named) for one in results)
    twins = sum(sum(one.is_in_twin) for one in results)
    errors = [abs(error) for one in results for error in one.errors]
    yield f"{name}: first finding is right", f"{named} of {count} runs", "90%", named >= LEAST_NAMED * count
    if not options.no_py_spy:
        spied = sum(one.py_spy_rank == 1 for one in results)
        yield f"{name}: py-spy's largest line is right", f"{spied} of {len(results)}", "", None
    yield f"{name}: twins with that finding", twins, "0", not twins
    if errors:
        error = Estimate.of(errors)
        result = f"{error:.0%} over {len(errors)} predictions"
        yield f"{name}: median error of the step", result, "15%", error.at_most(MOST_ERROR)


def main(description, books, healthy, **defaults):
    """Scores the jobs that the command line chooses. `books` has the lists of cases by name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3, help="how often each job and its twin run")
    parser.add_argument("--no-py-spy", action="store_true", help="leave out the runs under py-spy")
    parser.add_argument("--explain", action="store_true", help="print each finding's evidence")
    parser.set_defaults(**defaults)
    options = parser.parse_args()
    known = {*books, "healthy", *(c.name for c in chain(*books.values())), *(j.__name__ for j in healthy)}
    if unknown := set(options.names) - known:
        parser.error(f"no job is named {', '.join(sorted(unknown))}")

    def is_chosen(*names):
        return not options.names or not set(names).isdisjoint(options.names)

    print("| job | run | first finding | is right | predicted step | twin's findings | py-spy's rank |")
    print("| --- " * 7 + "|")
    groups = {
        name: [try_case(case, options) for case in book if is_chosen(name, case.name)]
        for name, book in books.items()
    }
    if len(groups) > 1 and all(groups.values()):
        groups["all"] = list(chain(*groups.values()))
    rows = [row for name, results in groups.items() if results for row in verdicts(name, results, options)]
    if clean := [try_healthy(job, options) for job in healthy if is_chosen("healthy", job.__name__)]:
        rows.append(("healthy jobs with no finding", f"{sum(clean)} of {len(clean)}", "all", all(clean)))
    load = f"{os.getloadavg()[1]:.1f} on {os.cpu_count()} cores"
    show([*rows, ("the machine's load over five minutes", load, "", None)])
