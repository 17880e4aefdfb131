"""Which variables a cell's source could change in place, before it has run to show us."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable

from strata.analysis import syntax
from strata_kernel.common import effects

# What these return holds none of their arguments.
_SUMMARIES = frozenset(
    """len str repr int float bool print display isinstance type range round format hash id
    any all""".split()  # noqa: SIM905
)
# These change neither their object nor their arguments, on any type that has them.
_ONLY_LOOK = frozenset(
    """abs agg aggregate all any apply argmax argmin argsort assign astype collect copy corr count
    cumsum decode describe dot drop drop_duplicates dropna encode endswith fillna filter find
    flatten format get groupby head idxmax idxmin index info isin isna isnull item items join keys
    lower map max mean median melt merge min nlargest notna notnull nsmallest nunique pivot
    pivot_table predict predict_proba quantile query ravel rename replace resample reset_index
    reshape rolling round sample score select set_index sort_index sort_values split stack
    startswith std strip sum tail title to_csv to_dict to_frame to_numpy to_parquet to_string
    tolist transform transpose unique unstack upper value_counts values var where
    """.split()  # noqa: SIM905
)
_BRANCHES = (
    ast.If,
    ast.IfExp,
    ast.For,
    ast.AsyncFor,
    ast.While,
    ast.Try,
    ast.Match,
    ast.BoolOp,
    ast.comprehension,
    ast.Lambda,
)


class MutationWalk:
    """Looks at every statement without regard to order, which errs towards "could"."""

    def __init__(self) -> None:
        self.mutates: set[str] = set()
        self.passes: dict[str, set[str]] = defaultdict(set)
        self.holds: dict[str, set[str]] = defaultdict(set)
        self.calls = self.branches = False

    def see(self, node: ast.AST) -> None:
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
                self._pass("", _owners(manager) if isinstance(manager, ast.Name) else set())
                self._assign([target] if target else [], manager)
            case ast.Attribute(ctx=ast.Del()) | ast.Subscript(ctx=ast.Del()):
                self.mutates |= _owners(node)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                self._pass("", _roots(node))  # A call on the way may return what it was given.
            case ast.Attribute(attr=title) if title in effects.MUTATING_METHODS:
                self._pass("", _roots(node))  # Likewise, and whatever gets the method may call it.
            case ast.Call():
                self._call(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                parts = [*node.decorator_list, *getattr(node, "bases", ())]
                self.calls |= bool(parts)
                self.holds[node.name] |= _roots(*parts)

    def _assign(self, targets: Iterable[ast.expr], value: ast.expr) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                self._assign(target.elts, value)
            elif isinstance(target, ast.Starred):
                self._assign([target.value], value)
            else:
                for owner in _owners(target):
                    self.holds[owner] |= _roots(value)
                    if not isinstance(target, ast.Name):
                        self.mutates.add(owner)

    def _call(self, call: ast.Call) -> None:
        self.calls = True
        callee = syntax.dotted(call.func) or ""
        title = call.func.attr if isinstance(call.func, ast.Attribute) else callee
        given = _roots(*call.args, *(option.value for option in call.keywords))
        owners = _owners(call.func) if isinstance(call.func, ast.Attribute) else set()
        for option in call.keywords:
            if option.arg == "inplace":
                self.mutates |= owners
            elif option.arg == "copy":
                self._pass("", given)
            elif option.arg in effects.MUTATING_OPTIONS:
                self.mutates |= _roots(option.value)
        if title in effects.MUTATING_FUNCTIONS:
            self.mutates |= _roots(*call.args[:1])
        if title in _ONLY_LOOK and owners:
            self._pass(f"{callee.partition('.')[0]}.", given)
        elif owners and effects.may_mutate(title):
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
    return {chain.partition(".")[0]} if chain else _roots(node)


def _roots(*nodes: ast.AST) -> set[str]:
    """The variables whose objects the values of these expressions may hold."""
    found: set[str] = set()
    pending = list(nodes)
    while pending:
        match pending.pop():
            case ast.Name(name):
                found.add(name)
            case ast.JoinedStr() | ast.Compare() | ast.Constant():
                pass
            case ast.Call(ast.Name(name)) if name in _SUMMARIES:
                pass
            case ast.Subscript(value):
                pending.append(value)
            case other:
                pending += ast.iter_child_nodes(other)
    return found
