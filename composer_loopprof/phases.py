"""The phases that a step's time is divided into."""

# The order is part of the record's format.
PHASES = (
    "data",
    "to_device",
    "forward",
    "loss",
    "backward",
    "optimizer",
    "metrics",
    "callbacks",
    "checkpoint",
    "profiler",
    "other",
)

# The streams in which a model is called over and over, without gradients.
GENERATE, ROLLOUT = "generate", "rollout"
# The markers that divide a step of `generate` at its first token.
PREFILL, DECODING = "prefill", "decoding"

# Kinds of label whose time lies inside the phases, and interrupts whichever one is open.
OVERLAPPING_KINDS = frozenset({"gc", "compile"})

# The phases in which the host mostly launches work for a GPU.
LAUNCHING_PHASES = ("to_device", "forward", "loss", "backward", "optimizer", "metrics", "other")
# Once torch.profiler has traced kernels, CUPTI stays attached and launching takes about this much longer.
SLOWDOWN_AFTER_TRACING = 0.2


def goes_by_device(timed_steps: int, steps: int, device_s: float) -> bool:
    """Chooses a stream's clock: the GPU's, if that has timed anything, and at least half of the steps."""
    return device_s > 0 and 2 * timed_steps >= steps
