import socket
from pathlib import Path

import pytest

from strata.server.main import main
from strata.server.settings import Settings


def test_a_variable_beats_the_nearest_pyproject(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.strata]\nport = 9001\nnotebook_max_sessions = 7\nallowed_hosts = ["a"]\nnew = 1\n'
    )
    (tmp_path / "deep" / "er").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "deep" / "er")
    monkeypatch.setenv("STRATA_PORT", "9002")
    settings = Settings()
    assert (settings.port, settings.notebook_max_sessions) == (9002, 7)
    assert settings.allowed_hosts == ["a"]


def test_a_pyproject_with_a_byte_order_mark_is_read(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_bytes(b"\xef\xbb\xbf[tool.strata]\r\nport = 9001\r\n")
    monkeypatch.chdir(tmp_path)
    assert Settings().port == 9001


@pytest.mark.parametrize("text", ["3.13, 3.12", '["3.13", "3.12"]'])
def test_a_list_is_json_or_comma_separated(monkeypatch, text):
    monkeypatch.setenv("STRATA_NOTEBOOK_PYTHON_VERSIONS", text)
    assert Settings().notebook_python_versions == ["3.13", "3.12"]


def test_the_default_storage_is_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Settings().notebook_storage_dir == tmp_path / ".strata" / "notebooks"


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"HOST": "0.0.0.0"}, "ALLOW_REMOTE_CLIENTS_IN_PERSONAL"),
        ({"AUTH_MODE": "api_key"}, "DEPLOYMENT_MODE=service"),
        ({"MULTI_TENANT_ENABLED": "true"}, "DEPLOYMENT_MODE=service"),
        ({"DEPLOYMENT_MODE": "service"}, "STRATA_AUTH_MODE"),
        ({"DEPLOYMENT_MODE": "service", "AUTH_MODE": "trusted_proxy"}, "STRATA_PROXY_TOKEN"),
        ({"DEPLOYMENT_MODE": "service", "AUTH_MODE": "api_key"}, "STRATA_ARTIFACT_DIR"),
        ({"PORT": "eighty"}, "STRATA_PORT"),
        ({"CORS_ALLOW_ORIGINS": "[broken"}, "STRATA_CORS_ALLOW_ORIGINS"),
    ],
)
def test_unsafe_or_malformed_settings_are_refused(monkeypatch, capsys, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(f"STRATA_{name}", value)
    monkeypatch.setattr("strata.server.main.run", lambda _: pytest.fail("it started"))
    assert main([]) == 2
    assert advice in capsys.readouterr().err


def test_a_port_in_use_gets_one_clear_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("strata.server.main.configure_logging", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["--notebook-dir", str(tmp_path), "--port", port]) == 2
    assert "--port" in capsys.readouterr().err


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in manual] == []
