"""The step time to expect once a finding is fixed."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ...store.schema import HOST_PACED
from ...traces.digest import Digest
from ...traces.idle import LOADER
from ...traces.intervals import Intervals
from ...traces.places import NOWHERE
from ...traces.queries import Row, query
from ...traces.tree import Tree
from ..costs import Cost
from ..streams import Stream
from .base import Context, Prediction, Side
from .gpu.traced import Traced, traced_gpus
from .ledger import Entry

# A limit that changes the prediction by less than this is not worth naming.
_NOTABLE = 0.05
_RUNTIME_CALLS = ("cu", "hip")


class LoaderWork(Row):
    seconds: float


@query(LoaderWork)
def operators_in_the_loader(tree: Tree) -> Iterator[LoaderWork]:
    """A plain trace has no phases, which would tell the loader's operators from the model's."""
    loading = Intervals.of(span for span in tree.spans if span.name.startswith(LOADER))
    for call in tree.calls if loading.seconds and tree.device.kernels else ():
        is_outermost = not call.caller or call.caller.name.startswith(LOADER)
        if is_outermost and call.place == NOWHERE and call.name.startswith("aten::"):
            yield LoaderWork(loading.between(call.ts, call.end) / 1e6)


def predict(entry: Entry, context: Context) -> Prediction | None:
    """Takes a finding's seconds out of the step, but not below what the GPU, host or loader still needs."""
    claim, stream = entry.finding.claim, entry.finding.stream
    if claim.prediction or claim.operators or claim.saves is None or not entry.seconds:
        return claim.prediction
    if stream is None:
        return _in_plain_traces(claim.saves * entry.seconds, context) if claim.side is Side.HOST else None
    count, digest = stream.step_count, context.digests[stream.name]
    saved: dict[Cost | None, float] = {}
    on_gpu_s = 0.0
    for one in (entry, *entry.joined):
        for part, seconds in one.charges.items():
            saved[part] = saved.get(part, 0.0) + claim.saves * seconds
            on_gpu_s += _gpu_part_s(claim.saves * seconds, one.finding.claim.side, part, digest) / count
    later = ~stream.is_start_up
    saved_s = sum(min(one, part.seconds[later].sum()) if part else one for part, one in saved.items()) / count
    hoped_s = _left_s(stream, saved) / count
    if hoped_s <= 0:
        return None
    limits = {"the GPU's own work": _gpu_s(digest) - on_gpu_s}
    if on_gpu_s:
        limits["the host"] = _host_s(stream, digest) - (saved_s - on_gpu_s)
    if claim.side is not Side.EITHER and not any(part and part.phase == "data" for part in saved):
        limits["the loader"] = _loader_s(stream, context)
    step_s = max(stream.step_s, hoped_s + saved_s)  # `step_s` lacks what only traced steps show
    return replace(_limited(stream.step_s, hoped_s, limits), step_s=float(step_s))


def predict_faster_gpu(traced: Traced, saved_s: float, spared_launches: float) -> Prediction | None:
    """Predicts the step once the traced steps' kernels take `saved_s` less, in fewer launches.

    Host and GPU work side by side, so the slower one sets the pace. The rest of a step stays as it is.
    """
    stream, digest = traced.stream, traced.digest
    if not digest.steps:
        return None
    step_s = stream.step_s if stream else _untraced_step_s(traced)
    gpu_s = min(step_s, traced.working_s / digest.steps)
    # What other findings explain of the host's time is no launching.
    claims = (found.claim for found in traced.context.found if found.stream is stream)
    explained_s = sum(claim.seconds or 0.0 for claim in claims if claim.side is Side.HOST) / traced.scale
    host_s = _host_s(stream, digest) if stream else operators_s(digest) / digest.steps
    host_s = min(host_s, max(gpu_s, step_s - explained_s / digest.steps))
    rest_s = step_s - max(gpu_s, host_s)
    # Kernels on several streams may overlap, and then their times add up to more than the GPU works.
    kernels_s = traced.gpu["kernel_s"] - traced.gpu["carried_over_s"] - traced.gpu["communication_s"]
    hoped_s = rest_s + gpu_s * (1 - saved_s / max(traced.working_s, kernels_s))
    limits = {
        "the host": rest_s + host_s * (1 - spared_launches / max(traced.detail.launches, spared_launches, 1)),
        "communication": traced.gpu["communication_s"] / digest.steps,
        "the loader": _loader_s(stream, traced.context) if stream else 0.0,
    }
    return _limited(step_s, hoped_s, limits)


