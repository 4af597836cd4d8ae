"""The first release's code, to measure against. It comes from the repository's history."""

import io
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

COMMIT = "013b7e8"
ROOT = Path(__file__).parents[1]


@contextmanager
def released_code():
    """Yields a folder that holds that release's package."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "composer_loopprof"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield folder
