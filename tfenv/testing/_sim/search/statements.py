"""Finds the statement that a frame is running."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType

_Function = ast.FunctionDef | ast.Lambda


@functools.lru_cache(maxsize=4096)
def by_line(code: CodeType, filename: str) -> dict[int, ast.AST | None]:
    """Return the statements of a function. A line that holds several has None, or no entry."""
    functions = _functions("".join(linecache.getlines(filename)))
    found = functions.get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:
        spans = set(code.co_positions())
        found = [f for f in found if isinstance(f, ast.Lambda) and _span(f.body) in spans]
    function = found[0] if len(found) == 1 else None
    statements: dict[int, ast.AST | None] = {}
    if isinstance(function, ast.Lambda):
        lines = range(function.lineno, (function.end_lineno or 0) + 1)
        return dict.fromkeys(lines, ast.Expr(function.body))
    for statement in _statements(function) if function else ():
        last = statement.end_lineno or 0
        if body := getattr(statement, "body", None):
            last = max(statement.lineno, body[0].lineno - 1)
        for line in range(statement.lineno, last + 1):
            statements[line] = None if line in statements else statement
    return statements


@functools.lru_cache(maxsize=64)
def _functions(source: str) -> dict[tuple[int, str], list[_Function]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return {}
    functions: dict[tuple[int, str], list[_Function]] = {}
    for node in nodes:
        if isinstance(node, _Function):
            first = (getattr(node, "decorator_list", None) or [node])[0]
            key = first.lineno, getattr(node, "name", "<lambda>")
            functions.setdefault(key, []).append(node)
    return functions


def _span(node: ast.expr) -> object:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _statements(child)
