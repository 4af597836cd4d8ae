"""What the benchmarks share: interleaved rounds, and a table with verdicts."""

import gc
import sys
from statistics import median


def interleaved(variants, rounds):
    """The median of what each named function returns. Taking turns spreads drift over all of them."""
    results = {name: [] for name in variants}
    order = list(variants)
    for number in range(rounds):
        shift = number % len(order)
        for name in order[shift:] + order[:shift]:
            gc.collect()
            results[name].append(variants[name]())
    return {name: median(values) for name, values in results.items()}


def show(rows):
    """Prints (measure, result, must, is_met) rows, and exits with 1 if one is missed. None: no target."""
    print("\n| measure | result | must | met |\n| --- | --- | --- | --- |")
    for measure, result, must, is_met in rows:
        print(f"| {measure} | {result} | {must} | {'' if is_met is None else 'yes' if is_met else 'NO'} |")
    sys.exit(any(row[3] is not None and not row[3] for row in rows))
