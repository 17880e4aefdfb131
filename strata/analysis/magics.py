"""What IPython's magics and shell lines do with the notebook's variables."""

from __future__ import annotations

import ast
import re

from msgspec import Struct

from strata_kernel.common import effects, strings
from strata_kernel.rules import magics as rules

_OPTIONS = re.compile(r"^(?:\s*(?:-[nrplsTDv]\s*\S+|--?[a-zA-Z][\w-]*)(?=\s|$))*\s*")
_SCRIPT_OUTPUT = re.compile(r"--(?:out|err|proc)[ =]+(\w+)")


class Magic(Struct, frozen=True):
    """One magic or shell line."""

    name: str
    line: str
    body: str = ""

    @classmethod
    def called_by(cls, call: ast.Call) -> Magic | None:
        """The magic that IPython has rewritten as this call, if it is one."""
        match call.func:
            case ast.Attribute(ast.Call(ast.Name("get_ipython")), method):
                texts = [a.value for a in call.args if isinstance(a, ast.Constant)]
                if texts and len(texts) == len(call.args) and all(type(t) is str for t in texts):
                    if method in ("system", "getoutput"):
                        return cls("system", str(texts[0]))
                    if method in ("run_line_magic", "run_cell_magic") and len(texts) in (2, 3):
                        return cls(*map(str, texts))
        return None

    @property
    def code(self) -> list[str]:
        """The IPython source that it runs in the notebook's namespace."""
        if self.name not in rules.RUN_CODE:
            return []
        return [self.body] if self.name == "capture" else [_OPTIONS.sub("", self.line), self.body]

    @property
    def binds_locally(self) -> bool:
        return self.name in rules.BIND_LOCALLY

    @property
    def mentions(self) -> set[str]:
        if self.name in rules.INSPECT:
            return set(strings.IDENTIFIER.findall(self.line))
        return set() if self.name in rules.RUN_CODE else strings.expanded_in(self.line)

    @property
    def binds(self) -> list[str]:
        if self.name == "capture":
            return [word for word in self.line.split() if word.isidentifier()]
        return _SCRIPT_OUTPUT.findall(self.line) if self.body and self.name in rules.SHELL else []

    @property
    def reads_anything(self) -> bool:
        return self._runs_unknown_code or self.name in rules.READ_ANYTHING

    @property
    def binds_anything(self) -> bool:
        return self._runs_unknown_code or self.name in rules.BIND_ANYTHING

    @property
    def _runs_unknown_code(self) -> bool:
        return self.name not in rules.KNOWN or self.name in rules.RUN_FILE

    @property
    def reads_process_state(self) -> bool:
        return self.name in rules.READ_PROCESS_STATE

    @property
    def effect(self) -> str | None:
        if rules.configures_ipython(self.name, self.line):
            return effects.MAGIC
        return effects.STATE_MAGIC if self.name in rules.SET_PROCESS_STATE else None

    @property
    def makes_folders(self) -> bool:
        return "mkdir" in f"{self.name} {self.line}".split()

    @property
    def paths(self) -> list[str]:
        if self.name not in rules.SHELL and self.name not in rules.RUN_FILE:
            return []
        # The body of `%%writefile` is the file's content, not a command.
        command = self.line if "file" in self.name else f"{self.line}\n{self.body}"
        words = re.split(r"[\s<>|;'\"=]+", command)
        return [word for word in words if word and strings.looks_like_a_file(word)]
