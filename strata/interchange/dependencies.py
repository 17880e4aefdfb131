"""The packages that a notebook's code needs, from its install lines and its imports."""

from __future__ import annotations

import ast
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from strata.environments.environment import SyncError
from strata.environments.requirements import read_requirements
from strata.interchange.packages import WELL_KNOWN, distribution_for
from strata.notebook import decoding, files, locations
from strata.notebook.errors import NotebookError

# Every kernel has these, and IPython's own extensions.
_PROVIDED = {"IPython", "ipykernel", "traitlets", "jupyter_client", "jupyter_core", "zmq", "comm"}
_PROVIDED |= {"tornado", "matplotlib_inline", "autoreload", "storemagic", "__main__"}

# What libraries import only when a feature is used: (library, pattern of the use, package).
_OPTIONAL_DEPENDENCIES = (
    (None, r"(?m)^\s*%(matplotlib|pylab)\b", "matplotlib"),
    (None, r"(?m)^\s*%matplotlib\s+(widget|ipympl)", "ipympl"),
    ("pandas", r"\.(plot|plotting|hist|boxplot|background_gradient)\b", "matplotlib"),
    ("pandas", r"\.(kde|density)\(|['\"](kde|kendall|spearman|spline|cubic)['\"]", "scipy"),
    ("pandas", r"(read|to)_excel|Excel(File|Writer)", "openpyxl"),
    ("pandas", r"\.xls['\"]", "xlrd"),
    ("pandas", r"(read|to)_(parquet|feather|orc)|pyarrow", "pyarrow"),
    ("pandas", r"read_(html|xml)", "lxml"),
    ("pandas", r"(read|to)_hdf|HDFStore", "tables"),
    ("pandas", r"(?<!plt)(?<!mpl)(?<!matplotlib)\.style\b|to_latex", "jinja2"),
    ("pandas", r"to_markdown", "tabulate"),
    ("pandas", r"['\"]s3://", "s3fs"),
    ("polars", r"(to|from)_(pandas|arrow)", "pyarrow"),
    ("polars", r"to_pandas", "pandas"),
    ("polars", r"to_numpy", "numpy"),
    ("duckdb", r"\.(df|fetchdf|to_df)\(", "pandas"),
    ("scikit-learn", r"fetch_openml|as_frame", "pandas"),
    ("scikit-learn", r"fetch_lfw|load_sample_image", "pillow"),
    ("scikit-learn", r"plot_tree|Display\b", "matplotlib"),
    ("scipy", r"scipy\.datasets|scipy import datasets", "pooch"),
    ("seaborn", r"clustermap", "scipy"),
    ("seaborn", r"(lowess|logistic|robust)=True", "statsmodels"),
    ("networkx", r"\.draw", "matplotlib"),
    ("networkx", r"pagerank|kamada_kawai|adjacency_matrix", "scipy"),
    ("plotly", r"plotly", "nbformat"),
    ("plotly", r"express", "pandas"),
    ("sympy", r"\bplot", "matplotlib"),
    ("tqdm", r"tqdm\.(notebook|auto)|tqdm_notebook", "ipywidgets"),
    ("xarray", r"open_(mf)?dataset|to_netcdf", "netcdf4"),
    ("beautifulsoup4", r"['\"](lxml|xml)['\"]", "lxml"),
    ("beautifulsoup4", r"['\"]html5lib['\"]", "html5lib"),
)

# What old notebooks use and libraries have since removed: (library, pattern of the use, the
# releases that have it, the last minor version of Python that those have wheels for).
_REMOVED_FEATURES = (
    ("matplotlib", r"style\.\w+\(\[?['\"]seaborn(?!-v0)[\w-]*.\)?", "<3.8", 12),
    ("matplotlib", r"\bcm\.get_cmap\b", "<3.11", 14),
    ("numpy", r"\bnp\.(NaN|Inf|float_|string_|product|alltrue)\b", "<2", 12),
    ("pandas", r"(?<!style)\.applymap\b|\.fillna\(method\b", "<3", 14),
)

