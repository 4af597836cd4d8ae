"""An untraced Composer step and three cycles, beside the first release."""

import logging
import sys
from functools import partial

from .measure import Estimate, show
from .released import COMMIT, ROOT, released_code
from .turns import ratio

# Only the first has a limit to be decided.
ROUNDS, ROUNDS_WITH_DEFAULTS = 26, 6
# What two runs of the same code differ by.
NOISE = 1.05


def seconds(code, kind, **options):
    """Runs in a process of its own, so it imports the package only now."""
    sys.path.insert(0, str(code))
    logging.getLogger("composer_loopprof").setLevel(logging.ERROR)
    import composer_loopprof
    from composer_loopprof import Profiler, cyclic_schedule

    from .jobs import step_seconds, tiny_job, transformer_job, warm_up

    assert composer_loopprof.__file__.startswith(str(code))
    if kind == "step":
        job, steps, left_out, schedule = tiny_job, 500, 20, cyclic_schedule(skip_first=10**9)
    else:
        job, steps, left_out, schedule = transformer_job, 21, 2, cyclic_schedule(2, 1, 1, 4, 3)

    def profiler(folder):
        return Profiler(schedule, folder=folder, **options)

    warm_up(job(9), profiler)
    return sum(step_seconds(job(steps), profiler)[left_out:])


def rows_of(kind, title, released):
    then, now = partial(seconds, released, kind), partial(seconds, ROOT, kind)
    same = Estimate.of([ratio(partial(now, sample_stacks=False), then) for _ in range(ROUNDS)])
    default = Estimate.of([ratio(now, then) for _ in range(ROUNDS_WITH_DEFAULTS)])
    return [
        (
            f"{title} against {COMMIT}, without stack samples",
            f"{same:.3f|x}",
            f"{NOISE}x",
            same.at_most(NOISE),
        ),
        ("the same with default settings", f"{default:.3f|x}", "", None),
    ]


def main():
    with released_code() as released:
        rows = [*rows_of("step", "an untraced step", released), *rows_of("cycles", "three cycles", released)]
    show(rows)


if __name__ == "__main__":
    main()
