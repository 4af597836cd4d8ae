"""Jobs in processes of their own. They fork from a server that has imported Composer once."""

import multiprocessing
import os
from contextlib import contextmanager
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["composer", "torch._dynamo", "composer_loopprof.profiler"])


def _enter(folder, rank, world_size, function, arguments):
    import torch
    import torch.distributed as dist

    os.chdir(folder)
    if world_size > 1:
        # After a fork, the threads of gloo would race to make the thread pool again, which aborts torch.
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=world_size)
    function(*arguments)


@contextmanager
def started(function, *arguments, world_size=1):
    """One process for each rank; none outlives the block."""
    Path("rendezvous").unlink(missing_ok=True)
    processes = [
        _context.Process(target=_enter, args=(os.getcwd(), rank, world_size, function, arguments))
        for rank in range(world_size)
    ]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in filter(_context.Process.is_alive, processes):
            process.kill()
            process.join()


def start_server():
    """Takes the seconds that the first job of a test process would otherwise wait for its imports."""
    run(int)


def exit_codes(processes):
    for process in processes:
        process.join(200)
    return [process.exitcode for process in processes]


def run(function, *arguments, world_size=1):
    with started(function, *arguments, world_size=world_size) as processes:
        assert exit_codes(processes) == [0] * world_size
