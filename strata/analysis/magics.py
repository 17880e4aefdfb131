"""What IPython's magics and shell lines do with the notebook's variables."""

from __future__ import annotations

import ast
import re

from msgspec import Struct

from strata_kernel.common import strings

_RUN_CODE = frozenset({"time", "timeit", "prun", "memit", "capture", "debug", "pdb"})
_INSPECT = frozenset({"pinfo", "pinfo2", "pdoc", "pdef", "psource", "pfile", "pycat", "page"})
_CONFIGURE = frozenset(
    """config load_ext reload_ext unload_ext xmode precision autoreload aimport alias unalias
    alias_magic automagic autocall autoawait pprint doctest_mode colors gui pylab
    """.split()  # noqa: SIM905
)
_SET_STATE = frozenset({"cd", "pushd", "popd", "env", "set_env"})
_SHELL = frozenset(
    """system sx bash sh script perl ruby python python3 pypy writefile file ls cat cp mv rm mkdir
    rmdir more less man pip uv conda mamba micromamba""".split()  # noqa: SIM905
)
_PLAIN = frozenset(
    "html HTML latex markdown javascript js svg SVG lsmagic magic quickref pwd matplotlib".split()  # noqa: SIM905
)
_LOOK_AROUND = frozenset({"who", "whos", "who_ls", "psearch", "history", "hist", "tb"})
KNOWN = _RUN_CODE | _INSPECT | _CONFIGURE | _SET_STATE | _SHELL | _PLAIN | _LOOK_AROUND | {"run"}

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
        if self.name not in _RUN_CODE:
            return []
        return [self.body] if self.name == "capture" else [_OPTIONS.sub("", self.line), self.body]

    @property
    def binds_locally(self) -> bool:
        return self.name == "timeit"

    @property
    def mentions(self) -> set[str]:
        if self.name in _INSPECT or self.name == "config":
            return set(strings.IDENTIFIER.findall(self.line))
        return set() if self.name in _RUN_CODE else strings.expanded_in(self.line)

    @property
    def binds(self) -> list[str]:
        if self.name == "capture":
            return [word for word in self.line.split() if word.isidentifier()]
        return _SCRIPT_OUTPUT.findall(self.line) if self.body and self.name in _SHELL else []

    @property
    def sees_everything(self) -> bool:
        return self.name not in KNOWN or self.name in _LOOK_AROUND or self.name == "run"

    @property
    def binds_anything(self) -> bool:
        return self.name not in KNOWN or self.name in ("run", "pylab")

    @property
    def configures(self) -> bool:
        backend = self.line.strip() if self.name == "matplotlib" else "inline"
        return self.name in _CONFIGURE or backend not in ("inline", "")

    @property
    def sets_state(self) -> bool:
        return self.name in _SET_STATE

    @property
    def asks_the_process(self) -> bool:
        return self.name in ("pwd", "env")

    @property
    def paths(self) -> list[str]:
        if self.name not in _SHELL and self.name != "run":
            return []
        words = re.split(r"[\s<>|;'\"=]+", self.line if "file" in self.name else self.text)
        return [word for word in words if word and strings.looks_like_a_file(word)]

    @property
    def text(self) -> str:
        return f"{self.line}\n{self.body}"
