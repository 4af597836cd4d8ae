"""The step time to expect once a finding is fixed."""

from dataclasses import replace

from ..streams import Stream
from .base import Context, Finding, Prediction

# A limit that changes the prediction by less than this is not worth naming.
_NOTABLE = 0.05


def with_prediction(finding: Finding, context: Context) -> Finding:
    """Takes the finding's seconds out of the mean step, but not below what the next bottleneck allows.

    Those seconds already leave out what overlaps the GPU's or the workers' work.
    """
    stream = finding.stream
    if stream is None or finding.prediction:
        return finding
    if not finding.shortens_steps or not 0 < finding.seconds < stream.steady_s:
        return finding
    step_s = stream.steady_s / stream.step_count
    hoped_s = _left_s(finding, stream) / stream.step_count
    limits = {"the GPU's own work": _gpu_s(stream, context)}
    if finding.kind != "cpu_starved" and not (finding.cost and finding.cost.phase == "data"):
        limits["the loader"] = _loader_s(stream, step_s, context)
    limit = max(limits, key=limits.__getitem__)
    expected_s = min(step_s, max(hoped_s, limits[limit]))
    is_limited = expected_s > (1 + _NOTABLE) * hoped_s
    return replace(finding, prediction=Prediction(step_s, expected_s, limit if is_limited else None))


def _left_s(finding: Finding, stream: Stream) -> float:
    """Gives what `steady_s` would be without the finding's seconds.

    There, start-up and traced steps count no more than the mean step. A fix lowers that mean, and so
    their part too.
    """
    left_s = stream.steady_s - finding.seconds
    if not (cost := finding.cost):
        return left_s
    rest = stream.without_profiler - cost.seconds
    return min(left_s, stream.steady_part_s(rest) + cost.total_s - min(finding.seconds, cost.total_s))


def _gpu_s(stream: Stream, context: Context) -> float:
    """Gives the time for which the GPU computes in a step, or 0 if no trace tells."""
    digest = context.digests[stream.name]
    if not digest.gpu or not digest.steps:
        return 0.0
    # A communication kernel also runs while it waits for another rank, and one without a launch is an
    # earlier step's.
    apart_s = digest.gpu.get("exposed_communication_s", 0.0) + digest.gpu.get("carried_over_s", 0.0)
    return (digest.gpu["busy_s"] - apart_s) / digest.steps


def _loader_s(stream: Stream, step_s: float, context: Context) -> float:
    """Gives the time in which the workers can compute a step's batches, or 0 if that is not known."""
    use, workers = context.cpu_use(stream), stream.loader.get("num_workers")
    return use.workers.running * step_s / min(workers, stream.cores) if use and workers else 0.0
