"""A fingerprint of what is installed on a remote machine, or in the image of its kernels."""

from __future__ import annotations

import glob
import os
import platform
import sys
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from strata_kernel.common.disk import version_at
from strata_kernel.common.installed_code import InstalledCode, next_check_after
from strata_kernel.common.pieces import hash_pieces
from strata_kernel.common.records import digest

# The system's release, and the lists of packages of Debian, Alpine and Red Hat.
_SYSTEM_FILES = (
    "/etc/os-release",
    "/var/lib/dpkg/status",
    "/lib/apk/db/installed",
    "/var/lib/rpm/rpmdb.sqlite",
    "/var/lib/rpm/Packages",
)


def fingerprint() -> str:
    """It changes with the interpreter, its packages and their code, and the system's packages."""
    installed = []
    for folder in dict.fromkeys(sys.path):
        with suppress(OSError):
            installed.append(_packages_in(folder, os.stat(folder).st_mtime_ns).fingerprint())
    system = [_hash_of(path, version_at(path)) for path in _SYSTEM_FILES]
    conda = sorted(glob.glob("*.json", root_dir=os.path.join(sys.prefix, "conda-meta")))
    python = sys.version, sys.platform, platform.machine()
    return digest(python, list(filter(None, installed)), system, conda)


class _Packages:
    """The distributions in one folder, for as long as none comes or goes."""

    def __init__(self, folder: str) -> None:
        names = sorted(each for each in os.listdir(folder) if each.endswith("-info"))
        self._records = [(name, _direct_install_record(f"{folder}/{name}")) for name in names]
        self._code = [InstalledCode(f"{folder}/{name}", _read) for name in names]
        self._fingerprint, self._next_check, self._lock = "", 0.0, threading.Lock()

    def fingerprint(self) -> str:
        with self._lock:
            if self._code and (began := time.monotonic()) >= self._next_check:
                code = [each.fingerprint() for each in self._code]
                self._fingerprint = digest(self._records, code)
                self._next_check = next_check_after(began)
            return self._fingerprint


@lru_cache(maxsize=64)  # Called before every run.
def _packages_in(folder: str, _mtime: int) -> _Packages:
    return _Packages(folder)


@lru_cache(maxsize=16)
def _hash_of(path: str, _version: Hashable) -> str:
    return hash_pieces(iter([_read(path)]))


def _direct_install_record(metadata: str) -> bytes:
    """The file hashes of a package from a path or a URL, whose version says little of its code."""
    return _read(f"{metadata}/RECORD") if os.path.exists(f"{metadata}/direct_url.json") else b""


def _read(path: str) -> bytes:
    with suppress(OSError):
        return Path(path).read_bytes()
    return b""
