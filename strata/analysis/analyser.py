"""From a cell's IPython source to its facts."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from strata.analysis import syntax
from strata.analysis.looking import names_looked_at
from strata.analysis.mutation import MutationWalk
from strata.analysis.names import NameWalk
from strata.analysis.results import StaticAnalysis, is_history
from strata_kernel.common import code, effects, strings
from strata_kernel.common.records import digest

_MOST_PATHS = 500
_WRITES = re.compile(
    r"^(?:write|to_|save|dump|sink_|export|execute|connect|unlink|remove|rename|replace$|touch"
    r"|m(?:k|ake)dir|rm|copy[f2t]|move|imwrite|imsave|extract|urlretrieve|system|\w+_archive)"
)
_WRITE_MODE = re.compile(r"^(?:[wax][bt]?\+?|r[bt]?\+b?)$")
_GETTER = re.compile(r"(?:^|\.)(?:get_?(?:[lL]ogger|context|ipython|config)|instance)$")
_QUIET = re.compile(r";\s*(?:#[^\n]*\s*)*$")
_BINDING = re.compile(
    r"^(?:async +)?(?:def|class|for|type) +(\w+)|^([\w, ]+)(?::[^=\n]+)?=|(?:import|as) +(\w+) *$",
    re.MULTILINE,
)


class Analysis(Struct, frozen=True):
    facts: StaticAnalysis
    identity: str  # The same for sources that differ only in comments and layout.
    error: SyntaxError | None = None


def analyse(source: str, transform: syntax.Transform = syntax.transform_ipython) -> Analysis:
    """Never raises: what does not parse here gets rough facts, and the kernel has the last word."""
    try:
        tree = syntax.parse(source, transform)
        names = NameWalk(transform)
        names.visit(tree)
        quiet = _QUIET.search(source[-2000:]) is not None
        has_result = bool(tree.body) and isinstance(tree.body[-1], ast.Expr) and not quiet
        return Analysis(_facts(tree, names, has_result), digest(ast.dump(tree), quiet))
    except SyntaxError as error:
        return Analysis(_rough_facts(source), digest(source), error)
    except RecursionError:
        return Analysis(_rough_facts(source), digest(source))


def _facts(tree: ast.Module, names: NameWalk, has_result: bool) -> StaticAnalysis:
    mutation, surface = MutationWalk(), _Surface()
    nodes = list(_executed([tree, *names.embedded]))
    for node in nodes:
        mutation.see(node)
        surface.see(node)
    for magic in names.magics:
        surface.paths += magic.paths
        surface.writes_files |= bool(magic.paths)
        if "mkdir" in f"{magic.name} {magic.line}".split():
            surface.writes_files = True
            surface.traits.add("folders")
        surface.effects += [effects.MAGIC] * magic.configures + [
            effects.STATE_MAGIC
        ] * magic.sets_state
    if "__future__.annotations" in names.imports:  # IPython applies it to every later cell.
        surface.effects.append(effects.MAGIC)
    called = names.called
    for body in called:
        surface.paths += sorted(body.paths)
        surface.effects += sorted(body.effects)
    if any(body.mutator for body in called):
        mutation.passes[""] |= names.reads.keys()
    today = surface.today or any(body.volatile for body in called)
    return StaticAnalysis(
        reads=names.reads,
        mentions=frozenset(names.mentions),
        binds=frozenset(names.binds),
        sure=tuple(names.sure),
        definitions=names.definitions,
        reads_anything=names.reads_anything,
        binds_anything=names.binds_anything,
        imports=tuple(dict.fromkeys(filter(None, names.imports))),
        imported=names.imported,
        stars=tuple(names.stars),
        mutates=frozenset(mutation.mutates),
        passes={callee: frozenset(given) for callee, given in mutation.passes.items()},
        holds={name: frozenset(held) for name, held in mutation.holds.items() if held},
        looks_at=names_looked_at(nodes),
        calls=mutation.calls,
        branches=mutation.branches or bool(called),
        effects=tuple(dict.fromkeys(surface.effects)),
        handed=surface.handed,
        statements=frozenset(surface.statements),
        paths=tuple(dict.fromkeys(surface.paths))[:_MOST_PATHS],
        writes_files=surface.writes_files or bool(called),
        draws=surface.draws or any(body.random for body in called),
        traits=frozenset(surface.traits).union(*(body.outward for body in called)),
        volatile="it asks for today's date or reads from the network" if today else "",
        has_result=has_result,
        recalls=any(map(is_history, names.reads.keys() - names.mentions)),
    )


def _executed(trees: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node but those in the bodies of functions."""
    pending = list(trees)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += (*node.decorator_list, node.args)
        elif not isinstance(node, ast.Name | ast.Constant):
            pending += ast.iter_child_nodes(node)


