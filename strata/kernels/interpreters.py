"""The Python behind an ipykernel kernelspec. Strata starts its own kernel in that."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from string import Template

from strata.environments.environment import Environment, describe, own_environment
from strata.environments.pythons import OLDEST
from strata.kernels.specs import InstalledKernelspec
from strata.notebook.secrets import Confidential

_PROBE_SECONDS = 20
_MARK = "strata-probe:"
_PROBE = f"""
import json, os, site, sys
user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
print("\\n{_MARK}" + json.dumps([
    sys.executable, os.stat(sys.executable)[1:3], sys.version_info[:3],
    sys.implementation.cache_tag + sys.abiflags, user + site.getsitepackages(),
    [sys.prefix, sys.base_prefix], dict(os.environ),
]))
"""
_LAUNCHERS = ("ipykernel_launcher", "ipykernel")
# Jupyter replaces these with the Python that it is running in.
_GENERIC_PYTHONS = ("python", "python3", "python{}.{}".format(*sys.version_info))
_INCIDENTAL = frozenset({"_", "PWD", "OLDPWD", "SHLVL", "LC_CTYPE"})  # Set by any shell or Python.


class Interpreter(Confidential, frozen=True):
    """The Python that a kernelspec runs, as it describes itself."""

    python: Path
    version: str
    abi: str
    site_folders: tuple[str, ...]
    prefixes: tuple[Path, ...]
    variables: Mapping[str, str]  # From the spec, and from any wrapper in it.

    def environment(self) -> Environment:
        """Its environment, with the packages that are installed now."""
        if self.prefixes[0] == Path(sys.prefix):
            return own_environment()
        return describe(self.python, self.version, self.abi, self.site_folders)


_probed: dict[str, tuple[object, Interpreter | None]] = {}


def is_own_python(spec: InstalledKernelspec) -> bool:
    """Whether this is the spec that ipykernel ships, which names no environment."""
    return bool(command := _command(spec)) and command[0] in _GENERIC_PYTHONS and not spec.env


def interpreter_of(spec: InstalledKernelspec) -> Interpreter | None:
    """None unless the spec runs ipykernel in a Python on this machine that is new enough for us.

    Probing starts a process, so the answer is kept until the spec or its program changes.
    """
    if not (command := _command(spec)):
        return None
    if command[0] in _GENERIC_PYTHONS:
        command[0] = sys.executable
    key = repr((command, spec.env))
    signature, interpreter = _probed.get(key, (..., None))
    if signature != _signature(command, interpreter):
        interpreter = _probe(command, spec.env)
        _probed[key] = _signature(command, interpreter), interpreter
    return interpreter


def _command(spec: InstalledKernelspec) -> list[str]:
    """What comes before `-m ipykernel`: an interpreter, perhaps behind `conda run` or the like."""
    for index, word in enumerate(spec.argv[2:], 2):
        if word in _LAUNCHERS and spec.argv[index - 1] == "-m":
            command = [
                each.replace("{resource_dir}", str(spec.folder)).replace("{prefix}", sys.prefix)
                for each in spec.argv[: index - 1]
            ]
            return [] if any("{connection_file}" in word for word in command) else command
    return []


def _signature(command: list[str], interpreter: Interpreter | None) -> object:
    """A value that changes when the command's program, or the Python behind it, is replaced."""
    programs = [shutil.which(command[0]) or ""]
    if interpreter:
        programs.append(str(interpreter.python))
    try:
        return [(os.stat(each).st_ino, os.lstat(each).st_mtime_ns) for each in programs]
    except OSError:
        return None


def _probe(command: list[str], env: Mapping[str, str]) -> Interpreter | None:
    inherited = dict(os.environ)
    own = {name: Template(value).safe_substitute(inherited) for name, value in env.items()}
    try:
        done = subprocess.run(
            [*command, "-c", _PROBE],
            env=inherited | own,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
        line = done.stdout.rpartition(_MARK.encode())[2].partition(b"\n")[0]
        python, file, version, abi, folders, prefixes, variables = json.loads(line)
        if list(os.stat(python)[1:3]) != file or tuple(version) < OLDEST:
            return None  # A container or another machine may have the same path.
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired):
        return None
    for name, value in variables.items():
        if inherited.get(name) != value and name not in _INCIDENTAL:
            own[name] = value
    number = ".".join(map(str, version))
    return Interpreter(Path(python), number, abi, tuple(folders), tuple(map(Path, prefixes)), own)
