"""Long runs in the page: live output, the queue, Stop and Keep, the debugger and `input()`."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.server import by_id, eventually

STEPS = """\
import os, time
for step in range(3):
    print('step', step)
    while not os.path.exists(f'go{step}'):
        time.sleep(0.02)
"""
STUDY = """\
import time
trials = list(range(12))
print('twelve')
time.sleep(60)
"""


def test_output_grows_while_a_cell_runs_and_a_reopened_tab_has_all_of_it(notebook):
    tab = notebook({"a": STEPS})
    tab.run("a", "running")
    expect(tab.outputs("a")).to_have_text("step 0")
    (tab.path / "go0").touch()
    expect(tab.outputs("a")).to_have_text("step 0 step 1")
    timer = tab.cell("a").locator(".cell-status")
    expect(timer).to_have_text(re.compile(r"^[2-9]\.\d s"))
    tab.page.reload()
    expect(tab.outputs("a")).to_have_text("step 0 step 1")
    assert float(timer.inner_text().split()[0]) >= 2
    (tab.path / "go1").touch()
    expect(tab.outputs("a")).to_have_text("step 0 step 1 step 2")
    tab.button("Stop").click()
    expect(timer).to_contain_text("stopped after")
    expect(tab.outputs("a")).to_contain_text("step 2 It was stopped.", use_inner_text=True)


@pytest.mark.parametrize("seconds", [2, pytest.param(600, marks=pytest.mark.long)])
def test_a_loop_and_the_cell_behind_it_finish_with_no_tab_open(new_tab, start_server, seconds):
    quick = {"STRATA_NOTEBOOK_GRACE_SECONDS": 0} if seconds < 60 else {}
    server = start_server(**quick)
    loop = f"import time\nfor epoch in range({seconds}):\n    time.sleep(1)\nmodel = epoch + 1"
    path = server.write({"train": loop, "save": "open('model.txt', 'w').write(str(model))"})
    tab = new_tab(server).open(path)
    tab.run("train", "running")
    tab.button("Run cell", tab.cell("save")).click()
    expect(tab.page.locator(".activity")).to_have_text("Running, 1 queued")
    tab.page.close()
    eventually((path / "model.txt").exists, "the queued cell", timeout=seconds + 60)
    tab = new_tab(server).open(path)
    tab.await_status("save", "ready")
    assert (path / "model.txt").read_text() == str(seconds)


def test_every_tab_shows_the_queue_and_deleting_a_queued_cell_leaves_the_rest(notebook, new_tab):
    cells = {"a": STEPS + "x = 1", "b": "print(x, 'b')", "c": "print(x, 'c')", "d": "print(x, 'd')"}
    tab = notebook(cells)
    tab.run("a", "running")
    for cell_id in "bcd":
        tab.button("Run cell", tab.cell(cell_id)).click()
    other = new_tab()
    other.page.goto(tab.page.url)
    expect(other.page.locator(".activity")).to_have_text("Running, 3 queued")
    other.button("Take off the queue", other.cell("b")).click()
    tab.editor("c").click()
    for key in ("Escape", "d", "d"):
        tab.keys.press(key)
    expect(tab.page.locator(".activity")).to_have_text("Running, 1 queued")
    for step in range(3):
        (tab.path / f"go{step}").touch()
    expect(other.outputs("d")).to_have_text("1 d")
    tab.await_status("b", "idle")


def test_a_stopped_cell_is_inspected_and_kept(notebook, server):
    tab = notebook({"study": STUDY, "best": "print(max(trials))"})
    tab.run("study", "running")
    expect(tab.outputs("study")).to_have_text("twelve")
    tab.button("Run cell", tab.cell("best")).click()
    expect(tab.page.locator(".activity")).to_have_text("Running, 1 queued")
    tab.button("Stop").click()
    expect(tab.page.get_by_text("Queued, and not run: print(max(trials)).")).to_be_visible()
    tab.button("Inspect variables").click()
    tab.page.get_by_label("Expression").fill("len(trials)")
    tab.keys.press("Enter")
    expect(tab.page.get_by_role("log")).to_contain_text("12")
    tab.button("Keep").click()
    tab.await_status("study", "ready")
    tab.run("best")
    expect(tab.outputs("best")).to_have_text("11")
    expect(tab.page.get_by_text("partial ·")).to_have_count(2)
    assert by_id(server.open(tab.path).get("/cells"))["best"]["partial"]


def test_the_debugger_shows_each_frames_variables(notebook):
    tab = notebook({"a": "def fit(rate):\n    return 1 / rate\nsize = 3\nfit(size - 3)"})
    tab.run("a", "error")
    tab.button("Debug").click()
    variables = tab.page.get_by_label("Variables of the frame")
    expect(variables).to_have_text("rate0")
    tab.page.get_by_label("Expression").fill("rate + 41")
    tab.keys.press("Enter")
    expect(tab.page.get_by_role("log")).to_have_text("rate + 4141")
    tab.page.get_by_label("Call stack").get_by_role("button").first.click()
    expect(variables).to_contain_text("size3")


def test_pdb_shows_each_answer_and_keeps_the_keyboard(notebook):
    tab = notebook({"a": "def f(x):\n    import pdb; pdb.set_trace()\n    return x\nf(41)"})
    tab.run("a", "running")
    prompt = tab.cell("a").locator(".question")
    expect(prompt.get_by_role("textbox")).to_be_focused()
    tab.keys.type("p x + 1\n")
    expect(tab.outputs("a")).to_contain_text(re.compile(r"p x \+ 1\s+42"))
    expect(prompt).to_contain_text("db")
    tab.keys.type("c\n")
    tab.await_status("a", "ready")


def test_another_tabs_input_does_not_take_the_keyboard(notebook, new_tab):
    tab = notebook({"a": "name = input('Name?')", "b": "y = 1"})
    other = new_tab().open(tab.path)
    tab.type_at_end("b", "0")
    other.run("a", "running")
    expect(tab.cell("a").locator(".question")).to_be_visible()
    tab.keys.type("0\nz = 2")
    tab.await_file("b", "y = 100\nz = 2")
    other.keys.type("me\n")
    expect(tab.outputs("a")).to_have_text("Name?me")


def test_enter_accepts_the_prompt_after_shift_enter_on_the_last_cell(notebook):
    tab = notebook({"a": "x = 1", "b": "print(x)"})
    tab.editor("b").click()
    tab.keys.press("Shift+Enter")
    expect(tab.page.locator(".cell")).to_have_count(3)
    expect(tab.button("Run 2 cells")).to_be_focused()
    tab.keys.press("Enter")
    expect(tab.outputs("b")).to_have_text("1")
    expect(tab.page.locator(".cell").last.locator(".cm-content")).to_be_focused()


def test_the_title_and_a_notification_say_that_a_long_run_is_over(new_tab, server, gate):
    tab = new_tab()
    tab.page.add_init_script(
        """window.shown = [];
        window.Notification = class {
          static permission = "granted";
          constructor(title, { body }) { shown.push(body); }
        };"""
    )
    tab.page.clock.install()
    tab.open(server.write({"a": gate.source + "1 / 0"}))
    tab.run("a", "running")
    tab.page.clock.fast_forward("10:00")
    gate.release()
    expect(tab.page).to_have_title(re.compile("^✗ Failed · "))
    (notification,) = tab.page.evaluate("shown")
    assert notification.startswith("Failed after 10 min")
    tab.editor("a").click()
    expect(tab.page).not_to_have_title(re.compile("Failed"))


@pytest.mark.parametrize("name", ["Stop", "Stop cell"])
def test_a_double_click_neither_stops_a_new_run_nor_restarts_a_stopped_one(notebook, name):
    tab = notebook({"a": STUDY.replace("print", "lazy = (n for n in [1])\nprint")})
    mouse = tab.page.mouse

    def click_again():
        mouse.down(click_count=2)
        mouse.up(click_count=2)

    tab.button("Run all" if name == "Stop" else "Run cell").click()
    expect(tab.outputs("a")).to_have_text("twelve")
    click_again()
    tab.button(name).click()
    expect(tab.outputs("a")).to_contain_text("saved, except lazy, which cannot be stored")
    expect(tab.button("Run all")).to_be_visible()
    click_again()
    tab.button("Keep").click()
    tab.await_status("a", "ready")


def test_a_running_cell_says_that_an_edit_is_waiting(notebook, gate):
    tab = notebook({"a": gate.source})
    tab.run("a", "running")
    tab.type_at_end("a", "# note")
    expect(tab.cell("a").locator(".cell-status")).to_contain_text("edit not saved yet")
    gate.release()
    tab.await_file("a", gate.source + "# note")


def test_a_cell_says_that_its_server_was_killed(new_tab, start_server):
    server = start_server()
    tab = new_tab(server).open(server.write({"a": "seed = 1", "b": STUDY + "seed"}))
    tab.forgive("Failed to load resource|WebSocket")
    tab.button("Run all").click()
    expect(tab.outputs("b")).to_have_text("twelve")
    notes = tab.path / ".strata" / "runtime.json"
    tab.await_true(lambda: notes.exists() and '"cell_id": "b"' in notes.read_text(), "the note")
    server.process.kill()
    server.process.wait()
    server.start(server.port)
    expect(tab.outputs("b")).to_contain_text("was killed")
    expect(tab.cell("b").locator(".cell-status")).to_have_text("stopped")
    assert "was killed" in server.open(tab.path).reopen().cell("b")["interruption"]["reason"]
