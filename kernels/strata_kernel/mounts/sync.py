"""The process that syncs mounts with their buckets. Each job and reply is a line of JSON.

It runs in the server's Python, which has the cloud libraries, but with a kernel's sandbox and
variables. So it can reach nothing that the notebook's cells could not.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from strata_kernel import system
from strata_kernel.common.extras import install_advice
from strata_kernel.common.variables import UnsetVariable, fill_in_variables, redact
from strata_kernel.mounts.mirror import BucketMirror, MirrorError, s3_filesystem

_PACKAGES = {"s3": ("s3fs", "s3"), "gcs": ("gcsfs", "gcs"), "abfs": ("adlfs", "azure")}
_PROTOCOLS = {"gs": "gcs", "az": "abfs", "azure": "abfs"}
_REPORT_EVERY_SECONDS = 0.1
_NOT_SECRET = ("endpoint_url", "profile", "region_name", "account_name", "project")

_locks: dict[str, TextIO] = {}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Keep what libraries print out of the replies.
    for job in map(json.loads, sys.stdin):
        if job["action"] != "release":
            print(json.dumps(_run_job(job, replies)), file=replies)
        if not job.get("hold") and (lock := _locks.pop(job["root"], None)):
            lock.close()


def _lock(root: str) -> None:
    """Wait for other runs of the notebook. A writable mirror stays locked until it is released."""
    if root not in _locks:
        home = Path(root).parent.parent
        home.mkdir(parents=True, exist_ok=True)
        _locks[root] = open(home / "lock", "w")  # noqa: SIM115
        system.lock_exclusively(_locks[root])


def _run_job(job: dict[str, Any], replies: TextIO) -> dict[str, Any]:
    scheme, _, prefix = job["uri"].partition("://")
    protocol = _PROTOCOLS.get(scheme.lower(), scheme.lower())
    reported = 0.0

    def progress(*counts: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_EVERY_SECONDS:
            reported = time.monotonic()
            print(json.dumps({"progress": counts}), file=replies)

    options: dict[str, Any] = {}
    try:
        options = fill_in_variables(job["options"])
        if protocol not in _PACKAGES:
            raise MirrorError("a uri starts with file://, s3://, gs:// or az://")
        _lock(job["root"])
        mirror = BucketMirror(_filesystem(protocol, options), prefix, Path(job["root"]), progress)
        if job["action"] == "check":
            return {"same": mirror.is_current()}
        if job["action"] == "upload":
            mirror.upload()
            return {}
        return {"skipped": mirror.fetch(job["pinned"])[:5]}
    except UnsetVariable as unset:
        return {"error": f"its options need {unset}"}
    except MirrorError as error:
        return {"error": f"{error}."}
    except ImportError:
        package, extra = _PACKAGES[protocol]
        return {"error": f"{package} is not installed. {install_advice(package, extra)}"}
    except Exception as error:
        cause = f"{str(error).strip().rstrip('.')} ({type(error).__name__}). {_advice(error)}"
        return {"error": redact(cause, _secrets(options))}


def _filesystem(protocol: str, options: dict[str, Any]) -> Any:
    import fsspec

    return s3_filesystem(**options) if protocol == "s3" else fsspec.filesystem(protocol, **options)


def _advice(error: Exception) -> str:
    if isinstance(error, PermissionError) or "credential" in repr(error).lower():
        return "Check its credentials, or set anon = true in its options if it is public."
    if isinstance(error, FileNotFoundError):
        return "Check the name of the bucket in its uri."
    return "Check its uri and options, and the network."


def _secrets(value: Any, key: str = "") -> list[str]:
    if isinstance(value, dict):
        return [secret for name, item in value.items() for secret in _secrets(item, name)]
    return [value] if isinstance(value, str) and key not in _NOT_SECRET else []


if __name__ == "__main__":
    main()