def _in_plain_traces(idle_s: float, context: Context) -> Prediction | None:
    """Takes idle time out of the step of plain traces from a GPU."""
    traced = next(traced_gpus(context), None)
    if not traced or not (steps := traced.digest.steps):
        return None
    step_s = _untraced_step_s(traced)
    return _limited(step_s, step_s - idle_s / steps, {"the GPU's own work": traced.working_s / steps})


def _untraced_step_s(traced: Traced) -> float:
    """Estimates the step of plain traces without tracing, which slows the host's launches."""
    launching_s = operators_s(traced.digest) - traced.working_s
    added_s = traced.idle_causes["launch"] - max(0.0, launching_s)
    return (traced.whole_s - max(0.0, added_s)) / traced.digest.steps


def _limited(step_s: float, hoped_s: float, limits: dict[str, float]) -> Prediction:
    limit = max(limits, key=limits.__getitem__)
    expected_s = min(step_s, max(hoped_s, limits[limit]))
    return Prediction(
        float(step_s), float(expected_s), limit if expected_s > (1 + _NOTABLE) * hoped_s else None
    )


def _left_s(stream: Stream, saved: dict[Cost | None, float]) -> float:
    """Gives what `steady_s` would be without the saved seconds.

    That sum caps start-up and traced steps at the mean step. A fix lowers the mean, and so the cap too.
    """
    parts = {part: min(seconds, part.total_s) for part, seconds in saved.items() if part}
    others = stream.without_profiler - sum(part.seconds for part in parts)
    rebuilt_s = stream.steady_part_s(others) + sum(part.total_s for part in parts)
    return min(stream.steady_s, rebuilt_s) - sum(parts.values()) - saved.get(None, 0.0)


def _gpu_part_s(seconds: float, side: Side, part: Cost | None, digest: Digest) -> float:
    """Gives how much of a saving is the GPU's work. In a part, that is whatever exceeds its idle time."""
    if side is Side.GPU:
        return seconds
    if part is None or not digest.steps or not part.stream.is_on_device:
        return 0.0
    rows = (row for row in digest.kernels if part.holds(row.place))
    kernels_s = sum(row.self_s for row in rows) / digest.steps * part.stream.step_count
    return float(np.clip(seconds - (part.total_s - kernels_s), 0, seconds))


def _gpu_s(digest: Digest) -> float:
    """Gives the time for which the GPU computes in a step, or 0 if no trace tells."""
    if not digest.gpu or not digest.steps:
        return 0.0
    # A communication kernel also runs while it waits for another rank, and one without a launch is an
    # earlier step's.
    apart_s = digest.gpu["exposed_communication_s"] + digest.gpu["carried_over_s"]
    return (digest.gpu["busy_s"] - apart_s) / digest.steps


def operators_s(digest: Digest, without: Collection[str] = ()) -> float:
    """Estimates the time that the host needs to launch the traced steps' work, if it is not traced.

    Its waits are inside CUDA's calls. What tracing adds to the operators is about as much as the Python
    between them takes.
    """
    rows = (row for row in digest.operators if not row.name.startswith((*_RUNTIME_CALLS, LOADER)))
    seconds = sum(row.self_s for row in rows if row.place[0] != "data" and row.name not in without)
    return max(0.0, seconds - sum(row.seconds for row in digest.rows(operators_in_the_loader) or []))


def _host_s(stream: Stream, digest: Digest) -> float:
    """Estimates the time that the host needs for a step if it never waits for the GPU; 0 if nothing tells."""
    usual = stream.is_usual
    # While the GPU's queue fills, as in the first steps, the host runs at its own pace.
    quickest_s = float(stream.host.seconds[stream.is_step].min())
    if digest.gpu and digest.steps:
        data_s = float(np.median(stream.host.phase("data")[usual]))
        host_s = min(quickest_s, operators_s(digest) / digest.steps + data_s)
    else:
        host_s = quickest_s if stream.is_on_device and quickest_s < 0.9 * stream.median_step_s else 0.0
    launching = stream.quantity(HOST_PACED)
    return host_s if launching is None else max(host_s, float(np.median(launching[usual])))


def _loader_s(stream: Stream, context: Context) -> float:
    """Gives the time in which the workers can compute a step's batches, or 0 if that is not known."""
    use, workers = context.cpu_use(stream), stream.loader.get("num_workers")
    return use.workers.running * stream.step_s / min(workers, stream.cores) if use and workers else 0.0
