"""Signing in to a service's web UI with a key, and through an OpenID provider on loopback."""

import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from strata.server.apikeys import KeyStore
from tests.support.server import EXECUTE, READ, WRITE, free_port


def enter_key(tab, key):
    tab.forgive("401|403")
    tab.page.get_by_label("API key").fill(key)
    tab.keys.press("Enter")


def test_a_key_signs_in_and_a_read_only_one_can_look(new_tab, start_server, tmp_path):
    keys = KeyStore(tmp_path)
    server = start_server(
        STRATA_DEPLOYMENT_MODE="service", STRATA_AUTH_MODE="api_key", STRATA_ARTIFACT_DIR=tmp_path
    )
    path = server.write({"a": "print(6 * 7)"})
    writer, reader = new_tab(server), new_tab(server)
    for tab in (writer, reader):
        tab.page.goto(f"{server.url}/#/notebook?path={path}")
    enter_key(writer, "wrong")
    expect(writer.page.get_by_role("alert")).to_contain_text("not a valid key")
    enter_key(writer, keys.create("ann", scopes=[READ, WRITE, EXECUTE]))
    writer.run("a")
    enter_key(reader, keys.create("bob", scopes=[READ]))
    expect(reader.page.get_by_text("Read only")).to_be_visible()
    expect(reader.cell("a")).to_contain_text("print(6 * 7)")
    expect(reader.outputs("a")).to_have_text("42")
    reader.await_status("a", "ready")
    expect(reader.outputs("a")).to_have_css("padding-left", "16px")
    expect(reader.outputs("a")).to_have_css("border-top-width", "1px")
    reader.page.get_by_role("link", name="All notebooks").click()
    expect(reader.button("Sign out")).to_be_visible()
    expect(reader.button("New notebook")).to_have_count(0)
    reader.button("Sign out").click()
    expect(reader.page.get_by_label("API key")).to_be_visible()


@pytest.mark.libraries
def test_openid_connect(new_tab, start_server, tmp_path):
    issuer = f"http://127.0.0.1:{(port := free_port())}"
    server = start_server(
        STRATA_DEPLOYMENT_MODE="service",
        STRATA_AUTH_MODE="oidc",
        STRATA_MULTI_TENANT_ENABLED="true",
        STRATA_ARTIFACT_DIR=tmp_path / "keys",
        STRATA_OIDC_ISSUER=issuer,
        STRATA_OIDC_CLIENT_ID="strata",
        STRATA_OIDC_CLIENT_SECRET="dummy-secret",
    )
    path, callback = server.write({"a": "x = 1"}, under="acme"), "/v1/auth/oidc/callback"
    folder = shutil.copytree(Path(__file__).parents[1] / "support/oidc", tmp_path / "provider")
    subprocess.run(["npm", "install", "--silent"], cwd=folder, check=True)
    command = ["node", "provider.js", str(port), server.url + callback]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as provider:
        try:
            assert "listening\n" in provider.stdout
            shown = {"ann": "x = 1", "stranger": "has no scopes", "unverified": "not verified"}
            for account, text in shown.items():
                httpx.get(f"{issuer}/login-as/{account}", trust_env=False)
                tab = new_tab(server)
                tab.forgive("401|403")
                tab.page.goto(f"{server.url}/#/notebook?path={path}")
                tab.page.get_by_role("link", name="Sign in with your organisation").click()
                expect(tab.page.locator("body")).to_contain_text(text)
            tab.page.get_by_role("link", name="Try again").click()
            expect(tab.page.get_by_role("link", name="Sign in with your")).to_be_visible()
            assert "/#/notebook?path=" in tab.page.url
            forged = httpx.get(f"{server.url}{callback}?code=a&state=b", trust_env=False)
            assert forged.status_code == 400
        finally:
            provider.terminate()
