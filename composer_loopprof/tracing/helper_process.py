"""The training process's end of the pipe to the helper process, which finishes traces."""

import atexit

from ..subprocesses import Helper
from ..traces.pending import Reply

_PROGRAM = """
import os
if hasattr(os, "nice"):
    os.nice(10)
# NumPy would start a thread for each core, and take them from the job.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
import composer_loopprof.analysis.findings  # registers the rules' queries, whose rows go into each digest
from composer_loopprof.traces.helper import serve
serve()
"""

helper = Helper(_PROGRAM, Reply)
atexit.register(helper.stop)
