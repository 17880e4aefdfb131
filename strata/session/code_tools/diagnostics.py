"""Which of ruff's and ty's findings to show. One that may be a false alarm in a notebook is not."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from strata.analysis.results import is_history
from strata.environments.environment import Environment, normalize
from strata.notebook import files
from strata.notebook.protocol.server_frames import CodeDiagnostic
from strata.scheduler.statuses import PREDEFINED
from strata.session.code_tools.language_server import Finding
from strata.session.code_tools.module import NotebookModule, facts_of
from strata_kernel.common.strings import IDENTIFIER

_MAX_IN_A_CELL = 100
_UNDEFINED, _UNUSED_IMPORT, _LATE_IMPORT, _NO_MODULE = "F821", "F401", "E402", "import-not-found"
_SEVERITIES: dict[str, Literal["error", "hint"]] = {
    _UNDEFINED: "error",
    _UNUSED_IMPORT: "hint",
    "F841": "hint",
}
# These raise when they run. Most of a type checker's other findings are about annotations.
_WRONG_CALLS = {
    *("missing-argument", "unknown-argument", "too-many-positional-arguments"),
    *("parameter-already-assigned", "positional-only-parameter-as-kwarg"),
}
_NO_MEMBER = re.compile(r"Module `(\w+)[\w.]*` has no member `(\w+)`")
_MODULE = re.compile(r"`(\w+)[\w.]*`")
_MAKES_MODULES = re.compile(r"sys\.(?:path|modules|meta_path)|addsitedir|chdir|\b(?:cd|install)\b")


class DiagnosticFilter:
    """A judge of findings, which knows what the tools cannot see. All its methods block.

    `sources` holds all of the notebook's code, with what the module leaves out. `provided` holds
    the variables that no cell binds, such as mounts.
    """

    def __init__(
        self,
        module: NotebookModule,
        sources: Sequence[str],
        provided: Collection[str],
        environment: Environment,
        folders: Iterable[Path],
    ) -> None:
        self._module, self._code = module, "\n".join(sources)
        self._words = Counter(IDENTIFIER.findall(self._code))
        self._provided = {*provided, *PREDEFINED, "__IPYTHON__", "_dh", "_exit_code"}
        self._provided.update(re.findall(r"builtins(?:__)?\.(\w+)\s*=", self._code))
        self._packages = environment.packages
        sites = {os.path.dirname(each.metadata) for each in environment.distributions.values()}
        self._installed = _module_names(sites)
        self._importable = self._installed | _module_names(folders) | sys.stdlib_module_names
        self._makes_modules = bool(_MAKES_MODULES.search(self._code))
        self._bound_from: dict[str, int] = {}  # The first line below which each may be bound.
        self._anything_from = len(module.lines)
        for cell, plain, first_line in module.sections:
            if cell.language == "python":
                facts = facts_of(cell.source)
                for name in facts.binds:
                    self._bound_from.setdefault(name, first_line + len(plain.lines))
                if facts.binds_anything:
                    self._anything_from = min(self._anything_from, first_line)

    def by_cell(
        self, from_ruff: Iterable[Finding], from_ty: Iterable[Finding]
    ) -> dict[str, list[CodeDiagnostic]]:
        found: dict[str, list[CodeDiagnostic]] = {}
        for tool, each in sorted(self._kept(from_ruff, from_ty), key=lambda pair: pair[1].start):
            span = self._module.span(each.start, each.end)
            if span and len(shown := found.setdefault(span.cell_id, [])) < _MAX_IN_A_CELL:
                shown.append(
                    CodeDiagnostic(
                        start=span.start,
                        end=span.end,
                        severity=_SEVERITIES.get(each.code, "warning"),
                        message=each.message.partition("\n")[0],
                        source=f"{tool} {each.code}",
                    )
                )
        return found

    def _kept(
        self, from_ruff: Iterable[Finding], from_ty: Iterable[Finding]
    ) -> Iterator[tuple[str, Finding]]:
        yield from (("ruff", f) for f in from_ruff if self._is_in_code(f) and self._lint_holds(f))
        yield from (("ty", f) for f in from_ty if self._is_in_code(f) and self._would_raise(f))

    def _is_in_code(self, finding: Finding) -> bool:
        cell, plain, first_line = self._module.section_at(finding.start)
        row = finding.start.line - first_line
        return cell.language == "python" and row < len(plain.lines) and plain.lines[row].is_code

    def _lint_holds(self, finding: Finding) -> bool:
        line, column = finding.start
        text = self._module.lines[line][column : finding.end.character]
        if finding.code == _UNDEFINED:
            is_bound = line >= min(self._anything_from, self._bound_from.get(text, line + 1))
            return not (is_bound or text in self._provided or is_history(text or "?"))
        if finding.code == _UNUSED_IMPORT:
            # `import a.b` is often there for its effect, and a formula or a variant may use a name.
            return self._words[text] == 1
        if finding.code == _LATE_IMPORT:  # What stands for a magic is no import.
            return all(each.is_code for each in self._module.section_at(finding.start).plain.lines)
        return finding.code != "invalid-syntax"  # The notebook's own analysis reports those.

    def _would_raise(self, finding: Finding) -> bool:
        if self._module.section_at(finding.start).cell.is_elsewhere:
            return False
        is_conditional = self._module.lines[finding.start.line][:1].isspace()
        if finding.code == _NO_MODULE and (module := _MODULE.search(finding.message)):
            # ty cannot read a compiled module, nor follow an import hook.
            is_there = module[1] in self._importable or normalize(module[1]) in self._packages
            return not (is_there or is_conditional or self._makes_modules)
        if member := _NO_MEMBER.match(finding.message):
            # Libraries make members as they load, and cells may add some.
            is_set = re.search(rf"""\.{member[2]}\s*=[^=]|["']{member[2]}["']""", self._code)
            return not (member[1] in self._installed or is_set or is_conditional)
        # In a function, a name that is defined twice stands for the union of both.
        return finding.code in _WRONG_CALLS and "union" not in finding.message.lower()


def _module_names(folders: Iterable[Path | str]) -> set[str]:
    return {name.partition(".")[0] for folder in folders for name in files.names_in(folder)}
