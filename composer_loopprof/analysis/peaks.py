"""The limits of GPUs: how fast each can multiply dense matrices, and how fast it can move memory."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    # By precision: "half" (any 16-bit type), "tf32", "float" and "double". Without TF32, that is "float".
    flops_per_s: dict[str, float]
    bytes_per_s: float


_PRECISIONS = ("half", "tf32", "float", "double")
# By a pattern in the device's name, of which the first that matches counts: TFLOP/s in each precision, then
# GB/s. The rates are without sparsity, and those of the tensor cores where these take the type.
#
# The figures are the makers', as other projects list them. The 16-bit rates are from torchtitan
# (tools/utils.py) and Lightning (fabric/utilities/throughput.py). The rest is from Lightning, PyTorch
# (_inductor/analysis/device_info.py), stas00/ml-engineering (compute/accelerator) and reprints of the data
# sheets. Where none gives a rate for float64, it is the architecture's share of that for float32.
_CARDS = {
    "GB300": (2500, 1250, 80, 1.4, 8000),
    "GB200": (2500, 1250, 80, 40, 8000),
    "B300": (2250, 1125, 75, 1.25, 8000),
    "B200": (2250, 1125, 75, 37, 8000),
    "GH200 144GB?": (989, 494.5, 67, 67, 4800),
    "GH200": (989, 494.5, 67, 67, 4000),
    "H200 NVL": (835, 417.5, 60, 60, 4800),
    "H200": (989, 494.5, 67, 67, 4800),
    "H100 NVL": (835, 417.5, 60, 60, 3900),
    "H100 PCIe": (756, 378, 51, 51, 2000),
    "H100": (989, 494.5, 67, 67, 3350),
    "H20-3e": (148, 74, 44, 1, 4800),
    "H20": (148, 74, 44, 1, 4000),
    "A100 80GB PCIe": (312, 156, 19.5, 19.5, 1935),
    "A100.*80GB": (312, 156, 19.5, 19.5, 2039),
    "A100": (312, 156, 19.5, 19.5, 1555),
    "A40": (149.7, 74.8, 37.4, 0.58, 696),
    "RTX A6000": (154.85, 77.4, 38.7, 0.6, 768),
    "A10": (125, 62.5, 31.2, 0.49, 600),
    "L40S": (362, 183, 91.6, 1.4, 864),
    "L40": (181, 90.5, 90.5, 1.4, 864),
    "L4": (121, 60, 30.3, 0.47, 300),
    "V100S": (130, 16.4, 16.4, 8.2, 1134),
    "V100-PCIE": (112, 14, 14, 7, 900),
    "V100-(SXM[23]|DGXS)": (125, 15.7, 15.7, 7.8, 900),
    "T4": (65, 8.1, 8.1, 0.25, 320),
    "MI355X": (2500, 157.3, 157.3, 78.6, 8000),
    "MI350X": (2300, 144.2, 144.2, 72.1, 8000),
    "MI325X": (1300, 653.7, 163.4, 163.4, 6000),
    "MI300X": (1300, 653.7, 163.4, 163.4, 5300),
    "MI300A": (980, 490.3, 122.6, 122.6, 5300),
    "MI250X": (191.5, 47.9, 47.9, 47.9, 1600),  # each of its two dies is a device
    "MI210": (181, 45.3, 45.3, 45.3, 1600),
}
# A MIG instance, or a virtual GPU, whose name ends in its memory and a letter, as in "A10-4Q".
_SLICE = re.compile(r"MIG|GRID|-\d+[ABCQ]$")


def card_of(device_name: str | None) -> Card | None:
    """Gives a card's limits, or None for an unknown card or a slice of one."""
    if not device_name or _SLICE.search(device_name):
        return None
    for pattern, (*teraflops, gigabytes) in _CARDS.items():
        if re.search(rf"\b{pattern}\b", device_name):
            rates = {name: 1e12 * rate for name, rate in zip(_PRECISIONS, teraflops, strict=True)}
            return Card(rates, 1e9 * gigabytes)
    return None
