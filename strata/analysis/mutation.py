"""Which variables a cell's source could change in place, before it has run to show us."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable

from strata.analysis import syntax
from strata_kernel.common import effects
from strata_kernel.rules import calls

_BRANCHES = (
    *(ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.Try, ast.Match, ast.BoolOp),
    *(ast.comprehension, ast.Lambda),
)
# Syntax that cannot change a list, dict or set, unless it is given something to call.
_READ_ONLY = (
    *(ast.Module, ast.Expr, ast.Assign, ast.If, ast.For, ast.Assert, ast.Name, ast.Constant),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Slice, ast.Starred),
    *(ast.JoinedStr, ast.FormattedValue, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.comprehension),
    *(ast.Call, ast.keyword, ast.Lambda, ast.arguments, ast.arg, ast.Return),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Store),
)
UNKNOWN_CALLEE = ""


def loads_if_read_only(nodes: Iterable[ast.AST]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names and the attributes that these nodes load, or none if one could change a value."""
    names, attributes, plainly_called = set(), [], set()
    for node in nodes:
        if isinstance(node, ast.Subscript | ast.Attribute):
            if not isinstance(node.ctx, ast.Load):
                return (), ()
            if isinstance(node, ast.Attribute):
                attributes.append(node)
        elif isinstance(node, ast.FunctionDef):
            if node.decorator_list or _is_annotated(node):
                return (), ()
        elif not isinstance(node, _READ_ONLY):
            return (), ()
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.Call) and not _may_pass_out(node):
            plainly_called.add(node.func)
    taken = {f"{each.attr}()" if each in plainly_called else each.attr for each in attributes}
    return tuple(sorted(names)), tuple(sorted(taken))


def _is_annotated(function: ast.FunctionDef) -> bool:
    """If so, it may hold on to a value that it was annotated with."""
    arguments = (each for each in ast.walk(function.args) if isinstance(each, ast.arg))
    return bool(function.returns) or any(each.annotation for each in arguments)


def _may_pass_out(call: ast.Call) -> bool:
    """Whether a method of an array may be given an array to write its result to."""
    has_more = len(call.args) > 1 or any(isinstance(each, ast.Starred) for each in call.args)
    return has_more or any(each.arg in (None, "out") for each in call.keywords)


class MutationFinder:
    """A collector of possible in-place changes. It ignores order, and so errs towards "may"."""

    def __init__(self) -> None:
        self.mutates: set[str] = set()
        self.passes: dict[str, set[str]] = defaultdict(set)
        self.holds: dict[str, set[str]] = defaultdict(set)
        self.calls = self.branches = False

    def add(self, node: ast.AST) -> None:
        self.branches |= isinstance(node, _BRANCHES)
        match node:
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                self._assign([target], value)
            case ast.AugAssign(target, _, value):
                self._assign([target], value)
                self.mutates |= _owners(target)
            case ast.For(target, source) | ast.comprehension(target, source):
                self._assign([target], source)
            case ast.withitem(manager, target):
                if isinstance(manager, ast.Name):
                    self._pass(UNKNOWN_CALLEE, {manager.id})
                if target:
                    self._assign([target], manager)
            case ast.Attribute(ctx=ast.Del()) | ast.Subscript(ctx=ast.Del()):
                self.mutates |= _owners(node)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                self._pass(UNKNOWN_CALLEE, _aliased(node))  # In `f(a).b = 1`, `f` may return `a`.
            case ast.Attribute(attr=name) if name in calls.MUTATING_METHODS:
                self._pass(UNKNOWN_CALLEE, _aliased(node))  # `a.append` may be called elsewhere.
            case ast.Call():
                self._call(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                parts = [*node.decorator_list, *getattr(node, "bases", ())]
                self.calls |= bool(parts)
                self.holds[node.name] |= _aliased(*parts)

    def _assign(self, targets: Iterable[ast.expr], value: ast.expr) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                self._assign(target.elts, value)
            elif isinstance(target, ast.Starred):
                self._assign([target.value], value)
            else:
                for owner in _owners(target):
                    self.holds[owner] |= _aliased(value)
                    if not isinstance(target, ast.Name):
                        self.mutates.add(owner)

    def _call(self, call: ast.Call) -> None:
        self.calls = True
        callee = syntax.dotted(call.func) or ""
        name = call.func.attr if isinstance(call.func, ast.Attribute) else callee
        given = _aliased(*call.args, *(option.value for option in call.keywords))
        owners = _owners(call.func) if isinstance(call.func, ast.Attribute) else set()
        for option in call.keywords:
            if option.arg == "inplace":
                self.mutates |= owners
            elif option.arg == "copy":
                self._pass(UNKNOWN_CALLEE, given)
            elif option.arg in calls.MUTATING_OPTIONS:
                self.mutates |= _aliased(option.value)
        if name in calls.MUTATING_FUNCTIONS:
            self.mutates |= _aliased(*call.args[:1])
        if name in calls.READ_ONLY_METHODS and owners:
            self._pass(f"{callee.partition('.')[0]}.", given)
        elif owners and effects.may_mutate(name):
            self.mutates |= owners
            for owner in owners:
                self.holds[owner] |= given
        else:
            # What is called may be a bound method, or an object that keeps count.
            self._pass(callee.partition(".")[0], given | _owners(call.func))

    def _pass(self, callee: str, names: set[str]) -> None:
        if names:
            self.passes[callee] |= names


def _owners(node: ast.expr) -> set[str]:
    """The variable whose attribute or item this is."""
    chain = syntax.dotted(node)
    return {chain.partition(".")[0]} if chain else _aliased(node)


def _aliased(*nodes: ast.AST) -> set[str]:
    """The variables whose objects the values of these expressions may hold."""
    found: set[str] = set()
    pending = list(nodes)
    while pending:
        match pending.pop():
            case ast.Name(name):
                found.add(name)
            case ast.JoinedStr() | ast.Compare() | ast.Constant():
                pass
            case ast.Call(ast.Name(name)) if name in calls.RETURN_NO_ALIAS:
                pass
            case ast.Subscript(value):
                pending.append(value)
            case other:
                pending += ast.iter_child_nodes(other)
    return found
