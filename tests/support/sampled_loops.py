"""Four loops that mislead simple samplers. Each alternates a Python part with torch operators.

`python -m tests.support.sampled_loops NAME SECONDS [FOLDER [refuse]]` runs one and prints its timed share.
"""

import ctypes
import errno
import platform
import struct
import sys
import time

import torch

from composer_loopprof import Profiler

LARGE, SMALL = torch.ones(200, 200), torch.ones(4)
# The numbers of ptrace and process_vm_readv.
_SYSTEM_CALLS = {"x86_64": (101, 310), "aarch64": (117, 270)}
CAN_REFUSE_PTRACE = sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS


def python_part(length, in_one_call=False, samples=0):
    if in_one_call:
        return sum(range(length))
    total = 0
    for _ in range(samples or 1):
        for number in range(length):
            total += number * number
        if samples:
            torch.tensor([0.0])  # lets go of the GIL for an instant
    return total


def operators(tensor, count):
    for _ in range(count):
        tensor @ tensor


# The arguments of the two parts, and how often a step has them.
LOOPS = {
    "1 ms of Python, then matmuls": ((20_000,), (LARGE, 3), 10),
    "0.1 ms of Python, then tiny operators": ((2_000,), (SMALL, 50), 10),
    "a long C call that holds the GIL": ((1_000_000, True), (LARGE, 40), 1),
    "samples that each end in torch.tensor": ((20_000, False, 32), (LARGE, 150), 1),
}


def run(name, steps):
    """Gives the Python part's share of the time, by the clock."""
    python_arguments, operator_arguments, repeats = LOOPS[name]
    python_s, began = 0.0, time.perf_counter()
    for _ in steps:
        for _ in range(repeats):
            before = time.perf_counter()
            python_part(*python_arguments)
            python_s += time.perf_counter() - before
            operators(*operator_arguments)
    return python_s / (time.perf_counter() - began)


def lasting(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        yield


def sampled_share(summary):
    stream = summary.to_dict()["streams"]["train"]
    return (
        sum(row["seconds"] for row in stream["hot_lines"] if row["function"] == "python_part")
        / stream["wall_s"]
    )


def refuse_ptrace():
    """Does to this process alone what a container does: its ptrace calls fail, and it is not dumpable."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    first, second = _SYSTEM_CALLS[platform.machine()]
    rules = [
        (load, 0, 0, 0),
        (jump_if_equal, 2, 0, first),
        (jump_if_equal, 1, 0, second),
        (give, 0, 0, 0x7FFF0000),
        (give, 0, 0, 0x00050000 | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    libc = ctypes.CDLL(None, use_errno=True)
    set_dumpable, no_new_privileges, set_seccomp = 4, 38, 22
    for call in (
        (set_dumpable, 0, 0),
        (no_new_privileges, 1, 0),
        (set_seccomp, 2, ctypes.addressof(program)),
    ):
        assert libc.prctl(*map(ctypes.c_ulong, (*call, 0, 0))) == 0
    assert libc.syscall(*map(ctypes.c_long, (second, 0, 0, 0, 0, 0, 0))) == -1
    assert ctypes.get_errno() == errno.EPERM


def main(name, seconds, folder=None, refuse=False):
    torch.set_num_threads(1)
    if refuse:
        refuse_ptrace()
    steps = lasting(float(seconds))
    if folder:
        steps = Profiler(folder=folder, trace_streams=[], quiet=True).iterate(steps)
    print(f"timed {run(name, steps)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