_INSTALL = re.compile(
    r"^[ \t]*[%!]?[ \t]*(?:[^\s#]+[ \t]+-m[ \t]+)?"
    r"(?P<tool>pip3?|uv[ \t]+pip|uv|conda|mamba)[ \t]+(?:-\S+[ \t]+)*(?:install|add)[ \t]+"
    r"(?P<arguments>.+)",
    re.MULTILINE,
)
_TAKES_A_VALUE = {"-c", "--constraint", "--channel", "-t", "--target", "--prefix", "-p", "-n"}
_TAKES_A_VALUE |= {"--name", "--no-binary", "--only-binary", "--progress-bar", "--python"}
_TAKES_A_VALUE |= {"--upgrade-strategy", "--trusted-host", "--timeout", "--root-user-action"}
_INDEX_OPTIONS = {"-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--index"}
_CELL_MAGICS_OVER_PYTHON = ("%%time", "%%capture", "%%prun", "%%memit", "%%debug")


def find_dependencies(
    sources: Sequence[str],
    origin: Path | None = None,
    python_version: str | None = None,
    declared: Sequence[str] = (),
) -> FoundDependencies:
    """`origin` is the folder where the code ran, whose modules are followed, not installed."""
    found = FoundDependencies(origin)
    for requirement in declared:
        found.add_requirement(requirement)
    for source in sources:
        found.scan_install_lines(source)
    code = found.scan_imports(sources)
    minor = int(python_version.split(".")[1]) if python_version else sys.version_info.minor
    found.scan_features(code, minor)
    return found


class FoundDependencies:
    """The requirements found so far in a notebook's code, and warnings about any left out."""

    def __init__(self, origin: Path | None) -> None:
        self._origin = origin
        self._found: dict[str, Requirement] = {}
        self.warnings: list[str] = []

    @property
    def requirements(self) -> list[str]:
        return sorted(map(str, self._found.values()), key=str.lower)

    def scan_install_lines(self, source: str) -> None:
        # A bare `pip install` is a command only in a shell cell, or alone as an automagic.
        is_shell = source.lstrip().startswith(("%%bash", "%%sh")) or "\n" not in source.strip()
        for match in _INSTALL.finditer(source.replace("\\\n", " ")):
            if not is_shell and not match[0].lstrip().startswith(("%", "!")):
                continue
            try:
                command = re.split(r"\s(?:&&|\|\|?|[12&]?>)|;\s", match["arguments"])[0]
                words = shlex.split(command, comments=True)
            except ValueError:
                self._skip(match[0].strip(), "it cannot be read")
                continue
            if match["tool"].startswith("pip"):
                self._add("pip")  # Without it, the line would install into some other Python.
            if any(word.partition("=")[0] in _INDEX_OPTIONS for word in words):
                self._skip(match[0].strip(), "it uses another package index")
            else:
                self._add_arguments(iter(words), from_conda=match["tool"] in ("conda", "mamba"))

    def _add_arguments(self, words: Iterator[str], *, from_conda: bool) -> None:
        for word in words:
            if word in _TAKES_A_VALUE:
                next(words, None)
            elif word in ("-r", "--requirement", "--file"):
                self._add_requirements_file(next(words, ""))
            elif word.startswith("-"):
                continue
            elif not from_conda:
                self.add_requirement(word)
            elif (name := canonicalize_name(re.split("[=<>]", word)[0])) in WELL_KNOWN:
                self._add(name)
            else:
                self._skip(word, "a conda package may have another name here")

    def _add_requirements_file(self, name: str) -> None:
        text = self._local_text(name)
        if text is None:
            self._skip(f"-r {name}", "that file was not found")
        lines = [line.strip() for line in (text or "").replace("\\\n", " ").splitlines()]
        if any(re.split(r"[=\s]", line)[0] in _INDEX_OPTIONS for line in lines):
            self._skip(f"-r {name}", "it uses another package index")
            return
        for line in lines:  # One at a time, so that a line such as `-e .` costs only itself.
            try:
                for requirement in read_requirements(line).requirements:
                    self.add_requirement(str(requirement))
            except SyncError:
                self._skip(line, "it is not a named requirement")

    def add_requirement(self, text: str) -> None:
        if egg := re.fullmatch(r"(\S+://\S+)#egg=([\w.-]+)", text):
            text = f"{egg[2]} @ {egg[1]}"
        try:
            if "@" not in text and text.endswith((".whl", ".zip", ".tar.gz")):
                raise InvalidRequirement(text)
            self._add("scikit-learn" if text == "sklearn" else text)  # "sklearn" fails to install.
        except InvalidRequirement:
            self._skip(text, "it is not a named requirement")

    def scan_imports(self, sources: Sequence[str]) -> str:
        """Add each import's package. Returns all the code read, including local modules'."""
        code = list(sources)
        written = re.findall(r"(?m)^%%(?:write)?file\s+(?:-\S+\s+)*(\w+)", "\n".join(sources))
        seen = {*written}
        unknown: dict[str, None] = {}
        for source in code:  # It grows as local modules are found.
            for script in set(re.findall(r"(?m)^\s*%run\s+(?:-\S+\s+)*(\S+\.py)", source)) - seen:
                seen.add(script)
                code.append(self._local_text(script) or "")
            for module, optional in _imported_modules(source):
                top = module.partition(".")[0]
                if top in sys.stdlib_module_names or top in _PROVIDED or top in seen:
                    continue
                if (local := self._local_module(top)) is not None:
                    seen.add(top)
                    code += local
                elif requirement := distribution_for(module):
                    self._add(requirement)
                elif not optional and canonicalize_name(top) not in self._found:
                    unknown[top] = None
        self.warnings += [
            f"no package is known for `import {name}`, so none was added" for name in unknown
        ]
        return "\n".join(code)

    def scan_features(self, code: str, python_minor: int) -> None:
        for library, pattern, package in _OPTIONAL_DEPENDENCIES:
            if (library is None or library in self._found) and re.search(pattern, code):
                self._add(package)
        for library, pattern, releases, last_python in _REMOVED_FEATURES:
            requirement, use = self._found.get(library), re.search(pattern, code)
            if not requirement or not use or requirement.specifier or requirement.url:
                continue
            need = f"`{use[0]}` needs {library}{releases}"
            if python_minor <= last_python:
                self._add(library + releases)
                self.warnings.append(f"{need}, so it is held there")
            else:
                self.warnings.append(f"{need}, which needs Python 3.{last_python} or earlier")

    def _add(self, text: str) -> None:
        """Merge in a requirement. The last version asked for wins, as it would with pip."""
        new = Requirement(text)
        name = canonicalize_name(new.name)
        if name.startswith("opencv-") and any(key.startswith("opencv-") for key in self._found):
            return  # OpenCV's distributions overwrite one another.
        old = self._found.setdefault(name, new)
        old.extras |= new.extras
        if new.specifier or new.url:
            old.specifier, old.url = new.specifier, new.url

    def _skip(self, what: str, why: str) -> None:
        self.warnings.append(f"`{what}` was not added as a dependency: {why}")

    def _local_module(self, name: str) -> list[str] | None:
        if self._origin is None:
            return None
        if (text := self._local_text(f"{name}.py")) is not None:
            return [text]
        inside = sorted(path.name for path in (self._origin / name).glob("*.py"))
        if not inside or ("__init__.py" not in inside and distribution_for(name)):
            return None  # An installed package wins over a plain folder.
        return [self._local_text(f"{name}/{file}") or "" for file in inside]

    def _local_text(self, relative: str) -> str | None:
        if self._origin is not None:
            with suppress(OSError, ValueError, NotebookError):
                path = locations.inside(self._origin, relative)
                return decoding.decode(files.read_bytes(path), path)
        return None


