"""From a worker's entry in the manifest to where and how it may be reached."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from strata.backends.remote.options import Grant, RemoteOptions
from strata.notebook.models import WorkerSpec
from strata.notebook.secrets import Confidential
from strata_kernel.common.records import digest
from strata_kernel.process import KernelDied

EXECUTE = "/v1/execute"
TRANSPORTS = {"http": "http", "direct": "http"} | dict.fromkeys(
    ("signed", "manifest", "build"), "signed"
)
_DEFAULT_KERNELS = 4
_MOST_KERNELS = 256


class WorkerError(KernelDied):
    """A cell could not run on its worker, through no fault of its code."""

    def __init__(self, worker: str, problem: str, code: str) -> None:
        super().__init__(f"Worker {worker!r} {problem}")
        self.code = f"worker_{code}"


class Address(Confidential, frozen=True):
    name: str
    backend: str
    url: str  # With no route and no final slash.
    token: str | None
    signed_store: str | None
    kernel: str | None
    kernel_env: Mapping[str, str]
    working_dir: str | None
    max_kernels: int

    @property
    def headers(self) -> dict[str, str]:
        scheme = "token" if self.backend == "gateway" else "Bearer"
        return {"Authorization": f"{scheme} {self.token}"} if self.token else {}

    def error(self, problem: str, code: str) -> WorkerError:
        return WorkerError(self.name, problem, code)

    def other_python(self, theirs: str, ours: str) -> WorkerError:
        versions = f"runs Python {theirs}, and this notebook runs {ours}"
        return self.error(f"{versions}. Values cannot travel between the two.", "python_mismatch")


def identity(spec: WorkerSpec) -> str:
    """All in a worker's entry that can change a cell's result."""
    extra = spec.config.model_extra or {}
    chosen = [extra.get(key) for key in ("kernel", "env", "working_dir")]
    return digest(spec.name, spec.backend, _bare(spec.config.url or ""), spec.runtime_id, chosen)


def transport_of(spec: WorkerSpec) -> str:
    given = spec.config.transport or "http"
    return TRANSPORTS.get(given, given)


def is_allowed(spec: WorkerSpec, options: RemoteOptions) -> bool:
    is_free = spec.backend == "local" or options.grants is None
    return is_free or bool(_grants(_bare(spec.config.url or ""), options))


def permitted_url(spec: WorkerSpec, options: RemoteOptions) -> str:
    """Raises `WorkerError`."""
    url = _bare(spec.config.url or "")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or any(mark in url for mark in "?# "):
        raise _invalid(spec, "needs a config.url such as https://host:port.")
    if "@" in parts.netloc:
        raise _invalid(spec, "has a user name in its URL. Give it a token_env instead.")
    if not is_allowed(spec, options):
        problem = "is not in this server's STRATA_NOTEBOOK_WORKER_ALLOWLIST."
        raise WorkerError(spec.name, problem, "not_allowed")
    return url


def resolve(spec: WorkerSpec, options: RemoteOptions, variables: Mapping[str, str]) -> Address:
    """`variables` is where `token_env` is looked up without an allowlist. Raises `WorkerError`."""
    url, transport = permitted_url(spec, options), transport_of(spec)
    if transport not in TRANSPORTS:
        raise _invalid(spec, f"has the transport {transport!r}, which is neither http nor signed.")
    if transport == "signed" and not options.signed_store:
        raise _invalid(spec, "has the transport signed, which needs STRATA_NOTEBOOK_WORKER_STORE.")
    kernel_env = _setting(spec, "env", dict) or {}
    if kernel_env and options.grants is not None:  # It chooses a pod's user and image.
        raise WorkerError(spec.name, "has a config.env, which this server forbids.", "not_allowed")
    max_kernels = _setting(spec, "max_kernels", int)
    if max_kernels is not None and not 1 <= max_kernels <= _MOST_KERNELS:
        raise _invalid(spec, f"needs a config.max_kernels from 1 to {_MOST_KERNELS}.")
    return Address(
        spec.name,
        spec.backend,
        url,
        _token(spec, url, options, variables),
        options.signed_store if transport == "signed" else None,
        _setting(spec, "kernel", str),
        {name: str(value) for name, value in kernel_env.items()},
        _setting(spec, "working_dir", str),
        max_kernels or _DEFAULT_KERNELS,
    )


def _token(
    spec: WorkerSpec, url: str, options: RemoteOptions, variables: Mapping[str, str]
) -> str | None:
    name, token = spec.config.token_env, spec.config.token
    if name and options.grants is not None:
        granted = [grant for grant in _grants(url, options) if grant.token_env == name]
        if not granted:
            problem = f"may not be sent {name}: the server's allowlist does not pair the two."
            raise WorkerError(spec.name, problem, "not_allowed")
        token = granted[0].token
    elif name:
        token = variables.get(name) or token
    token = (token or "").strip()
    if name and not token:
        raise WorkerError(spec.name, f"needs a token, and {name} is not set.", "unauthorized")
    if not (token.isascii() and token.isprintable()):
        raise _invalid(spec, "has a token with characters that a header cannot hold.")
    return token or None


def _grants(url: str, options: RemoteOptions) -> list[Grant]:
    return [grant for grant in options.grants or () if _bare(grant.url) == url]


def _bare(url: str) -> str:
    return url.strip().rstrip("/").removesuffix(EXECUTE)


def _setting(spec: WorkerSpec, key: str, kind: type) -> Any:
    value = (spec.config.model_extra or {}).get(key)
    if value is not None and type(value) is not kind:
        word = {dict: "a table", int: "a whole number", str: "text"}[kind]
        raise _invalid(spec, f"has a config.{key} that is not {word}.")
    return value


def _invalid(spec: WorkerSpec, problem: str) -> WorkerError:
    return WorkerError(spec.name, problem, "misconfigured")
