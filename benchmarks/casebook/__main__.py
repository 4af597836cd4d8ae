"""Whether the first finding names the mistake and predicts the fixed step, and healthy jobs get none.

python -m benchmarks.casebook [NAME ...], where a name is a job's, or `first`, `later` or `healthy`.
"""

from .first import FIRST
from .healthy import HEALTHY
from .later import LATER
from .runner import warm_up
from .scoring import main

warm_up()
main(__doc__, {"first": FIRST, "later": LATER}, HEALTHY, rounds=5)
