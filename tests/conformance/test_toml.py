"""What the server reads from notebook.toml and what it writes back."""

import pytest

from tests.support.server import LONG_AGO, by_id, read_toml

MASK = "__strata_masked__"
NO_DRIVER = {"typo": {"drivr": "sqlite", "path": "precious.db"}}


def test_defaults_and_hand_picked_cells(notebook):
    nb = notebook(
        {
            "top-orders": {"source": "x = 1", "order": 2.5, "file": "any_name.py"},
            "seed": {"source": "# Notes", "order": 1, "language": "markdown"},
        }
    )
    assert nb.opened["name"] == "Untitled Notebook"
    assert [(cell["id"], cell["language"], cell["source"]) for cell in nb.opened["cells"]] == [
        ("seed", "markdown", "# Notes"),
        ("top-orders", "python", "x = 1"),
    ]
    between = nb.post("/cells", after_cell_id="seed")["id"]
    order = {cell["id"]: cell["order"] for cell in nb.toml["cells"]}
    assert 1 == order["seed"] < order[between] < order["top-orders"] == 2.5


def test_structural_edits_bump_updated_at_but_not_created_at(notebook):
    nb = notebook({"a": ""})
    stamps = [LONG_AGO]
    for edit in (lambda: nb.post("/cells"), lambda: nb.put("/timeout", timeout=45)):
        edit()
        stamps.append(nb.toml["updated_at"])
    assert stamps[0] < stamps[1] <= stamps[2]
    assert (nb.toml["created_at"], nb.toml["notebook_id"]) == (LONG_AGO, nb.opened["id"])


def test_runs_write_runtime_state_and_never_notebook_toml(notebook):
    nb = notebook({"good": "print('hello')\n1 + 1", "bad": "1 / 0"})
    before = nb.toml_text
    nb.run("good")
    nb.execute("bad")
    nb.reopen()
    assert nb.toml_text == before
    assert nb.toml["updated_at"] == LONG_AGO
    assert (nb.path / ".strata" / "runtime.json").is_file()


def test_secrets_are_blanked_on_disk_masked_on_the_wire_and_reach_cells(notebook):
    names = ("API_KEY", "MY_SECRET", "TOKEN_A", "DB_PASSWORD", "CREDENTIALS")
    nb = notebook({"a": "import os\nprint(len(os.environ['API_KEY']))"})
    saved = nb.put("/env", env=dict.fromkeys(names, "hunter2") | {"STAGE": "dev"})
    assert nb.toml["env"] == dict.fromkeys(names, "") | {"STAGE": "dev"}
    assert saved["env"] == dict.fromkeys(names, MASK) | {"STAGE": "dev"}
    assert "hunter2" not in str(saved) + str(nb.connect().sync())
    assert nb.run("a")["stdout"] == "7\n"


def test_an_env_of_only_secrets_and_blanks_is_left_out(notebook):
    nb = notebook(env={"STAGE": "dev"})
    nb.put("/env", env={"API_KEY": "hunter2", "EMPTY": ""})
    assert "env" not in nb.toml
    before = nb.toml_text
    nb.put("/env", env={"API_KEY": "another", "EMPTY": ""})
    assert nb.toml_text == before


def test_a_blanked_secret_is_read_from_the_servers_environment(notebook):
    source = "import os\nprint(os.environ['SERVER_SIDE_TOKEN'])"
    nb = notebook({"a": source}, env={"SERVER_SIDE_TOKEN": "", "STAGE": "dev"})
    assert nb.run("a")["stdout"] == "from-the-server\n"


@pytest.mark.reference_differs
def test_opening_does_not_rewrite_notebook_toml(server):
    path = server.write(env={"API_KEY": ""})
    before = read_toml(path)
    server.open(path).close()
    assert read_toml(path) == before


@pytest.mark.reference_differs
def test_a_save_blanks_cell_secrets_and_drops_unknown_secret_manager_keys(server, notebook):
    routing = {"provider": "infisical", "base_url": server.url}
    cells = {"a": {"source": "", "env": {"API_KEY": "hunter2", "STAGE": "dev"}}}
    nb = notebook(cells, secret_manager=routing | {"token": "hunter2"})
    nb.put("/timeout", timeout=45)
    saved = (nb.toml["cells"][0]["env"], nb.toml["secret_manager"])
    assert saved == ({"API_KEY": "", "STAGE": "dev"}, routing)


