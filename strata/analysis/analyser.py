"""Static analysis of a cell's IPython source. `analyse` is the entry point."""

from __future__ import annotations

import ast
import io
import keyword
import re
import tokenize
from collections.abc import Iterable, Iterator

from msgspec import Struct

from strata.analysis import syntax
from strata.analysis.mutation import UNKNOWN_CALLEE, MutationFinder, loads_if_read_only
from strata.analysis.names import NameFinder
from strata.analysis.results import StaticAnalysis, is_history
from strata_kernel.common import effects, strings
from strata_kernel.common.records import Trait, digest, is_third_party
from strata_kernel.rules import calls, text

_MOST_PATHS = 500
_FINAL_SEMICOLON = re.compile(r";\s*(?:#.*)?$")
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.DEDENT, tokenize.ENDMARKER)
_MOST_WORDS = 500
_LONGEST_LOOKUP = 2000
_BINDING = re.compile(
    r"^(?:async +)?(?:def|class|for|type) +(\w+)|^([\w, ]+)(?::[^=\n]+)?=|(?:import|as) +(\w+) *$",
    re.MULTILINE,
)


class AnalysedSource(Struct, frozen=True):
    """The outcome of analysing one cell's source."""

    facts: StaticAnalysis
    identity: str  # The same for sources that differ only in comments and layout.
    error: SyntaxError | None = None


def analyse(source: str, transform: syntax.Transform = syntax.transform_ipython) -> AnalysedSource:
    """Never raises. Source that does not parse here is analysed roughly: it may still run."""
    try:
        tree = syntax.parse(source, transform)
        names = NameFinder(transform)
        names.visit(tree)
        quiet = _is_quiet(source)
        has_result = bool(tree.body) and isinstance(tree.body[-1], ast.Expr) and not quiet
        return AnalysedSource(_facts(tree, names, has_result), digest(ast.dump(tree), quiet))
    except SyntaxError as error:
        return AnalysedSource(_rough_facts(source), digest(source), error)
    except RecursionError:
        return AnalysedSource(_rough_facts(source), digest(source))


def _is_quiet(source: str) -> bool:
    """Whether the code ends in a semicolon, which hides the cell's result."""
    lines = (line.strip() for line in reversed(source.split("\n")))
    if not _FINAL_SEMICOLON.search(next((each for each in lines if each[:1] not in "#"), "")):
        return False
    try:  # It may be in a comment or a string.
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        return [token.string for token in tokens if token.type not in _NOT_CODE][-1:] == [";"]
    except (tokenize.TokenError, SyntaxError, SystemError, ValueError):  # A magic's own text.
        return True


