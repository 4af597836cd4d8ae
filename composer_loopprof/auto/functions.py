"""What a function's bytecode shows: its loops, and where it trains or acts in an environment.

Its source is not read, since that may lie on storage that hangs.
"""

import dis
import re
import sys
from enum import Enum, auto
from functools import cached_property
from types import CodeType, FunctionType

_PRECALL = dis.opmap.get("PRECALL")  # only in Python 3.11
_ENDS_A_STATEMENT = ("STORE_", "UNPACK_", "POP_TOP", "RETURN_")
_ENVIRONMENT_WORDS = {"env", "envs", "venv", "environment", "environments"}
_EVALUATION_WORDS = {"eval", "evaluate", "evaluation", "val", "valid", "validate", "validation", "test"}


class Sign(Enum):
    """What a statement does, going by its names."""

    BACKWARD = auto()  # `loss.backward()`, or a call of a function that has one
    ENVIRONMENT = auto()  # `env.step(action)`
    EVALUATION = auto()  # `eval_env.step(action)`
    TRANSITION = auto()  # `state, score, done = game.step(move)`
    REWARD = auto()  # `rewards = judge(answers)`
    ACTION = auto()  # `action = policy(state)`
    DRAW = auto()  # `move = odds.sample()`, or `odds.multinomial(1)`
    OUTCOME = auto()  # `state, score, done = anything(move)`: a call gives three values or more


_DRAWS = ("sample", "multinomial")
_ASSIGNED = {"reward": Sign.REWARD, "rewards": Sign.REWARD, "action": Sign.ACTION, "actions": Sign.ACTION}


def words_in(name: object) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()))


def names_an_evaluation(name: object) -> bool:
    words = words_in(name)
    return bool(words & _EVALUATION_WORDS) and "train" not in words


def loops_in(code: CodeType) -> list[range]:
    """Returns the offsets of each loop, innermost first. A loop ends with a jump backwards."""
    ends: dict[int, int] = {}  # by start
    for instruction in dis.get_instructions(code):
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # the handlers, whose jumps back are no loops
        if "JUMP" in instruction.opname and (start := instruction.argval) <= instruction.offset:
            ends[start] = instruction.offset
    # An inner loop's `break` may be the outer loop's last jump, and so come before the inner one's end.
    for inner, inner_end in sorted(ends.items(), reverse=True):
        ends |= {start: max(end, inner_end) for start, end in ends.items() if start < inner <= end}
    return sorted((range(start, end + 1) for start, end in ends.items()), key=len)


class Function:
    """One code object. It holds none of its globals."""

    def __init__(self, code: CodeType, module: str) -> None:
        self.code, self._module = code, module

    def instruction_at(self, offset: int) -> int:
        """Gives one offset for each call. A frame's own moves a little as Python specializes the call."""
        while self.code.co_code[offset] == dis.opmap.get("CACHE"):
            offset -= 2
        return offset + 4 if self.code.co_code[offset] == _PRECALL else offset

    def is_for_loop_at(self, offset: int) -> bool:
        return dis.opname[self.code.co_code[offset]] == "FOR_ITER"

    @cached_property
    def loops(self) -> list[range]:
        return loops_in(self.code)

    @cached_property
    def signs(self) -> list[tuple[int, Sign]]:
        """Each sign with the offset at which its statement ends, in order."""
        signs, instructions = [], list(dis.get_instructions(self.code))
        for at in range(1, len(instructions)):
            if self._may_be_sign(instructions[at]):
                ends = (one for one in instructions[at:] if one.opname.startswith(_ENDS_A_STATEMENT))
                last = next(ends, instructions[-1])
                if sign := _sign_of(instructions[at - 1], instructions[at], last):
                    signs.append((last.offset, sign))
        return signs

    def _may_be_sign(self, instruction: dis.Instruction) -> bool:
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            return _runs_backward(getattr(sys.modules.get(self._module), "__dict__", {}).get(name))
        if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            return name in ("backward", "step", *_DRAWS)
        if instruction.opname == "UNPACK_SEQUENCE":
            return bool(instruction.argval >= 3)
        return instruction.opname.startswith("STORE_") and _stored(instruction) in _ASSIGNED


def _stored(instruction: dis.Instruction) -> object:
    """Python 3.13 joins some instructions, which then have two names."""
    return instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval


def _sign_of(before: dis.Instruction, named: dis.Instruction, last: dis.Instruction) -> Sign | None:
    if named.opname.startswith("STORE_"):
        sign = _ASSIGNED[str(_stored(named))]
        # A training step may well unpack the rewards that it has sampled.
        return sign if sign is Sign.ACTION or before.opname.startswith("CALL") else None
    if named.opname == "UNPACK_SEQUENCE":
        return Sign.OUTCOME if before.opname.startswith("CALL") else None
    if named.argval == "backward" or named.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return Sign.BACKWARD
    if named.argval in _DRAWS:
        return Sign.DRAW
    if words_in(before.argval) & _ENVIRONMENT_WORDS:
        return Sign.EVALUATION if names_an_evaluation(before.argval) else Sign.ENVIRONMENT
    return Sign.TRANSITION if last.opname.startswith("UNPACK_") else None


def _runs_backward(function: object, depth: int = 2) -> bool:
    if type(function) is not FunctionType or not depth:
        return False
    names = function.__code__.co_names
    return "backward" in names or any(_runs_backward(function.__globals__.get(n), depth - 1) for n in names)
