"""The name that a sample gives to the compiled code beneath a line."""

import dis
import sys

import numpy as np
import pytest

from composer_loopprof.record.sampling.native_calls import leaf_frames
from composer_loopprof.store.schema import NATIVE, UNNAMED, Frame

LINE = Frame("/job/train.py", 1, "step", "")
# Past 255 names, an instruction's argument takes a second instruction.
MANY_NAMES = "".join(f"    other.name{number}\n" for number in range(300))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its code has no columns")
@pytest.mark.parametrize("before", ["", MANY_NAMES], ids=["short", "long"])
@pytest.mark.parametrize(
    ("call", "name", "package"),
    [
        ("np.linalg.svd(abs(values), len(values))", "numpy.linalg.svd", "numpy"),
        ("sorted(values, key=np.abs)", "sorted", "builtins"),
        ("values.sum().item()", ".item", ""),
        ("values[0]()", UNNAMED, ""),
    ],
)
def test_a_call_is_named_as_the_source_spells_it(before, call, name, package):
    names = {"np": np}
    exec(f"def step(values):\n{before}    {call}", names)
    code = names["step"].__code__
    last_call = [one for one in dis.get_instructions(code) if one.opname.startswith("CALL")][-1]
    assert leaf_frames(LINE, code, last_call.offset, names) == (LINE, Frame(NATIVE, 0, name, package))
