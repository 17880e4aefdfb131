"""Mounts, SQL over them, and a secret manager, set up in the browser."""

from playwright.sync_api import expect

from tests.support.clouds import json_service
from tests.support.sql import sql


def test_a_mount_a_query_and_a_secret_manager(new_tab, start_server, tmp_path):
    (tmp_path / "stock.csv").write_text("item\n" + "".join(f"item {n}\n" for n in range(30)))
    cells = {"q": sql("FROM read_csv(:data || '/stock.csv')", on=None)}
    with json_service(lambda request: (200, {"SHOP_KEY": "a-fetched-value"})) as doppler:
        server = start_server(DOPPLER_API_HOST=doppler.url, DOPPLER_TOKEN="dummy-token")
        tab = new_tab(server).open(server.write(cells))
        tab.run("q", "error")
        expect(tab.outputs("q")).to_contain_text("no cell above defines data")

        tab.panel("Mounts")
        tab.button("Add mount").click()
        tab.submit_dialog("Save", name="data", uri=tmp_path.as_uri())
        tab.run("q")
        tab.button("Last page").click()
        expect(tab.page.get_by_role("cell", name="item 29")).to_be_visible()

        panel = tab.panel("Env and secrets")
        tab.button("Connect a manager").click()
        tab.submit_dialog("Save and fetch", provider="doppler")
        expect(panel).to_contain_text("SHOP_KEY")
        assert "a-fetched-value" not in tab.page.content()