def _facts(tree: ast.Module, names: NameFinder, has_result: bool) -> StaticAnalysis:
    mutation, found = MutationFinder(), _EffectFinder()
    nodes = list(_executed([tree, *names.embedded]))
    for node in nodes:
        mutation.add(node)
        found.add(node)
    for magic in names.magics:
        found.paths += magic.paths
        found.writes_files |= bool(magic.paths) or magic.makes_folders
        if magic.makes_folders:
            found.traits.add(Trait.MAKES_FOLDERS)
        if magic.effect:
            found.effects.append(magic.effect)
    if "__future__.annotations" in names.imports:  # IPython applies it to every later cell.
        found.effects.append(effects.MAGIC)
    for body in names.called:
        found.paths += sorted(body.paths)
        found.effects += sorted(body.effects)
        found.traits |= body.outward_traits
        found.draws |= Trait.DRAWS_RANDOM in body.traits
        found.volatile |= Trait.VOLATILE in body.traits
        found.writes_files = mutation.branches = True
        if Trait.MUTATES_OBJECTS in body.traits:
            mutation.passes[UNKNOWN_CALLEE].update(names.reads)
    looks_at, takes = loads_if_read_only(n for t in (tree, *names.embedded) for n in ast.walk(t))
    return StaticAnalysis(
        reads=names.reads,
        mentions=frozenset(names.mentions),
        words=tuple(found.words)[:_MOST_WORDS] if mutation.calls or names.definitions else (),
        binds=frozenset(names.binds),
        sure=tuple(names.sure),
        definitions=names.definitions,
        reads_anything=names.reads_anything,
        binds_anything=names.binds_anything,
        imports=tuple(dict.fromkeys(filter(None, names.imports))),
        imported=names.imported,
        imported_after_environ=_imported_after_environ(tree) if names.imports else frozenset(),
        bare_imports=dict(_bare_imports(nodes)),
        getters=dict(_getters(tree)),
        forward=tuple(dict.fromkeys(_forward_references(tree))),
        stars=tuple(names.stars),
        mutates=frozenset(mutation.mutates),
        passes={callee: frozenset(given) for callee, given in mutation.passes.items()},
        holds={name: frozenset(held) for name, held in mutation.holds.items() if held},
        looks_at=looks_at,
        takes=takes,
        calls=mutation.calls,
        branches=mutation.branches,
        effects=tuple(dict.fromkeys(found.effects)),
        handed=found.handed,
        statements=frozenset(found.statements),
        paths=tuple(dict.fromkeys(found.paths))[:_MOST_PATHS],
        handed_paths=frozenset(found.handed_paths),
        writes_files=found.writes_files,
        draws=found.draws,
        traits=frozenset(found.traits),
        volatile="it asks for today's date or reads from the network" if found.volatile else "",
        has_result=has_result,
        recalls=any(map(is_history, names.reads.keys() - names.mentions)),
    )


def _getters(tree: ast.Module) -> Iterator[tuple[str, str]]:
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(callee, [], [])):
                yield name, syntax.dotted(callee) or ""


def _forward_references(tree: ast.Module) -> Iterator[str]:
    """As in `Nested("Author")` or `relationship("Address")`, in a class that has a base."""
    for cls in (each for each in tree.body if isinstance(each, ast.ClassDef) and each.bases):
        for call in (node for node in _executed([cls]) if isinstance(node, ast.Call)):
            match call.args:
                case [ast.Constant(str(name)), *_] if name.isidentifier() and name[0].isupper():
                    yield name


def _bare_imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if alias.asname is None and is_third_party((prefix + alias.name).partition(".")[0]):
                    yield prefix + alias.name, alias.name


def _imported_after_environ(tree: ast.Module) -> frozenset[str]:
    found: set[str] = set()
    may_have_set = False
    for node in (each for statement in tree.body for each in _executed([statement])):
        if isinstance(node, ast.Attribute | ast.Name):
            may_have_set |= syntax.last_name(node) in calls.SET_ENVIRON
        elif isinstance(node, ast.Constant):
            may_have_set |= node.value in ("env", "set_env")  # The magics.
        elif may_have_set and isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif may_have_set and isinstance(node, ast.ImportFrom):
            found.add(node.module or "")
    return frozenset(name.partition(".")[0] for name in found)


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


