"""The life of one rank's process, with the faults that have to come from inside it."""

import errno
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path

import torch

import composer_loopprof
from composer_loopprof import Profiler, cyclic_schedule

from . import jobs
from .plan import SCHEDULE

PREEMPTED_STATUS = 75
_SIGNAL_COMES_WITHIN_S = 10
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.truncate", "os.listdir", "os.scandir"}
_PACKAGE = str(Path(composer_loopprof.__file__).parent)


class Preempted(Exception):
    pass


def run(plan, place, rank):
    _set_up(plan, place, rank)
    profiler = None
    if plan.is_profiled:
        schedule = cyclic_schedule() if plan.job == "stock transformers" else cyclic_schedule(**SCHEDULE)
        profiler = Profiler(schedule, folder=place.run_folder)
    try:
        jobs.BY_NAME[plan.job](profiler, _Progress(plan, rank, profiler))
        if plan.signal:  # a late one must still find the job, and a lost one shows as exit status 0
            for _ in range(100 * _SIGNAL_COMES_WITHIN_S):
                time.sleep(0.01)
    except Preempted:
        sys.exit(PREEMPTED_STATUS)


def _set_up(plan, place, rank):
    os.chdir(place.root)
    os.dup2(os.open(place.output, os.O_WRONLY), sys.stderr.fileno())
    os.dup2(os.open(place.stdout(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stdout.fileno())
    if plan.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(plan.ranks), LOCAL_WORLD_SIZE=str(plan.ranks))
    if plan.job != "composer":  # importing Composer has replaced both
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, _preempt)
    faulthandler.enable()
    sys.unraisablehook = _tell_of_discarded
    if plan.has("io errors", "frozen"):
        sys.addaudithook(_faulty_storage(place))
    torch.manual_seed(rank)


def _preempt(number, frame):
    _say("The signal came in:\n" + "".join(traceback.format_stack(frame, limit=6)))
    raise Preempted


def _tell_of_discarded(unraisable):
    """Python discards what a signal raises in a finalizer. That is no fault of ours in one of the job's."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit | Preempted):
        frames = traceback.extract_tb(unraisable.exc_traceback)
        if frames and not any(frame.filename.startswith(_PACKAGE) for frame in frames):
            _say(f"soak: the job lost its signal in {frames[0].filename}:{frames[0].lineno}")
            os._exit(0)
    sys.__unraisablehook__(unraisable)


def _faulty_storage(place):
    """Gives an audit hook under which the disk fails or hangs for as long as the fault's flag exists."""
    disk, failing, frozen = str(place.disk), place.flag("io errors"), place.flag("frozen")

    def hook(event, arguments):
        if event in _FILE_EVENTS and any(str(path).startswith(disk) for path in arguments[:2]):
            while frozen.exists():
                time.sleep(0.01)
            if failing.exists():
                raise OSError(errno.EIO, os.strerror(errno.EIO))

    return hook


class _Progress:
    """Is called before the first step and after each one. It prints its progress, and forks."""

    def __init__(self, plan, rank, profiler):
        self._plan, self._rank, self._profiler = plan, rank, profiler
        self._step = 0

    def __call__(self, model):
        weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        _say(f"soak: rank {self._rank} step {self._step} weights {zlib.crc32(weights.numpy().tobytes())}")
        print(f"step,{self._step}", flush=True)
        if any(f.kind == "forks" and f.step <= self._step < f.step + 4 for f in self._plan.faults):
            self._fork()
        self._step += 1

    def _fork(self):
        """Forks a child that stays. A plain loop also forks one that leaves through the job's own blocks."""
        multiprocessing.get_context("fork").Process(target=self._work_and_stay, daemon=True).start()
        if self._plan.job == "plain" and self._step % 4 == 0 and os.fork() == 0:
            sys.exit()

    def _work_and_stay(self):
        with self._profiler.marker("in a child"):
            torch.ones(4).sum()
        time.sleep(600)


def _say(line):
    os.write(sys.stderr.fileno(), f"\n{line}\n".encode())
