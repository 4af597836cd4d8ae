"""Whether the first finding names a mistake on a GPU and predicts the fixed step, and healthy jobs get none.

python -m benchmarks.gpu.casebook [NAME ...], where a name is a job's, or `gpu`, `busy` or `healthy`.
"""

import os
from importlib.util import find_spec

# Each job runs in a fork, and torch's usual check for a device would leave CUDA unusable there.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

from ..casebook.scoring import main
from .busy_cases import BUSY_CASES
from .cases import CASES, HEALTHY, NEEDS


def can_run(job):
    return job not in NEEDS or find_spec(NEEDS[job])


cases = [case for case in CASES if can_run(case.job)]
main(__doc__, {"gpu": cases, "busy": BUSY_CASES}, list(filter(can_run, HEALTHY)), rounds=1, no_py_spy=True)