class _EffectFinder:
    """A collector of the signs that a cell uses files, libraries' settings or the clock."""

    def __init__(self) -> None:
        self.effects: list[str] = []
        self.handed: dict[str, bool] = {}
        self.statements: set[str] = set()
        self.paths: list[str] = []
        self.handed_paths: set[str] = set()
        self.words: dict[str, None] = {}
        self.traits: set[Trait] = set()
        self.writes_files = self.draws = self.volatile = False

    def add(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign | ast.Expr | ast.FunctionDef | ast.ClassDef):
            self._add_handed(node)
        match node:
            case ast.Constant(str(string)):
                self.paths += strings.paths_in(string)
                self.writes_files |= text.WRITE_MODE.match(string) is not None
                self.volatile |= strings.is_volatile(string)
                if len(string) <= _LONGEST_LOOKUP:
                    self.words.update(dict.fromkeys(strings.IDENTIFIER.findall(string)))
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
                self.statements.add(syntax.dotted(callee) or "")
            case (
                ast.FunctionDef(decorator_list=decorators) | ast.ClassDef(decorator_list=decorators)
            ):
                for decorator in decorators:
                    self._effect(decorator)
            case ast.Call(callee, arguments):
                self._call(callee, arguments)

    def _call(self, callee: ast.expr, arguments: list[ast.expr]) -> None:
        name = callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")
        self.writes_files |= calls.WRITES_FILE.match(name) is not None
        self.draws |= calls.DRAWS_RANDOM.match(name) is not None
        self.draws |= ".random." in f".{syntax.dotted(callee)}"
        self.volatile |= name in calls.READ_CLOCK
        texts = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
        self.volatile |= name not in calls.TAKE_KEYS and any(map(text.TODAY_WORD.match, texts))
        if not calls.READS_FILE.match(name):
            self.handed_paths.update(filter(strings.looks_like_a_file, texts))
        if name in calls.MAKE_FOLDERS:
            self.traits.add(Trait.MAKES_FOLDERS)
        if name in calls.RETURN_PROCESS_STATE:
            self.traits.add(Trait.SETS_PROCESS_STATE)
        if name in calls.RUN_QUERY and arguments:
            self._query(callee, arguments[0])
        if name == "setattr" and arguments:
            self._effect(arguments[0], ".=")

    def _add_handed(self, node: ast.Assign | ast.Expr | ast.FunctionDef | ast.ClassDef) -> None:
        """Note the variables that a statement gives to a library while configuring it."""
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if any(map(_may_configure, node.decorator_list)):
                self.handed[node.name] = False
            return
        if isinstance(node, ast.Assign):
            configures = any(isinstance(t, ast.Attribute | ast.Subscript) for t in node.targets)
        else:
            configures = _may_configure(node.value)
        if not configures:
            return
        for part in ast.walk(node.value):
            if isinstance(part, ast.Lambda):
                self.handed |= {n.id: True for n in ast.walk(part) if isinstance(n, ast.Name)}
            elif isinstance(part, ast.Name):
                self.handed.setdefault(part.id, False)

    def _query(self, callee: ast.expr, query: ast.expr) -> None:
        """A query that writes counts as an assignment: `duckdb.sql` changes DuckDB's own state."""
        parts = query.values if isinstance(query, ast.JoinedStr) else [query]
        if isinstance(query, ast.Name):
            self._effect(callee, f"({query.id})=")
        elif not effects.is_read_only_query("".join(map(_literal, parts))):
            self._effect(callee, "=")

    def _effect(self, node: ast.expr, suffix: str = "") -> None:
        chain = syntax.dotted(node)
        if chain and effects.may_configure(chain + suffix) and not _is_of_a_new_object(node):
            self.effects.append(chain + suffix)


def _may_configure(node: ast.expr) -> bool:
    return effects.may_configure(syntax.dotted(node) or "")


def _is_of_a_new_object(node: ast.expr) -> bool:
    """True of `plt.gca().set_title`, but not of `getLogger().setLevel`, which changes a library."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
        if isinstance(node, ast.Call):
            return not calls.RETURNS_SHARED_OBJECT.search(syntax.dotted(node.func) or "")
    return False


def _literal(part: ast.expr) -> str:
    return str(part.value) if isinstance(part, ast.Constant) else "*"


def _rough_facts(source: str) -> StaticAnalysis:
    """For code with a syntax error, or in a newer syntax than this Python's."""
    words = dict.fromkeys(w for w in strings.IDENTIFIER.findall(source) if not keyword.iskeyword(w))
    bound = " ".join(" ".join(match) for match in _BINDING.findall(source))
    binds = frozenset(words.keys() & strings.IDENTIFIER.findall(bound))
    return StaticAnalysis(reads=dict.fromkeys(words, 0), mentions=frozenset(words), binds=binds)
