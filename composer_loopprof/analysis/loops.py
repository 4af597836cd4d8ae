"""The loops around a line of the user's code."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_OF_THE_TRAINING_LOOP = {"backward", "iterate", "zero_grad"}
# Up to here, a loop only spells out a few named parts, such as attention's query, key and value.
_FEW_TURNS = 4


class Loop(NamedTuple):
    file: str
    first: int
    last: int


class Loops:
    """Finds loops over data: not the training loop, one that calls each of a model's layers, or a short one.

    It reads the user's files. Where they are gone or have changed, it knows only loops of one recorded line.
    """

    def __init__(self, sources: dict[tuple[str, int], str]) -> None:
        self._sources = sources
        self._by_file: dict[str, list[Loop]] = {}

    def around(self, file: str, line: int) -> list[Loop]:
        if file not in self._by_file:
            self._by_file[file] = self._read(file)
        return [loop for loop in self._by_file[file] if loop.first <= line <= loop.last]

    def _read(self, file: str) -> list[Loop]:
        recorded = {line: text for (name, line), text in self._sources.items() if name == file}
        with suppress(OSError, ValueError, SyntaxError, IndexError, RecursionError):
            source = Path(file).read_text(encoding="utf-8") if Path(file).is_file() else ""
            lines = source.split("\n")
            if source and all(lines[line - 1].strip()[:20] == text[:20] for line, text in recorded.items()):
                loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _LOOPS)]
                return [Loop(file, one.lineno, one.end_lineno or 0) for one in loops if _is_over_data(one)]
        return [
            Loop(file, line, line) for line, text in recorded.items() if re.search(r"\S for .+ in ", text)
        ]


def _is_over_data(loop: ast.AST) -> bool:
    clauses = getattr(loop, "generators", [loop] if isinstance(loop, ast.For) else [])
    if clauses and all(_has_few_turns(clause.iter) for clause in clauses):
        return False
    variables = {name for clause in clauses for name in _names(clause.target)}
    for callee in (node.func for node in ast.walk(loop) if isinstance(node, ast.Call)):
        if isinstance(callee, ast.Attribute):
            if callee.attr in _OF_THE_TRAINING_LOOP:
                return False
        elif variables & _names(callee):  # layer(x), or self.layers[i](x)
            return False
    return True


def _has_few_turns(iterable: ast.expr) -> bool:
    match iterable:
        case ast.Tuple(parts) | ast.List(parts):
            return len(parts) <= _FEW_TURNS and not any(isinstance(part, ast.Starred) for part in parts)
        case ast.Call(ast.Name("range"), [ast.Constant(int(turns))]):
            return turns <= _FEW_TURNS
        case ast.Call(ast.Attribute(attr="chunk"), [ast.Constant(int(turns)), *_]):
            return turns <= _FEW_TURNS
    return False


def _names(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}