class _Surface:
    """Visible signs that a cell touches files, libraries' settings or the clock."""

    def __init__(self) -> None:
        self.effects: list[str] = []
        self.handed: dict[str, bool] = {}
        self.statements: set[str] = set()
        self.paths: list[str] = []
        self.traits: set[str] = set()
        self.writes_files = self.draws = self.today = False

    def see(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign | ast.Expr | ast.FunctionDef | ast.ClassDef):
            self._see_what_is_handed(node)
        match node:
            case ast.Constant(str(text)):
                self.paths += strings.paths_in(text)
                self.writes_files |= _WRITE_MODE.match(text) is not None
                self.today |= strings.reaches_outside(text)
            case ast.JoinedStr(parts):
                pattern = "".join(map(_literal, parts))
                self.paths += filter(strings.looks_like_a_file, strings.paths_in(pattern))
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                self._effect(node, "=")
            case ast.Expr(ast.Call(callee)):
                self._effect(callee)
                self.statements.add((syntax.dotted(callee) or "").partition(".")[0])
            case (
                ast.FunctionDef(decorator_list=decorators) | ast.ClassDef(decorator_list=decorators)
            ):
                for decorator in decorators:
                    self._effect(decorator)
            case ast.Call(callee, arguments):
                title = (
                    callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")
                )
                self.writes_files |= _WRITES.match(title) is not None
                self.traits.update(["folders"] if title in code.MAKES_FOLDERS else ())
                self.traits.update(["configures"] if title == "getcontext" else ())
                self.draws |= code.DRAWS.match(title) is not None
                self.draws |= ".random." in f".{syntax.dotted(callee)}"
                self.today |= title in code.TODAY
                if title in effects.RUNS_A_QUERY and arguments:
                    self._query(callee, arguments[0])
                if title == "setattr" and arguments:
                    self._effect(arguments[0], ".=")

    def _see_what_is_handed(
        self, node: ast.Assign | ast.Expr | ast.FunctionDef | ast.ClassDef
    ) -> None:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if any(
                effects.may_configure(syntax.dotted(each) or "") for each in node.decorator_list
            ):
                self.handed[node.name] = False
            return
        if isinstance(node, ast.Assign):
            configures = any(
                isinstance(each, ast.Attribute | ast.Subscript) for each in node.targets
            )
        else:
            configures = effects.may_configure(syntax.dotted(node.value) or "")
        for part in ast.walk(node.value) if configures else ():
            if isinstance(part, ast.Lambda):
                self.handed |= {n.id: True for n in ast.walk(part) if isinstance(n, ast.Name)}
            elif isinstance(part, ast.Name):
                self.handed.setdefault(part.id, False)

    def _query(self, callee: ast.expr, query: ast.expr) -> None:
        """Run on a module, as DuckDB allows, a query that writes changes the module."""
        parts = query.values if isinstance(query, ast.JoinedStr) else [query]
        if isinstance(query, ast.Name):
            self._effect(callee, f"({query.id})=")
        elif not effects.only_reads("".join(map(_literal, parts))):
            self._effect(callee, "=")

    def _effect(self, node: ast.expr, suffix: str = "") -> None:
        chain = syntax.dotted(node)
        if chain and effects.may_configure(chain + suffix) and not _is_of_a_new_object(node):
            self.effects.append(chain + suffix)


def _is_of_a_new_object(node: ast.expr) -> bool:
    """`plt.gca().set_title` changes what a call made, but `getLogger().setLevel` a library."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
        if isinstance(node, ast.Call):
            return not _GETTER.search(syntax.dotted(node.func) or "")
    return False


def _literal(part: ast.expr) -> str:
    return str(part.value) if isinstance(part, ast.Constant) else "*"


def _rough_facts(source: str) -> StaticAnalysis:
    """For code with a syntax error, or in a newer syntax than this Python's."""
    words = dict.fromkeys(w for w in strings.IDENTIFIER.findall(source) if not keyword.iskeyword(w))
    bound = " ".join(" ".join(match) for match in _BINDING.findall(source))
    binds = frozenset(words.keys() & strings.IDENTIFIER.findall(bound))
    return StaticAnalysis(reads=dict.fromkeys(words, 0), mentions=frozenset(words), binds=binds)
