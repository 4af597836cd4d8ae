"""The peak rates of GPUs: dense 16-bit matrix products, which is what MFU is measured against."""

import re

# TFLOP/s by a pattern in the device's name; the first that matches counts. The figures are the makers', as
# listed in torchtitan (tools/utils.py), Composer (callbacks/speed_monitor.py) and Lightning
# (fabric/utilities/throughput.py), which link to each data sheet.
_PEAKS = {
    "GB200": 2500,  # torchtitan
    "B200": 2250,  # torchtitan
    "H[12]00 NVL": 835,  # torchtitan; Lightning has it with sparsity, which doubles it
    "H100 PCIe": 756,  # all three
    "H[12]00": 989,  # torchtitan and Composer
    "A100": 312,  # all three
    "A10": 125,  # Composer
    "L40S": 362,  # torchtitan
    "L40": 181,  # Lightning
    "L4": 121,  # Lightning
    "V100-SXM[23]": 125,  # Composer and Lightning
    "V100-PCIE": 112,  # Composer and Lightning
    "T4": 65,  # Composer and Lightning
    "MI3(00|25)X": 1300,  # torchtitan
}


def peak_flops_of(device_name: str | None) -> float | None:
    """Gives a card's peak in FLOP/s, or None for an unknown card or a slice of one."""
    if not device_name or "MIG" in device_name:
        return None
    matches = (peak for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", device_name))
    return next((1e12 * peak for peak in matches), None)
