"""What a server needs to know of the Python that a relay starts its kernels in."""

from __future__ import annotations

import os
import platform
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from strata_kernel.common.records import digest


def describe_python() -> dict[str, str]:
    abi = f"{sys.implementation.cache_tag}{sys.abiflags}"
    return {"python_version": platform.python_version(), "abi": abi}


def packages_fingerprint() -> str:
    """Changes with the interpreter, and with any package that is installed for it."""
    installed = []
    for folder in dict.fromkeys(sys.path):
        with suppress(OSError):
            installed.append(_installed_in(folder, os.stat(folder).st_mtime_ns))
    return digest(sys.version, sys.platform, platform.machine(), list(filter(None, installed)))


@lru_cache(maxsize=64)  # This is asked before every run.
def _installed_in(folder: str, changed: int) -> str:
    names = sorted(each for each in os.listdir(folder) if each.endswith("-info"))
    return digest([(name, _contents(Path(folder, name))) for name in names]) if names else ""


def _contents(metadata: Path) -> bytes:
    """The version of a package from a path or a URL says little about its code."""
    with suppress(OSError):
        if os.path.exists(f"{metadata}/direct_url.json"):
            return (metadata / "RECORD").read_bytes()
    return b""
