"""What two runs' traces differ in: the GPU's time by kernel class, and the steps of plain traces."""

from collections.abc import Sequence

import numpy as np

from ...traces.digest import Digest
from .series import Change, Series, change_of, judged, work_of


def compare_traced_steps(lengths: Sequence[list[float]], digests: Sequence[Digest]) -> Change:
    """Compares plain traces. The wait for a DataLoader is the only phase that those show."""
    a, b = (Series(np.array(own)) for own in lengths)
    step, phases = change_of(a, b), {}
    if all(digest.loader for digest in digests):
        # On a GPU, only the wait in which it had no work is lost.
        waits = [(d.gpu["idle_causes"]["data"] if d.gpu else d.data_s) / d.steps for d in digests]
        phases["data"] = change_of(Series(np.array(waits[:1])), Series(np.array(waits[1:])))
        # A trace's digest has only their sum, so they are taken to be as noisy as the steps.
        phases["data"]["noise_s"] = step["noise_s"]
        if abs(phases["data"]["change_s"]) <= step["noise_s"]:
            phases["data"]["verdict"] = "same"
    is_data = step["verdict"] != "same" and phases and phases["data"]["change_s"] / step["change_s"] > 0.5
    return {
        "a_steps": len(a.seconds),
        "b_steps": len(b.seconds),
        "a_step_s": a.mean,
        "b_step_s": b.mean,
        "work": None,
        **step,
        "cause": "data" if is_data else None,
        "phases": phases,
        "callbacks": [],
    }


def compare_gpus(compared: Change, digests: Sequence[Digest]) -> Change | None:
    """Gives the change of each class of kernels, of the copies and of the idle time, if both have kernels."""
    steps_s = [judged(compared)[f"{side}_s"] for side in "ab"]
    a, b = map(_gpu_time, digests, work_of(compared), steps_s)
    if a is None or b is None:
        return None
    rows = {name: {"a_s": a[name], "b_s": b[name], "change_s": b[name] - a[name]} for name in a}
    return {"idle": rows.pop("idle"), "copies": rows.pop("copies"), "kernel_classes": rows}


def _gpu_time(digest: Digest, work: float, step_s: float) -> dict[str, float] | None:
    gpu, detail = digest.gpu, digest.gpu_detail
    if not (gpu and detail and digest.steps) or "kernel_classes" not in gpu or digest.lacks_many_kernels:
        return None
    units = digest.steps * work
    own_share = 1 - gpu["carried_over_s"] / gpu["kernel_s"] if gpu["kernel_s"] else 1.0
    return {
        **{name: own_share * seconds / units for name, seconds in gpu["kernel_classes"].items()},
        "copies": gpu["copy_s"] / units,
        # Tracing slows the host and not the kernels, so the idle time is what they leave of a usual step.
        "idle": max(0.0, step_s - detail.own_work_s / units),
    }
