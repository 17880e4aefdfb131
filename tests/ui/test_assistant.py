"""The assistant's panel, with a loopback model."""

import json

from playwright.sync_api import expect

from tests.support.models import Models, Says
from tests.support.server import read_toml


def test_it_edits_waits_for_approval_and_takes_a_model(start_server, new_tab, request):
    models = Models()
    request.addfinalizer(models.stop)
    server = start_server(**models.variables)
    picture = f"![a]({models.url}/a.png) <img src='{models.url}/b.png'>"
    models.script = [
        Says("", "tool_calls", ("edit_cell", json.dumps({"cell_id": "a", "source": "6 * 7"}))),
        Says("", "tool_calls", ("run_cell", json.dumps({"cell_id": "a"}))),
        Says(f"It is **42**. {picture}"),
    ]
    tab = new_tab(server).open(server.write({"a": "1 / 0"}))
    panel = tab.panel("Assistant")
    panel.get_by_label("Model").fill("gpt-test")
    tab.keys.press("Enter")
    tab.await_true(lambda: read_toml(tab.path).get("ai") == {"model": "gpt-test"}, "the model")
    panel.get_by_label("Message").fill("Mend it")
    tab.keys.press("Enter")
    expect(panel.get_by_role("group", name="Approval")).to_contain_text("6 * 7")
    expect(tab.editor("a")).to_have_text("6 * 7")

    tab.page.reload()
    panel = tab.panel("Assistant")
    tab.button("Approve", panel).click()
    expect(tab.outputs("a")).to_have_text("42")
    expect(panel.locator(".prose")).to_have_text(f"It is 42. {picture}")
    assert panel.locator("img").count() == 0
    assert {asked.body["model"] for asked in models.asked} == {"gpt-test"}
    tab.button("Use server default", panel).click()
    tab.await_true(lambda: not read_toml(tab.path).get("ai"), "the model to be cleared")
