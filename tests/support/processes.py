"""Other processes that tests start. Servers listen on loopback only."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

ROOT = Path(__file__).parents[2]
_TENSORBOARD = """
import tensorboard.main, torch_tb_profiler.consts
torch_tb_profiler.consts.MONITOR_RUN_REFRESH_INTERNAL_IN_SECONDS = 1  # it looks for new runs every 10 s
tensorboard.main.run_main()
"""


def wait_for(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def python(*arguments, env=(), **options):
    """A Python process that can import the tests' modules, and is gone afterwards."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **dict(env)}
    # Also beside a test's own path, or the child would run whichever checkout is installed.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):  # with its own children, such as a TensorBoard plugin's
                os.killpg(process.pid, signal.SIGKILL)


def run_python(*arguments):
    """Runs such a process to its end, and gives its status and output."""
    with python(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


class TensorBoard:
    def __init__(self, url):
        self.url = url

    def get(self, route, **query):
        with build_opener(ProxyHandler({})).open(f"{self.url}/{route}?{urlencode(query)}") as reply:
            return json.load(reply)


@contextmanager
def tensorboard(logdir):
    # Unless told otherwise, it asks a cloud's metadata address for credentials.
    options = ("--logdir", logdir, "--host=127.0.0.1", "--port=0", "--load_fast=false")
    with (
        tempfile.NamedTemporaryFile() as log,
        python("-c", _TENSORBOARD, *options, env={"NO_GCE_CHECK": "true"}, stderr=log),
    ):
        found = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", Path(log.name).read_text()))
        yield TensorBoard(found[0])
