"""The Jupyter kernelspecs on this machine, and the Python behind each of ipykernel's.

Strata starts its own kernel in that Python. jupyter_client is slow to import, so that is put off.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from strata.environments.interpreters import Interpreter, probe
from strata.notebook.secrets import Confidential

_NAME = re.compile(r"[a-z0-9._-]+")
_LAUNCHERS = ("ipykernel_launcher", "ipykernel")
# Jupyter replaces these with the Python that it is running in.
_GENERIC_PYTHONS = ("python", "python3", "python{}.{}".format(*sys.version_info))


class InstalledKernelspec(Confidential, frozen=True):
    """A `kernel.json` on this machine. Unlike jupyter_client's class, it can be compared."""

    name: str
    folder: Path
    display_name: str = ""
    language: str = ""  # In lower case.
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    interrupts_by_message: bool = False
    problem: str | None = None  # Why it cannot be started.


def kernelspecs() -> list[InstalledKernelspec]:
    return [_read(name, folder) for name, folder in sorted(_folders().items())]


def find(name: str) -> InstalledKernelspec | None:
    folder = _folders().get(name.lower())
    return _read(name.lower(), folder) if folder else None


def _folders() -> dict[str, Path]:
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_core.paths import jupyter_path

    found: dict[str, str] = {}
    for parent in jupyter_path("kernels"):  # One by one, so an unreadable folder hides no other.
        with suppress(OSError):
            manager = KernelSpecManager(kernel_dirs=[parent], ensure_native_kernel=False)
            found = manager.find_kernel_specs() | found
    return {name: Path(path).absolute() for name, path in found.items() if _NAME.fullmatch(name)}


def _read(name: str, folder: Path) -> InstalledKernelspec:
    """`get_kernel_spec` would refuse a BOM, and take an unknown provisioner for no kernel."""
    from jupyter_client.kernelspec import KernelSpec
    from traitlets import TraitError

    path = folder / "kernel.json"
    try:
        fields = json.loads(path.read_bytes())
        spec = KernelSpec(**{key: value for key, value in fields.items() if value is not None})
        if "argv" not in fields:
            return InstalledKernelspec(name, folder, name, problem=f"{path} has no argv")
        if not (spec.argv and isinstance(fields["argv"], list)):  # traitlets wraps a string.
            raise ValueError("argv must be a list that names a program")
        if not all(isinstance(word, str) for word in (*spec.argv, *spec.env.values())):
            raise ValueError("argv and env must hold only strings")
        settings = spec.metadata.get("kernel_provisioner", {})
        provisioner = settings.get("provisioner_name", "local-provisioner")
    except (OSError, ValueError, TypeError, AttributeError, TraitError) as error:
        return InstalledKernelspec(name, folder, name, problem=f"{path} cannot be read: {error}")
    problem = None
    if provisioner != "local-provisioner":
        problem = f"it needs the provisioner {provisioner}; reach it through a gateway worker"
    shown, language = spec.display_name or name, spec.language.lower()
    argv, by_message = tuple(spec.argv), spec.interrupt_mode == "message"
    return InstalledKernelspec(name, folder, shown, language, argv, spec.env, by_message, problem)


def is_own_python(spec: InstalledKernelspec) -> bool:
    """Whether this is the spec that ipykernel ships, which names no environment."""
    return bool(command := _command(spec)) and command[0] in _GENERIC_PYTHONS and not spec.env


def interpreter_of(spec: InstalledKernelspec) -> Interpreter | None:
    """None unless the spec runs ipykernel in a Python on this machine that is new enough."""
    if not (command := _command(spec)):
        return None
    if command[0] in _GENERIC_PYTHONS:
        command[0] = sys.executable
    return probe(command, spec.env)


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