def _imported_modules(source: str) -> Iterator[tuple[str, bool]]:
    """Each module that a cell imports, and whether the import is guarded by `try`."""
    start = source.lstrip()
    writes_python = re.match(r"%%(write)?file\s.*\.py\b", start)
    if start.startswith("%%") and not (start.startswith(_CELL_MAGICS_OVER_PYTHON) or writes_python):
        return
    for name in re.findall(r"(?m)^\s*%(?:re)?load_ext\s+([\w.]+)", source):
        yield name, False
    python = re.sub(r"(?m)^([ \t]*)(?:%time\s+|[%!].*|\w+\s*=\s*[%!].*)", r"\1pass;", source)
    if (tree := _try_parse(python)) is not None:
        yield from _imports_in(tree)
        return
    for line in re.findall(r"(?m)^\s*((?:import|from)\s.*)", python):  # As for Python 2 code.
        if tree := _try_parse(line) or _try_parse(re.sub(r"\(.*", "_", line)):
            yield from _imports_in(tree)


def _try_parse(python: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(python)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _imports_in(tree: ast.Module) -> Iterator[tuple[str, bool]]:
    guarded: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.handlers:
            guarded.update(node.body)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, node in guarded) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((f"{node.module}.{alias.name}", node in guarded) for alias in node.names)
