"""Code that has no way to change lists, dicts and sets, unless it is given something to call."""

from __future__ import annotations

import ast
from collections.abc import Iterable

_HARMLESS = (
    *(ast.Module, ast.Expr, ast.Assign, ast.If, ast.For, ast.Assert, ast.Name, ast.Constant),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Slice, ast.Starred),
    *(ast.JoinedStr, ast.FormattedValue, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.comprehension),
    *(ast.Call, ast.keyword, ast.Lambda, ast.arguments, ast.arg),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Store),
)
_READING_METHODS = frozenset(
    {
        *("get", "keys", "values", "items", "count", "index", "join", "split", "strip"),
        *("lower", "upper", "startswith", "endswith"),
    }
)


def names_looked_at(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    """All the names that such code loads, given its nodes. Other code has none."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Subscript | ast.Attribute):
            is_known = isinstance(node, ast.Subscript) or node.attr in _READING_METHODS
            if not (is_known and isinstance(node.ctx, ast.Load)):
                return ()
        elif not isinstance(node, _HARMLESS):
            return ()
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
    return tuple(sorted(names))
