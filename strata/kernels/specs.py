"""The kernelspecs on this machine, read without importing jupyter_client, which is slow."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from strata.notebook.secrets import Confidential

_NAME = re.compile(r"[a-z0-9._-]+")


class InstalledKernelspec(Confidential, frozen=True):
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
    """As in Jupyter, names have no case and the first folder on its path wins."""
    from jupyter_core.paths import jupyter_path

    found: dict[str, Path] = {}
    for parent in jupyter_path("kernels"):
        with suppress(OSError):
            for entry in sorted(os.listdir(parent)):
                is_spec = os.path.isfile(os.path.join(parent, entry, "kernel.json"))
                if is_spec and _NAME.fullmatch(entry.lower()):
                    found.setdefault(entry.lower(), Path(parent, entry).absolute())
    return found


def _read(name: str, folder: Path) -> InstalledKernelspec:
    path = folder / "kernel.json"
    try:
        fields = json.loads(path.read_bytes())
        argv, env = fields["argv"], dict(fields.get("env") or {})
        if not (isinstance(argv, list) and argv):
            raise ValueError("argv must be a list that names a program")
        if not all(isinstance(word, str) for word in (*argv, *env.values())):
            raise ValueError("argv and env must hold only strings")
        provisioner = fields.get("metadata", {}).get("kernel_provisioner", {})
        launcher = provisioner.get("provisioner_name", "local-provisioner")
    except KeyError:
        return InstalledKernelspec(name, folder, name, problem=f"{path} has no argv")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        return InstalledKernelspec(name, folder, name, problem=f"{path} cannot be read: {error}")
    problem = None
    if launcher != "local-provisioner":
        problem = f"it needs the provisioner {launcher}; reach it through a gateway worker"
    shown, language = str(fields.get("display_name") or name), str(fields.get("language") or "")
    by_message = str(fields.get("interrupt_mode")).lower() == "message"
    return InstalledKernelspec(
        name, folder, shown, language.lower(), tuple(argv), env, by_message, problem
    )
