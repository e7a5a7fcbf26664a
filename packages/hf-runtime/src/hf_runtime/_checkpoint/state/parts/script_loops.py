"""How far the script's own `for ... in range(...)` loops have come. No checkpoint keeps that."""

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


class ScriptLoops:
    """Those that begin after this object is made. A loop is known by its text, which edits elsewhere keep."""

    def __init__(self) -> None:
        self._outer = {loop for _, loop in _running()}
        self._stops: dict[ast.For, int | None] = {}

    def now(self) -> list[tuple[str, int, int]]:
        """The name, the counter and the stop of each loop around this call, the outermost first."""
        found = []
        for frame, loop in _running():
            if loop not in self._outer:
                variables = _variables(frame)
                # The stop was computed once, from values that may have changed since.
                stop = self._stops.setdefault(loop, _value(_stop_of(loop), variables))
                count = _value(loop.target, variables)
                if stop is not None and count is not None:
                    found.append((f"{frame.f_code.co_name}: for {ast.unparse(loop.target)}", count, stop))
        return found[::-1]

    def is_within(self, loops: list[Any]) -> bool:
        """Whether this call comes from the outermost of `loops`, which `now` gave earlier."""
        return any(each[0] == loops[0][0] for each in self.now())


def compare(now: list[Any], then: list[Any] | None) -> int | None:
    """Below 0 where the script has yet to come as far as it had. None where these are other loops."""
    if not now or not then or [each[0] for each in now] != [each[0] for each in then]:
        return None
    if any(own[2] < earlier[2] for own, earlier in zip(now, then, strict=True)):
        return None  # it counts only what is left
    counts = [[each[1] for each in loops] for loops in (now, then)]
    return (counts[0] > counts[1]) - (counts[0] < counts[1])


def _running() -> Iterator[tuple[FrameType, ast.For]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for loop in reversed(_loops_in(frame.f_code.co_filename, frame.f_code.co_name)):
            if loop.body[0].lineno <= frame.f_lineno <= (loop.body[-1].end_lineno or 0):
                yield frame, loop


@functools.cache
def _loops_in(file: str, function: str) -> list[ast.For]:
    """Outer ones first. None where Python has no source."""
    found: list[ast.For] = []

    def visit(node: ast.AST, owner: str) -> None:
        if isinstance(node, ast.For) and owner == function and _stop_of(node):
            found.append(node)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else owner)

    try:
        visit(ast.parse("".join(linecache.getlines(file))), "<module>")
    except SyntaxError:  # the file was changed since it was run
        return []
    return found


def _stop_of(loop: ast.For) -> ast.expr | None:
    call = loop.iter
    if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("tqdm") and call.args:
        call = call.args[0]
    if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in ("range", "trange"):
        return call.args[-1] if len(call.args) in (1, 2) else None
    return None


def _variables(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    variables = frame.f_globals | dict(own)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()  # a copy, which would keep the function's tensors alive
    return variables


def _value(expression: ast.expr | None, variables: dict[str, Any]) -> int | None:
    """It calls none of the script's functions."""
    nodes = list(ast.walk(expression)) if expression else []
    if not expression or any(
        isinstance(each, ast.Call) and ast.unparse(each.func) != "int" for each in nodes
    ):
        return None
    try:
        value = eval(ast.unparse(expression), variables)
    except (NameError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return value if type(value) is int else None
