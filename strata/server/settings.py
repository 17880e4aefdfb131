"""The server's settings: `STRATA_*` variables, else `[tool.strata]` in pyproject.toml."""

from __future__ import annotations

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from strata.cache.store import DEFAULT_CAP_BYTES
from strata.named.location import StoreLocation
from strata.notebook import decoding
from strata.notebook.toml_text import parse_toml
from strata.system import is_loopback, memory_bytes


def _as_list(value: object) -> object:
    """A list may be written as JSON or with commas."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _as_prefix(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


GOOGLE_ISSUER = "https://accounts.google.com"
Names = Annotated[list[str], NoDecode, BeforeValidator(_as_list)]
Ports = Annotated[list[Annotated[int, Field(ge=1, le=65535)]], NoDecode, BeforeValidator(_as_list)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
LogLevel = Annotated[
    Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"],
    BeforeValidator(lambda level: str(level).upper()),
]


class Settings(BaseSettings):
    """The server's settings. docs/settings.md describes each one."""

    model_config = SettingsConfigDict(
        env_prefix="STRATA_",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
    )

    host: str = "127.0.0.1"
    port: int = Field(default=8765, ge=0, le=65535)
    allow_remote_clients_in_personal: bool = False
    allowed_hosts: Names = []
    cors_allow_origins: Names = []
    embed_frame_ancestors: Names = []
    public_base_path: Annotated[str, AfterValidator(_as_prefix)] = ""

    deployment_mode: Literal["personal", "service"] = "personal"
    auth_mode: Literal["none", "trusted_proxy", "api_key", "oidc"] = "none"
    token: Annotated[SecretStr, Field(min_length=16)] | None = None
    proxy_token: SecretStr | None = None
    proxy_token_header: str = "X-Strata-Proxy-Token"
    principal_header: str = "X-Strata-Principal"
    scopes_header: str = "X-Strata-Scopes"
    tenant_header: str = "X-Tenant-ID"
    multi_tenant_enabled: bool = False
    tenants_trust_each_other: bool = False
    tenant_memory_mb: int = Field(default_factory=lambda: memory_bytes() * 3 // 4 >> 20, ge=0)
    tenant_processes: int = Field(default=2000, ge=0)
    tenant_disk_mb: int = Field(default=100 * 1024, ge=0)
    require_tenant_header: bool = False
    personal_mode_user_header: str | None = None
    artifact_dir: Folder | None = None
    oidc_issuer: str = ""
    oidc_client_id: str = ""
    oidc_client_secret: SecretStr | None = None
    oidc_request_scopes: Names = ["openid", "email", "profile"]
    oidc_principal_claim: str = "email"
    oidc_tenant_claim: str = "tenant"
    oidc_scopes_claim: str = "strata_scopes"
    oidc_default_scopes: Names = []
    oidc_required_claims: Names = []

    rate_limit_enabled: bool = True
    rate_limit_client_rps: float = Field(default=100, gt=0)
    rate_limit_client_burst: float = Field(default=20, ge=1)

    notebook_storage_dir: Folder = Path("~/.strata/notebooks")
    notebook_python_versions: Names = []
    notebook_warm_pool_size: int = Field(default=2, ge=0)
    notebook_session_ttl_seconds: Annotated[Seconds, Field(gt=0)] = 14400
    notebook_max_sessions: int = Field(default=50, ge=1)
    notebook_session_min_available_mb: int | None = Field(default=None, ge=0)
    notebook_cell_lock_seconds: Seconds = 5
    notebook_grace_seconds: Seconds = 60
    notebook_finish_abandoned_runs: bool = False
    notebook_store_cap_mb: int = Field(default=DEFAULT_CAP_BYTES // 2**20, gt=0)
    notebook_store_min_free_mb: int | None = Field(default=None, ge=0)
    notebook_keep_superseded_versions: int | None = Field(default=None, ge=0)
    notebook_harness_user: str | None = None
    notebook_harness_env_allowlist: Names = []
    notebook_local_ports: Ports = []
    notebook_workers_editable: bool = True
    notebook_workers_panel: Literal["shown", "hidden"] = "shown"
    notebook_worker_allowlist: Names = []
    notebook_worker_store: str | None = None
    notebook_shared_cache: str | None = None
    notebook_shared_cache_mode: Literal["read", "write"] = "write"
    notebook_results_store: str | None = None

    # The key and the base URL are variables only: the nearest pyproject.toml may be a notebook's.
    ai_model: str = ""
    ai_max_output_tokens: int = Field(default=4096, gt=0)
    ai_timeout_seconds: Annotated[Seconds, Field(gt=0)] = 60

    mcp_enabled: bool = False

    log_level: LogLevel = "INFO"
    log_format: Literal["auto", "json", "text"] = "auto"

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, _project_table())

    @property
    def is_service(self) -> bool:
        return self.deployment_mode == "service"

    @property
    def separates_tenants(self) -> bool:
        return self.multi_tenant_enabled and not self.tenants_trust_each_other

    @property
    def takes_keys(self) -> bool:
        return self.auth_mode in ("api_key", "oidc")

    def named_results(self, tenant: str) -> StoreLocation:
        shared = self.notebook_shared_cache, self.notebook_shared_cache_mode
        return StoreLocation.choose(self.notebook_results_store, *shared, tenant)

    @model_validator(mode="after")
    def _refuse_unsafe_combinations(self) -> Self:
        if self.is_service:
            self._check_service()
        elif self.auth_mode != "none" or self.multi_tenant_enabled:
            raise ValueError("authentication and tenants need STRATA_DEPLOYMENT_MODE=service")
        elif not is_loopback(self.host) and not self.allow_remote_clients_in_personal:
            raise ValueError(
                f"a personal server speaks plain HTTP and has one token, so it will not listen on "
                f"{self.host}; use service mode, or STRATA_ALLOW_REMOTE_CLIENTS_IN_PERSONAL=true"
            )
        return self

    def _check_service(self) -> None:
        if self.auth_mode == "none":
            raise ValueError("service mode needs STRATA_AUTH_MODE=trusted_proxy, api_key or oidc")
        if self.auth_mode == "trusted_proxy" and not self.proxy_token:
            raise ValueError("STRATA_AUTH_MODE=trusted_proxy needs STRATA_PROXY_TOKEN")
        if self.takes_keys and not self.artifact_dir:
            raise ValueError(f"STRATA_AUTH_MODE={self.auth_mode} needs STRATA_ARTIFACT_DIR")
        if self.auth_mode == "oidc" and not (self.oidc_issuer and self.oidc_client_id):
            raise ValueError(
                "STRATA_AUTH_MODE=oidc needs STRATA_OIDC_ISSUER and STRATA_OIDC_CLIENT_ID"
            )
        if self.auth_mode == "oidc" and not is_secure_url(self.oidc_issuer):
            raise ValueError("STRATA_OIDC_ISSUER must begin with https://")
        if not all(all(each.partition("=")) for each in self.oidc_required_claims):
            raise ValueError("STRATA_OIDC_REQUIRED_CLAIMS takes NAME=VALUE, such as hd=example.com")
        is_open = self.oidc_default_scopes and not self.oidc_required_claims
        if is_open and self.oidc_issuer.rstrip("/") == GOOGLE_ISSUER:
            raise ValueError(
                "STRATA_OIDC_DEFAULT_SCOPES could let in anyone with a Google account; "
                "name your domain, as in STRATA_OIDC_REQUIRED_CLAIMS=hd=example.com"
            )
        if self.auth_mode == "oidc" and not find_spec("authlib"):
            raise ValueError("STRATA_AUTH_MODE=oidc needs Strata's `oidc` extra")
        if self.artifact_dir and self.artifact_dir.is_relative_to(self.notebook_storage_dir):
            raise ValueError(
                "STRATA_ARTIFACT_DIR must be outside the notebooks' folder, which cells can read"
            )
        results = self.named_results("")
        if (
            self.multi_tenant_enabled
            and results.is_folder
            and Path(results.url).resolve().is_relative_to(self.notebook_storage_dir)
        ):
            raise ValueError(
                f"named results would be in {results.url}, inside the notebooks' folder, where "
                "a tenant could reach the others'. Set STRATA_NOTEBOOK_RESULTS_STORE outside it"
            )


def _project_table() -> dict[str, Any]:
    """`[tool.strata]` of the nearest pyproject.toml. Raises `NotebookError` with the line."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            text = decoding.decode(path.read_bytes(), path)
            # A notebook's own half-edited project file must not stop the server.
            match parse_toml(text, path) if "strata" in text else {}:
                case {"tool": {"strata": dict(table)}}:
                    return table
            break
    return {}


def is_secure_url(url: str) -> bool:
    """Whether what is sent there is encrypted, or stays on this machine."""
    parts = urlsplit(url)
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))
