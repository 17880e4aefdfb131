"""The names that a cell reads from the cells above it, and those it binds."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType

from strata.analysis import syntax
from strata.analysis.magics import Magic
from strata.analysis.results import Definition
from strata_kernel.common import effects, strings
from strata_kernel.common.code import CodeAnalysis, analyse_code
from strata_kernel.common.records import Trait
from strata_kernel.rules import calls

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
# A name that no variable can have. In `_locals` it marks a scope that nested code can see into,
# unlike a class body. In `_bodies` it collects the methods of the class being visited.
_OPEN_SCOPE = _METHODS = "."


def _searches_the_notebook(call: ast.Call) -> bool:
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    if name in calls.RETURN_NAMESPACE or name in calls.LIST_NAMESPACE:
        return not call.args
    callee = syntax.dotted(call.func) or ""
    if callee in calls.SEARCH_NOTEBOOK_DOTTED:
        return True
    return effects.searches_notebook(callee.rpartition(".")[2])


class NameFinder(ast.NodeVisitor):
    """A visitor that collects a cell's reads and bindings, in the order that the cell runs.

    A function's body is not run by defining it, so its globals are read only where this cell
    goes on to use the function.
    """

    def __init__(self, transform: syntax.Transform) -> None:
        self.reads: dict[str, int] = {}
        self.mentions: set[str] = set()
        self.binds: set[str] = set()
        self.sure: list[str] = []
        self.definitions: dict[str, Definition] = {}
        self.reads_anything = self.binds_anything = False
        self.imports: list[str] = []
        self.imported: dict[str, str] = {}
        self.stars: list[str] = []
        self.called: list[CodeAnalysis] = []  # The functions that it defines and may call.
        self.magics: list[Magic] = []
        self.embedded: list[ast.Module] = []  # Code that its magics run.
        self._transform = transform
        self._bound: set[str] = set()  # The names bound on every path to here.
        self._optional = 0  # How many enclosing blocks may not run.
        self._locals: list[set[str]] = []  # The enclosing comprehensions' and class's names.
        self._bodies: dict[str, list[CodeAnalysis]] = {}  # Defined here, and not yet used.

    def read(self, name: str, mention: bool = False) -> None:
        """Note a read. A `mention` is a name in a string or a magic, which may be no variable."""
        if any(name in scope for scope in self._locals):
            return
        if name not in self._bound:
            if mention and name not in self.reads:
                self.mentions.add(name)
            elif not mention:
                self.mentions.discard(name)
            self.reads.setdefault(name, len(self.sure))
        for body in self._bodies.pop(name, ()):
            self._call(body)

    def bind(self, name: str, surely: bool = True) -> None:
        if self._locals:
            self._locals[-1].add(name)
            return
        self.binds.add(name)
        if surely:
            if not self._optional and name not in self._bound:
                self.sure.append(name)
            self._bound.add(name)

    def _call(self, body: CodeAnalysis) -> None:
        self.called.append(body)
        self.binds |= body.assigns
        self.imports += sorted(body.imports)
        self.reads_anything |= Trait.READS_ANY_GLOBAL in body.traits
        enclosing, self._locals = self._locals, [s for s in self._locals if _OPEN_SCOPE in s]
        for name in sorted(body.reads):
            self.read(name)
        self._locals = enclosing

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    @contextmanager
    def _maybe(self) -> Iterator[None]:
        """A block that may not run, so what it binds is not certain afterwards."""
        bound = set(self._bound)
        self._optional += 1
        yield
        self._optional -= 1
        self._bound &= bound

    def _either(self, *branches: Iterable[ast.AST | None]) -> None:
        """Exactly one of the branches runs, so what they all bind is certain."""
        outcomes = []
        before = set(self._bound)
        for branch in branches:
            self._bound = set(before)
            with self._maybe():
                self._visit_all(branch)
                outcomes.append(set(self._bound))
        self._bound = before.intersection(*outcomes)
        for name in sorted(set.intersection(*outcomes) - before):
            self.bind(name)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.bind(node.id)
            return
        self.read(node.id)
        if isinstance(node.ctx, ast.Del):
            self._delete(node.id)

    def _delete(self, name: str) -> None:
        """Deleting hides an earlier cell's binding too, even if this cell bound the name first."""
        if not self._locals:
            self._bound.discard(name)
            self.read(name, mention=True)
        self.bind(name, surely=False)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            for name in sorted(strings.variables_in(node.value)):
                self.read(name, mention=True)

    def visit_Assign(self, node: ast.Assign) -> None:
        match node:
            case ast.Assign([ast.Name(name)], ast.Lambda() as function) if not self._locals:
                self._define(name, "function", [self._function_body(function)], ())
            case _:
                self._visit_all([node.value, *node.targets])
        if isinstance(node.value, ast.Call):
            self.reads_anything |= syntax.last_name(node.value.func) in calls.FORK_WORKERS

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.read(node.target.id)
        self._visit_all([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        binds = node.value is not None or not isinstance(node.target, ast.Name)
        self._visit_all([node.value, node.annotation, node.target if binds else None])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        enclosing, self._locals = self._locals, [s for s in self._locals if _OPEN_SCOPE not in s]
        self.bind(node.target.id)
        self._locals = enclosing

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._either(node.body, node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._either([node.body], [node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self._either(node.values[1:], [])

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._either([node.target, *node.body], node.orelse, [])

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._either(node.body, node.orelse, [])

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        self._visit_all(node.items)
        self._either(node.body, [])  # The manager may swallow an exception.

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try | ast.TryStar) -> None:
        self._either([*node.body, *node.orelse], *([handler] for handler in node.handlers))
        self._visit_all(node.finalbody)

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._visit_all([node.type])
        if node.name:
            self._delete(node.name)  # As the handler does when it ends.
            self.bind(node.name)
        self._visit_all(node.body)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._either(*([case] for case in node.cases), [])

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        if name := node.rest if isinstance(node, ast.MatchMapping) else node.name:
            self.bind(name)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = alias.name.partition(".")[0]
            self.imports.append(alias.name)
            self.bind(alias.asname or package)
            self.imported[alias.asname or package] = alias.name if alias.asname else package

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = node.module or ""
        self.imports.append(module)
        for alias in node.names:
            if module == "__main__":
                self.read(alias.name, mention=True)
            if alias.name == "*":
                self.stars.append(module)
                self.binds_anything = True
                continue
            self.imports.append(f"{module}.{alias.name}")
            self.bind(alias.asname or alias.name)
            self.imported[alias.asname or alias.name] = f"{module}:{alias.name}"

    def _visit_comprehension(self, node: _Comprehension) -> None:
        self.visit(node.generators[0].iter)
        self._locals.append({_OPEN_SCOPE})
        with self._maybe():
            for index, each in enumerate(node.generators):
                self._visit_all([each.iter if index else None, each.target, *each.ifs])
            self._visit_all(
                [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            )
        self._locals.pop()

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._call(self._function_body(node))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._define(node.name, "function", [self._function_body(node)], node.decorator_list)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_all([*node.bases, *node.keywords])
        outer, self._bodies = self._bodies, {**self._bodies, _METHODS: []}
        self._locals.append(set())
        with self._maybe():
            self._visit_all(node.body)
        self._locals.pop()
        methods, self._bodies = self._bodies[_METHODS], outer
        self._define(node.name, "class", methods, node.decorator_list)

    def _define(
        self, name: str, kind: str, bodies: list[CodeAnalysis], decorators: Iterable[ast.expr]
    ) -> None:
        self._visit_all(decorators)
        self.bind(name)
        if self._locals:
            self._bodies[_METHODS] += bodies
            return
        self._bodies[name] = self._bodies.get(name, []) + bodies
        self.definitions[name] = Definition(
            kind,
            frozenset().union(*(body.reads for body in bodies)),
            frozenset().union(*(body.assigns for body in bodies)),
            any(Trait.READS_ANY_GLOBAL in body.traits for body in bodies),
            frozenset().union(*(body.effects for body in bodies)),
            frozenset().union(*(body.outward_traits for body in bodies)),
        )
        if not calls.PASSIVE_DECORATORS.issuperset(map(syntax.last_name, decorators)):
            self.read(name)

    def _function_body(self, node: _Function) -> CodeAnalysis:
        """Visit what a definition evaluates at once, and have the compiler scope the rest."""
        given = node.args
        parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
        self._visit_all([*given.defaults, *given.kw_defaults, getattr(node, "returns", None)])
        self._visit_all(each.annotation for each in parameters if each)
        statement = (
            ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
        )
        with warnings.catch_warnings(action="ignore"):
            module = compile(
                ast.Module([statement], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            )
        return analyse_code([each for each in module.co_consts if isinstance(each, CodeType)][-1])

    def visit_Call(self, node: ast.Call) -> None:
        if magic := Magic.called_by(node):
            self._visit_magic(magic)
            return
        self.generic_visit(node)
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        first = node.args[0] if node.args else None
        evaluates_text = getattr(node.func, "attr", name) in calls.EVALUATE_TEXT
        if name in ("eval", "exec") and len(node.args) + len(node.keywords) == 1:
            self.reads_anything = True
            self.binds_anything |= name == "exec"
        elif _searches_the_notebook(node):
            self.reads_anything = True
        elif evaluates_text and isinstance(first, ast.Constant):
            for word in strings.IDENTIFIER.findall(str(first.value)):
                self.read(word, mention=True)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        self.generic_visit(node)
        match node:
            case ast.Attribute(attr=attribute) if attribute in calls.NAMESPACE_ATTRIBUTES:
                self.reads_anything = self.binds_anything = True
            case ast.Attribute(ast.Call(ast.Name(f), []), method) if f in calls.RETURN_NAMESPACE:
                self.binds_anything |= method in calls.BIND_IN_NAMESPACE
            case ast.Subscript(ast.Call(ast.Name(f), [])) if f in calls.RETURN_NAMESPACE:
                self.binds_anything |= not isinstance(node.ctx, ast.Load)
            case ast.Subscript(
                ast.Attribute(attr="modules"), ast.Name("__name__") | ast.Constant("__main__")
            ):
                self.reads_anything = True

    visit_Subscript = visit_Attribute

    def _visit_magic(self, magic: Magic) -> None:
        self.magics.append(magic)
        if magic.reads_process_state:
            self.imports.append("os")  # A cell that uses a package depends on that state.
        self.reads_anything |= magic.reads_anything
        self.binds_anything |= magic.binds_anything
        for name in sorted(magic.mentions):
            self.read(name, mention=True)
        with self._maybe():
            if magic.binds_locally:
                self._locals.append({_OPEN_SCOPE})
            for source in magic.code:
                with suppress(SyntaxError):  # The magic reports it when it runs.
                    self.embedded.append(syntax.parse(source, self._transform))
                    self.visit(self.embedded[-1])
            if magic.binds_locally:
                self._locals.pop()
        for name in magic.binds:
            self.bind(name)
