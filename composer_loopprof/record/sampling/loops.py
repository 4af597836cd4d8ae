"""Which loops of the user's code go over data, and so might be one operator on a whole tensor."""

import ast

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_OF_THE_TRAINING_LOOP = {"backward", "iterate", "zero_grad"}
# Up to here, a loop only spells out a few named parts, such as attention's query, key and value.
_FEW_TURNS = 4


def loops_over_data(nodes: list[ast.AST]) -> list[tuple[int, int]]:
    """Gives the first and last line of each loop over data.

    That leaves out the training loop, one that calls each of a model's layers, and a short one.
    """
    loops = (node for node in nodes if isinstance(node, _LOOPS) and _is_over_data(node))
    return [(loop.lineno, loop.end_lineno or loop.lineno) for loop in loops]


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
