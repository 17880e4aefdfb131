"""Run by a notebook's interpreter after a sync, to write a stamp and a `pip` in its environment.

The server does not write these itself, as in service mode the folder and its links are a tenant's.
"""

import json
import os
import sys
import sysconfig

PIP = '''\
"""Stands in for pip, so that `%pip` and `!pip` act on this environment. Real pip overrides it."""

import os
import sys

if __name__ == "__main__":
    unknown_to_uv = ("-y", "--yes", "--user", "--no-input", "--no-warn-script-location")
    arguments = [argument for argument in sys.argv[1:] if argument not in unknown_to_uv]
    os.environ["UV_PYTHON"] = sys.executable
    os.environ["NO_COLOR"] = os.environ["UV_NO_PROGRESS"] = "1"
    os.execv({uv!r}, ["uv", "pip", *arguments])
'''
_PIP_COMMAND = '#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n'


def _write(path: str, text: str, mode: int = 0o644) -> None:
    draft = f"{path}.{os.getpid()}"
    with open(draft, "w", encoding="utf-8") as file:
        file.write(text)
    os.chmod(draft, mode)
    os.replace(draft, path)


def main(stamp: str, inputs: str, uv: str) -> None:
    version = ".".join(map(str, sys.version_info[:3]))
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.exit(f"error: Cells need Python 3.10 or later, and this project selects {version}.")
    _write(os.path.join(sysconfig.get_path("purelib"), "pip.py"), PIP.format(uv=uv))
    for name in ("pip", "pip3"):
        if not os.path.exists(command := os.path.join(sysconfig.get_path("scripts"), name)):
            _write(command, _PIP_COMMAND, 0o755)
    abi = f"{sys.implementation.cache_tag}{sys.abiflags}"
    stamp_content = {"inputs": inputs, "python_version": version, "abi": abi}
    _write(os.path.join(sys.prefix, stamp), json.dumps(stamp_content))


if __name__ == "__main__":
    main(*sys.argv[1:])
