"""What the benchmarks share: interleaved rounds, figures with an interval, and a table with verdicts."""

import gc
import sys
from dataclasses import dataclass
from math import comb
from statistics import median

CONFIDENCE = 0.9
UNDECIDED = "undecided"


@dataclass(frozen=True)
class Estimate:
    """A median, and an interval that holds the true one. A format such as `.2f` applies to all three."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values):
        """Takes the interval of the sign test, which assumes nothing about the noise.

        With under five values it is their whole range, which is less sure than CONFIDENCE.
        """
        values, count, outside = sorted(values), len(values), 0
        while 2 * sum(comb(count, fewer) for fewer in range(outside + 2)) <= (1 - CONFIDENCE) * 2**count:
            outside += 1
        return cls(median(values), values[outside], values[-1 - outside])

    def __format__(self, spec):
        """A unit may follow the format, after a `|`: `.2f|x` gives `1.15x (1.10 to 1.21)`."""
        spec, _, unit = spec.partition("|")
        return f"{self.value:{spec}}{unit} ({self.low:{spec}} to {self.high:{spec}})"

    def at_most(self, limit):
        return True if self.high <= limit else False if self.low > limit else UNDECIDED

    def at_least(self, limit):
        return True if self.low >= limit else False if self.high < limit else UNDECIDED


class Rounds(dict):
    """Each variant's median, by name."""

    def __init__(self, rounds):
        super().__init__({name: median(one[name] for one in rounds) for name in rounds[0]})
        self._rounds = rounds

    def paired(self, figure):
        """Estimates a figure that is worked out within each round, so that slow drift cancels."""
        return Estimate.of([figure(one) for one in self._rounds])


def interleaved(variants, rounds):
    """Calls each named function once in every round, in an order that rotates."""
    results, order = [], list(variants)
    for number in range(rounds):
        shift, result = number % len(order), dict.fromkeys(order)
        for name in order[shift:] + order[:shift]:
            gc.collect()
            result[name] = variants[name]()
        results.append(result)
    return Rounds(results)


def show(rows):
    """Prints (measure, result, must, is_met) rows, and exits with 1 unless all are met. None: no target."""
    print("\n| measure | result | must | met |\n| --- | --- | --- | --- |")
    verdicts = {None: "", True: "yes", False: "NO", UNDECIDED: UNDECIDED}
    for measure, result, must, is_met in rows:
        print(f"| {measure} | {result} | {must} | {verdicts[is_met]} |")
    sys.exit(any(row[3] in (False, UNDECIDED) for row in rows))