def test_unknown_keys_and_external_edits_survive_saves(notebook):
    extras = {"lab": {"flags": [1, 2]}, "ai": {"model": "m", "approval_timeout_seconds": 30.0}}
    nb = notebook({"a": ""}, **extras)
    (nb.path / "notebook.toml").write_text('added_while_open = "yes"\n' + nb.toml_text)
    nb.post("/cells")
    nb.put("/env", env={"STAGE": "dev"})
    nb.put("/name", name="Renamed")
    assert nb.toml.items() >= (extras | {"added_while_open": "yes", "name": "Renamed"}).items()


def test_a_malformed_connection_is_reported_and_never_lost(notebook):
    nb = notebook(connections=NO_DRIVER)
    nb.put("/timeout", timeout=45)
    assert "precious.db" in nb.toml_text
    for state in (nb.opened, nb.reopen().opened):
        (malformed,) = state["malformed_connections"]
        assert (malformed["name"], malformed["body"]) == ("typo", NO_DRIVER["typo"])
        assert malformed["error"]
        assert state["connections"] == []


@pytest.mark.reference_differs
def test_a_malformed_connection_is_saved_under_its_own_heading(notebook):
    nb = notebook(connections=NO_DRIVER)
    nb.put("/timeout", timeout=45)
    assert "precious.db" in str(nb.toml.get("malformed_connection"))


@pytest.mark.reference_differs
def test_a_malformed_worker_is_saved_under_its_own_heading(notebook):
    nb = notebook(workers=[{"name": "bad name!", "runtime_id": "precious"}, {"name": "fine"}])
    assert [worker["name"] for worker in nb.opened["workers"]] == ["fine"]
    nb.put("/timeout", timeout=45)
    assert "precious" in str(nb.toml.get("malformed_worker"))


@pytest.mark.reference_differs
def test_a_worker_may_use_the_http_transport(server, notebook):
    nb = notebook()
    config = {"url": f"{server.url}/v1/execute", "transport": "http", "token_env": "WORKER_TOKEN"}
    nb.put("/workers", workers=[{"name": "far", "backend": "executor", "config": config}])
    assert nb.toml["workers"][0]["config"] == config


def test_the_secret_manager_block_takes_only_its_routing_keys(server, nb):
    routing = {"provider": "infisical", "environment": "prod", "base_url": server.url}
    nb.put("/secret-manager/config", token="hunter2", **routing)
    assert nb.toml["secret_manager"] == routing
    nb.put("/secret-manager/config")
    assert "secret_manager" not in nb.toml


def test_invalid_mounts_and_workers_are_refused(nb, tmp_path):
    before = nb.toml_text
    for route, entry in (
        ("mounts", {"name": "not-an-identifier", "uri": tmp_path.as_uri()}),
        ("mounts", {"name": "data", "uri": tmp_path.as_uri(), "mode": "append"}),
        ("workers", {"name": "-leading-dash"}),
        ("workers", {"name": "w", "backend": "quantum"}),
    ):
        assert nb.request("PUT", f"/{route}", {route: [entry]}).status_code in (400, 422)
    assert nb.toml_text == before


@pytest.mark.reference_differs
def test_the_owner_is_stamped_on_create_and_kept(server):
    nb = server.create("owned", {"X-Test-User": "alice@example.com"})
    nb.put("/timeout", timeout=45)
    nb.close()
    assert nb.toml.get("owner") == "alice@example.com"


@pytest.mark.reference_differs
def test_the_cold_start_payload_carries_variant_selections_and_modes(notebook):
    cells = {"a": "# @variant model one\nx = 1", "b": "# @variant model two\nx = 2"}
    state = notebook(cells, variant_group=[{"group": "model", "active": "two"}]).opened
    assert by_id(state)["b"]["variant_active"]
    assert state.get("variant_active_selections") == {"model": "two"}
    assert state.get("variant_modes") == {"model": "switch"}
