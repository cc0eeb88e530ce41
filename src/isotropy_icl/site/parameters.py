"""A notebook's parameters cell: what it declares, and the cell again with other values."""

import ast
from collections.abc import Mapping
from typing import Any

_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}


def declarations(source: str) -> dict[str, ast.AnnAssign]:
    """The ``name: type = default`` lines of a parameters cell."""
    return {
        node.target.id: node
        for node in ast.parse(source).body
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    }


def declared_type(annotation: ast.expr) -> Any:
    """The type that an annotation names. What is not built in is left to the notebook to check.

    >>> declared_type(ast.parse("list[tuple[int, ...]]", mode="eval").body)
    list[tuple[int, ...]]
    """
    match annotation:
        case ast.Name(name) if name in _TYPES:
            return _TYPES[name]
        case ast.Constant(value) if value in (None, ...):
            return value
        case ast.Tuple(parts):
            return tuple(map(declared_type, parts))
        case ast.Subscript(ast.Name("list" | "tuple" | "set" | "dict") as outer, inner):
            return declared_type(outer)[declared_type(inner)]
        case ast.BinOp(left, ast.BitOr(), right):
            return declared_type(left) | declared_type(right)
    return Any


def with_values(source: str, values: Mapping[str, Any]) -> str:
    """The parameters cell with ``values`` in place of its defaults, and its comments kept."""
    lines = source.encode().splitlines()  # ast counts columns in bytes
    for name, node in reversed(declarations(source).items()):
        if name in values and node.end_lineno:
            line = f"{name}: {ast.unparse(node.annotation)} = {values[name]!r}".encode()
            comment = lines[node.end_lineno - 1][node.end_col_offset :]
            lines[node.lineno - 1 : node.end_lineno] = [line + comment]
    return b"\n".join(lines).decode()
