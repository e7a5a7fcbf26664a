"""Reads from a script's text where it may set other variables or arguments after a restart than before."""

import ast
import functools
import tokenize

_NAMES = ("argv", "environ")
_CHANGING = ("append", "extend", "insert", "pop", "remove", "setdefault", "update")


@functools.cache
def first_varying_line(file: str) -> int | None:
    """One run shows only the branch that it took. Only a plain statement with fixed values is sure to do the same."""
    try:
        with tokenize.open(file) as source:
            statements = ast.parse(source.read()).body
    except OSError:  # as for a frozen module
        return None
    for statement in statements:
        if lines := [
            each.lineno for each in ast.walk(statement) if isinstance(each, ast.expr) and _writes(each)
        ]:
            inner = list(ast.walk(statement))
            is_fixed = all(each.id in ("os", "sys") for each in inner if isinstance(each, ast.Name))
            is_fixed &= all(_writes(each) for each in inner if isinstance(each, ast.Call))
            if not (is_fixed and isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)):
                return min(lines)
    return None


def _writes(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr == "putenv" or (node.func.attr in _CHANGING and _is_ours(node.func.value))
    target = node.value if isinstance(node, ast.Subscript) else node
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and _is_ours(target)


def _is_ours(node: ast.AST) -> bool:
    return getattr(node, "attr", getattr(node, "id", None)) in _NAMES
