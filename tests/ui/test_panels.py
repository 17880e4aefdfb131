from playwright.sync_api import expect

from tests.support.clouds import json_service
from tests.support.packages import make_environment, write_project, write_wheel
from tests.support.server import read_toml


def test_graph_variables_inspect_and_profile(notebook):
    tab = notebook({"a": "rate = 2", "b": "total = rate * 10", "c": "print(total)"})
    tab.run_all()

    graph = tab.panel("Graph")
    expect(graph.locator(".graph svg path")).to_have_count(2)
    graph.locator(".graph-node").nth(1).click()
    expect(tab.cell("b")).to_be_focused()
    expect(graph).to_contain_text("reads rate")

    tab.panel("Inspect").get_by_label("Expression").fill("rate + 40")
    tab.keys.press("Enter")
    expect(tab.page.get_by_role("log").locator(".console")).to_have_text("42")

    tab.button("rate", tab.panel("Variables")).click()
    expect(tab.cell("a")).to_be_focused()
    expect(tab.panel("Profile")).to_contain_text("0 of 3")


def test_a_choice_of_none_a_name_in_an_import_and_a_typed_expression_all_stay(notebook):
    controls = {"source": "kind = dropdown(['all', None])", "language": "widget"}
    tab = notebook({"w": controls, "a": "from os.path import join\npath = join('a')\nprint(kind)"})
    tab.run_all()
    tab.cell("w").get_by_role("combobox").select_option(index=1)
    tab.await_saved()
    tab.run("a")
    expect(tab.outputs("a")).to_have_text("None")
    expect(tab.cell("w").get_by_role("combobox")).to_have_js_property("selectedIndex", 1)
    expect(tab.cell("a").locator(".cell-name")).to_have_text("path")

    box = tab.panel("Inspect").get_by_label("Expression")
    box.fill("1 + 1")
    box.press("Enter")
    box.fill("half typed")
    for key, text in (("Down", "half typed"), ("Up", "1 + 1"), ("Down", "half typed")):
        box.press(f"Arrow{key}")
        expect(box).to_have_value(text)


def test_a_form_that_was_closed_reports_its_failure_and_closes_no_other(notebook):
    tab, held = notebook({"a": "x = 1"}), []
    tab.page.route("**/mounts", lambda route: held.append(route))
    tab.forgive("400")
    panel = tab.panel("Mounts")
    for count in (1, 2):
        tab.button("Add mount", panel).click()
        dialog = tab.submit_dialog("Save", name="data", uri=tab.path.as_uri())
        tab.await_true(lambda count=count: len(held) == count, "the request")
        tab.button("Cancel", dialog).click()
    tab.button("Add mount", panel).click()
    dialog.locator("[name=name]").fill("typed")
    held[0].fulfill(json={})
    held[1].fulfill(status=400, json={"detail": "no such bucket"})
    expect(tab.page.locator(".toast")).to_contain_text("no such bucket")
    expect(dialog.locator("[name=name]")).to_have_value("typed")


def test_history_restores_an_overwritten_source(notebook):
    tab = notebook({"a": "precious = 1"})
    tab.replace("a", "careless = 2")
    tab.await_file("a", "careless = 2")
    tab.panel("History").get_by_text("precious = 1").click()
    tab.submit_dialog("Restore")
    tab.await_file("a", "precious = 1")


def test_settings_reach_the_manifest_and_secrets_do_not(notebook):
    tab = notebook({"a": "import os\nprint(os.environ['REGION'], len(os.environ['API_TOKEN']))"})
    secrets = tab.panel("Env and secrets")
    for name, value in (("REGION", "north"), ("API_TOKEN", "hunter2-hunter2")):
        tab.button("Add variable").click()
        tab.submit_dialog("Save", name=name, value=value)
        expect(tab.button(f"Edit {name}")).to_be_visible()
    expect(secrets).to_contain_text("API_TOKEN: kept until this session ends")
    tab.button("Add variable").click()
    tab.page.get_by_role("switch", name="Secret").check()
    tab.submit_dialog("Save", name="WEBHOOK", value="hunter2-hook")
    expect(secrets).to_contain_text("API_TOKEN, WEBHOOK: kept until this session ends")
    assert "hunter2" not in tab.page.content() + (tab.path / "notebook.toml").read_text()
    tab.run("a")
    expect(tab.outputs("a")).to_have_text("north 15")

    tab.button("Add mount", tab.panel("Mounts")).click()
    dialog = tab.submit_dialog("Save", name="data", uri=tab.path.as_uri(), options="{oops")
    expect(dialog.get_by_role("alert")).to_contain_text("not JSON")
    tab.submit_dialog("Save", options="")
    expect(tab.button("Edit data")).to_be_visible()

    runtime = tab.panel("Runtime")
    runtime.get_by_role("switch").click()
    runtime.get_by_label("Timeout").fill("45")
    tab.button("Add worker").click()
    tab.submit_dialog("Save", name="spare", backend="local")
    expect(tab.button("Edit spare")).to_be_visible()

    saved = read_toml(tab.path)
    assert (saved["run_on_save"], saved["timeout"]) == (True, 45)
    assert (saved["mounts"][0]["name"], saved["workers"][0]["name"]) == ("data", "spare")

    with tab.page.expect_download() as export:
        tab.panel("Export").get_by_role("link", name="Markdown").click()
    assert "os.environ['REGION']" in export.value.path().read_text()


def test_a_secret_manager_fills_in_variables(new_tab, start_server):
    with json_service(lambda _: (200, {"WAREHOUSE": "a-fetched-value"})) as manager:
        server = start_server(DOPPLER_API_HOST=manager.url, DOPPLER_TOKEN="dummy")
        tab = new_tab(server).open(server.write({"a": ""}))
        panel = tab.panel("Env and secrets")
        tab.button("Connect a manager").click()
        tab.submit_dialog("Save and fetch", provider="doppler", project_id="shop")
        expect(panel.get_by_role("listitem").first).to_have_text("WAREHOUSEfrom doppler")
    assert "a-fetched-value" not in tab.page.content()


def test_a_package_is_added_and_a_failed_job_shows_its_log(new_tab, server, tmp_path):
    path = write_project(server.write({"a": "import seaborn\nseaborn.ANSWER"}))
    wheel = write_wheel(tmp_path, "seaborn")
    tab = new_tab().open(path)
    tab.run("a", "error")
    expect(tab.button("Install seaborn")).to_be_visible()

    packages = tab.panel("Packages")
    field = packages.get_by_label("Add a package")
    field.fill(f"missing @ {(tmp_path / 'missing-1.0-py3-none-any.whl').as_uri()}")
    field.press("Enter")
    expect(packages.locator(".job[open]").get_by_role("alert")).to_be_visible()

    field.fill(f"seaborn @ {wheel.as_uri()}")
    field.press("Enter")
    expect(tab.button("Remove seaborn")).to_be_enabled()
    tab.run("a")
    expect(tab.outputs("a")).to_have_text("42")


def test_the_packages_panel_follows_which_python_is_used(notebook, tmp_path):
    tab = notebook({"a": "1"})
    make_environment(tmp_path / "lab", write_wheel(tmp_path / "wheels", "answers"))
    packages, manifest = tab.panel("Packages"), tab.path / "notebook.toml"
    expect(tab.button("Sync", packages)).to_be_visible()
    manifest.write_text(f'python = "{tmp_path / "lab"}"\n{manifest.read_text()}')
    expect(packages).to_contain_text("lab, which the notebook's python setting names")
    expect(packages).to_contain_text("1 package in all")
    expect(tab.button("Sync", packages)).to_have_count(0)
