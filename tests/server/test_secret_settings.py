"""Secrets that are typed into a notebook's settings."""

import json

from strata.notebook.secrets import MASK
from tests.support.folders import contents
from tests.support.server import read_toml

URL = "postgresql://me:hunter2-url@db/x"


def on_disk(notebook):
    return b"".join(contents(notebook.path).values()).decode(errors="replace")


async def test_variables_that_look_secret_or_are_marked_are_not_saved(serve, monkeypatch):
    monkeypatch.setenv("WEBHOOK", "from-the-server")
    source = "import os\nprint(*(os.getenv(n) for n in ('DATABASE_URL', 'DB_PASS', 'WEBHOOK')))"
    nb = await serve().notebook({"a": source})
    await nb.put("/env", env={"DATABASE_URL": URL, "DB_PASS": "hunter2-pass", "FIRST_PASS": "true"})
    env = (await nb.post("/env", name="WEBHOOK", value="hunter2-hook", secret=True))["env"]
    secrets = ["DATABASE_URL", "DB_PASS", "WEBHOOK"]
    assert env == dict.fromkeys(secrets, MASK) | {"FIRST_PASS": "true"}
    assert "hunter2" not in json.dumps(await nb.put("/env", env=env))
    assert (await nb.run("a"))["stdout"] == f"{URL} hunter2-pass hunter2-hook\n"
    nb = await nb.reopen()
    assert "hunter2" not in on_disk(nb) and read_toml(nb.path)["secret_env"] == secrets
    assert (await nb.run("a"))["stdout"] == "None None from-the-server\n"


async def test_a_saved_variable_is_marked_and_unmarked(serve):
    nb = await serve().notebook({"a": ""}, 'env = {HOOK = "hunter2-hook"}\n')
    saved = await nb.put("/env/HOOK", name="HOOK", value="hunter2-hook", secret=True)
    assert (saved["env"], saved["secret_env"]) == ({"HOOK": MASK}, ["HOOK"])
    await nb.put("/env/HOOK", name="HOOK", value="hunter2-next")
    assert "hunter2" not in on_disk(nb)
    unmark = {"name": "HOOK", "value": MASK, "secret": False}
    assert (await nb.request("PUT", "/env/HOOK", unmark)).status_code == 400
    await nb.put("/env/HOOK", **unmark | {"value": "public"})
    manifest = read_toml(nb.path)
    assert manifest["env"] == {"HOOK": "public"} and "secret_env" not in manifest


async def test_a_password_that_is_in_the_manifest_stays_until_it_is_marked(serve):
    source = "import os\nprint(os.environ['DATABASE_URL'])"
    nb = await serve().notebook({"a": source}, f'env = {{DATABASE_URL = "{URL}"}}\n')
    assert "secret_env" in nb.opened["diagnostics"][0]["message"]
    assert "hunter2" not in json.dumps(nb.opened)
    await nb.put("/env", env=nb.opened["env"] | {"STAGE": "dev"})
    assert read_toml(nb.path)["env"] == {"DATABASE_URL": URL, "STAGE": "dev"}
    await nb.put("/env/DATABASE_URL", name="DATABASE_URL", value=MASK, secret=True)
    assert "hunter2" not in on_disk(nb)
    assert (await nb.run("a"))["stdout"] == f"{URL}\n"


async def test_the_only_variable_keeps_its_name_when_the_session_closes(serve):
    nb = await serve().notebook({"a": ""}, 'env = {BY_HAND_KEY = ""}\n')
    await nb.put("/timeout", timeout=45)
    await nb.post("/env", name="API_KEY", value="hunter2")
    nb = await nb.reopen()
    assert nb.opened["env"] == {"BY_HAND_KEY": "", "API_KEY": ""}
    assert "env" not in read_toml(nb.path) and "hunter2" not in on_disk(nb)
    await nb.request("DELETE", "/env/API_KEY")
    assert (await nb.reopen()).opened["env"] == {"BY_HAND_KEY": ""}


async def test_passwords_in_connections_mounts_and_kernels_become_variables(serve):
    nb = await serve().notebook({"a": ""})
    shop = {"name": "shop", "driver": "postgresql", "sslkey": "me.key"}
    for password in ("hunter2-old", "hunter2%40new"):
        uri = f"postgresql://me:{password}@db/x"
        await nb.put("/connections", connections=[shop | {"uri": uri}])
    options = {"token": "anon", "secret": "hunter2-s3", "client_kwargs": {"pwd": "hunter2-in"}}
    await nb.post("/mounts", name="lake", uri="s3://b", options=options)
    signed = {"name": "signed", "uri": "az://c/p?sig=hunter2"}
    assert (await nb.request("POST", "/mounts", signed)).status_code == 400
    await nb.put("/kernel", kernel="http://127.0.0.1:1/api/kernels/k?token=hunter2-lab")
    manifest = read_toml(nb.path)
    assert manifest["connections"]["shop"] == {
        "driver": "postgresql",
        "sslkey": "me.key",
        "uri": "postgresql://me:${SHOP_PASSWORD}@db/x",
    }
    assert manifest["mounts"][0]["options"]["token"] == "anon"
    assert manifest["kernel"] == "http://127.0.0.1:1/api/kernels/k"
    assert nb.session.secrets.typed == {
        "SHOP_PASSWORD": "hunter2@new",
        "LAKE_SECRET": "hunter2-s3",
        "LAKE_PWD": "hunter2-in",
        "JUPYTER_TOKEN": "hunter2-lab",
    }
    assert "hunter2" not in on_disk(nb)
