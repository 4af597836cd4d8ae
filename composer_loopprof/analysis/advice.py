"""What to try, given what is known of the job."""

from .streams import Stream

CALLBACK = (
    "Run it less often, or move its work (I/O, plots, uploads) to a background thread. "
    "Keep values on the device, and read them every few steps."
)
CHECKPOINT = (
    "Save less often, save to a local disk and upload in the background, or leave out what a resume does "
    "not need. With many ranks, use sharded or asynchronous checkpoints."
)
EVALUATION = (
    "Evaluate less often or on a subset of the batches (in Composer: eval_interval, "
    "eval_subset_num_batches), and use a larger batch size for it."
)
COLLECTION = (
    "Call gc.freeze() once the model and data are built, so that collections skip them, and remove calls of "
    "gc.collect() from the loop. With several ranks, use gc.disable() and collect on all of them in the "
    "same step."
)
HOST_MEMORY = (
    "Look for a list, cache or metric that keeps something of every step; store loss.item(), not the loss. "
    "Pages of memory-mapped data count too, and are harmless."
)
DEVICE_MEMORY = (
    "Look for tensors that are kept from step to step: store loss.item() or a detached copy on the CPU, "
    "and reset metrics that hold their inputs."
)
IDLE_GPU = (
    "The host does not launch work fast enough. Use larger batches, remove .item(), .cpu() and print from "
    "the step, and try torch.compile, a fused optimizer or CUDA graphs."
)
OTHER_RANKS = "This rank may only be waiting for another: `loopprof report` compares their records."
MOVING_LATENESS = (
    "No one rank is at fault. Even out the work: batch by length or size, and let all ranks collect garbage "
    "and log in the same steps."
)


def _cores(stream: Stream) -> int:
    machine = stream.record.header.machine
    return max(1, (machine.get("cores") or 1) // (machine.get("local_world_size") or 1))


def for_input(stream: Stream, wait_s: float, rest_s: float) -> str:
    """`wait_s` and `rest_s` make up a mean step."""
    text = _for_loader(stream, wait_s, rest_s)
    if stream.loader.get("transforms"):
        text += " The DataSpec's transforms count too, and workers do not run them: move them to the dataset."
    if stream.loader.get("dispatched"):
        text += " Rank 0 reads for all ranks: try accelerator_config={'dispatch_batches': False}."
    return text


def _for_loader(stream: Stream, wait_s: float, rest_s: float) -> str:
    workers, cores = stream.loader.get("num_workers"), _cores(stream)
    cheaper = "decode, resize or tokenize once ahead of training, or keep the data on a faster disk."
    if workers is None:
        return f"Load batches in background workers, or make each one cheaper: {cheaper}"
    # Workers are busy for the whole step; without them, loading takes just the wait.
    loading_s = workers * (wait_s + rest_s) if workers else wait_s
    needed, spare = int(loading_s / max(rest_s, 1e-6)) + 1, cores - 1
    facts = f"The loader has num_workers={workers}, and this rank has {cores} core{'s' * (cores > 1)}."
    if workers >= spare:
        return f"{facts} More workers help only if they wait for I/O. Make each sample cheaper: {cheaper}"
    text = f"{facts} Set num_workers={min(needed, spare)}"
    text += "." if stream.loader.get("persistent_workers") else " and persistent_workers=True."
    if needed > spare:
        text += f" That alone will not keep up, so also make each sample cheaper: {cheaper}"
    return text


def for_epoch_start(stream: Stream) -> str:
    workers = stream.loader.get("num_workers")
    if stream.restarts_workers:
        return (
            f"The loader starts its workers (num_workers={workers}) anew for each epoch. "
            "Set persistent_workers=True."
        )
    return (
        "Do what the dataset or sampler does before its first batch (listing files, shuffling, filling a "
        "buffer) only once, or make epochs longer."
    )


def for_stalls(phase: str, period: int | None, is_in_marker: bool) -> str:
    if phase == "data":
        return (
            "Look for large samples, shard changes or slow storage at these steps. "
            "With workers, a larger prefetch_factor bridges the gaps."
        )
    if phase == "callbacks":
        return CALLBACK
    if is_in_marker:
        return "Do that marker's work less often, or move it to a thread."
    if period:
        return f"Look for what the job does every {period} steps, and put a marker around it."
    return (
        "Look for unusually large batches, recompilation for new shapes, or other work on this machine. "
        "The report's page shows the slowest steps as timelines."
    )


def for_slowdown(phase: str) -> str:
    if phase == "data":
        return "Look for a cache that no longer fits, storage that throttles, or samples that get larger."
    return (
        "Look for something that is kept and gone through in every step: a list, a metric's state, hooks "
        "that are added again, a graph that is not freed. Else inputs may grow, or the device may throttle."
    )


def for_straggler(phase: str, is_node: bool) -> str:
    if is_node:
        return "Check that node for other jobs, throttling and slow storage, or replace it."
    if phase == "data":
        return "Check that rank's share of the data, its path to the storage, and the cores its workers get."
    if phase in ("callbacks", "metrics", "other"):
        return (
            "Look for work that only this rank does, such as logging. Do it less often, or in the background."
        )
    return "Check that rank's device for throttling or another process, and whether its batches are larger."
