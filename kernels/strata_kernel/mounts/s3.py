"""s3fs, set up alike for mounts and for the server's own buckets."""

from __future__ import annotations

from typing import Any

# s3fs retries only broken connections and throttling, and botocore also server errors. Their
# counts multiply, so with the defaults a silent store would take many minutes to fail.
_S3FS_ATTEMPTS = 2
_CONFIG = {
    "retries": {"mode": "standard", "total_max_attempts": 3},
    "signature_version": "s3v4",  # Else URLs are signed in a way that newer buckets refuse.
}


def s3_filesystem(**options: Any) -> Any:
    """`options` and fsspec's own configuration beat our settings."""
    import fsspec

    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    options["config_kwargs"] = _CONFIG | configured | options.get("config_kwargs", {})
    system = fsspec.filesystem("s3", **options)
    system.retries = _S3FS_ATTEMPTS
    return system
