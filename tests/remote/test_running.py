"""Cells on a worker and on a gateway, as a client of the server sees them."""

import os
import signal
import zipfile

import psutil
import pytest

from tests.support.packages import write_wheel
from tests.support.server import by_id, eventually
from tests.support.workers import TOKEN, TOKEN_ENV, Executor, Gateway, ServerBeforeGateway


def here(source):
    return {"source": source, "worker": "local"}


def statuses(notebook):
    return {name: cell["status"] for name, cell in by_id(notebook.get("/cells")).items()}


def test_values_go_there_and_back_and_each_blob_goes_once(machine, open_notebook):
    cells = {
        "make": here("data = bytearray(b'x' * 9_000_000)\ndef double(n): return 2 * n"),
        "use": "import os\nmore = data + b'y'\nprint(os.environ['SIGN'], double(len(data)))",
        "back": here("print(os.environ['SIGN'], len(more), more[-2:].decode())"),
    }
    notebook = open_notebook(cells, machine.entry())
    assert notebook.run("back")["stdout"] == "here 9000001 xy\n"
    used, kept = notebook.cell("use"), machine.blobs()
    assert (used["console_stdout"], used["remote_worker"]) == ("there 18000000\n", "far")
    assert (used["remote_transport"], notebook.cell("back")["remote_worker"]) == ("http", None)

    notebook = notebook.reopen()
    assert set(statuses(notebook).values()) == {"ready"}
    assert not notebook.run("use", mode="rerun")["cache_hit"]
    assert machine.blobs().items() >= kept.items()
    notebook.close()
    eventually(lambda: machine.kernels() == 0, "its kernels to be given back")


def test_the_console_is_live_and_a_cell_can_ask_and_be_cancelled(machine, open_notebook, gate):
    cells = {
        "ask": "print('hello', input('who? '))",
        "wait": f"print('waiting', flush=True)\n{gate.source}",
        "flood": "for n in range(3000): display(n)",
        "crash": "import os\nos.abort()",
    }
    notebook = open_notebook(cells, machine.entry())
    socket = notebook.connect()
    socket.send("cell_execute", cell_id="ask")
    assert socket.expect("cell_status", status="running")["remote_worker"] == "far"
    assert socket.expect("input_request")["prompt"] == "who? "
    socket.send("input_reply", cell_id="ask", value="Ada")
    assert socket.expect("cell_output")["stdout"] == "who? Ada\nhello Ada\n"
    socket.expect("run_finished")

    socket.send("cell_execute", cell_id="wait")
    assert "waiting" in socket.expect("cell_console")["text"]
    gate.await_entry()
    socket.send("notebook_cancel")
    assert socket.expect("run_finished")["cancelled"]
    gate.await_exit()
    notebook.disconnect()

    assert "SIGABRT" in notebook.execute("crash")["error"]
    shown = notebook.run("flood")["displays"]
    assert [display["preview"] for display in shown] == list(range(3000))


def test_a_result_from_one_backend_never_passes_for_another(executor, open_notebook, tmp_path):
    cells = {"look": "import pathlib\nprint(pathlib.Path('note.txt').exists())"}
    notebook = open_notebook(cells, executor.entry(working_dir=str(tmp_path)))
    (notebook.path / "note.txt").write_text("only here")
    assert notebook.run("look")["stdout"] == "False\n"
    assert statuses(notebook) == {"look": "ready"}
    notebook.put("/worker", worker=None)
    assert statuses(notebook) == {"look": "idle"}
    assert notebook.run("look")["stdout"] == "True\n"
    notebook.put("/worker", worker="far")
    again = notebook.run("look")
    assert (again["stdout"], again["cache_hit"]) == ("False\n", True)
    notebook.put("/workers", workers=[executor.entry(runtime_id="v2", working_dir=str(tmp_path))])
    assert not notebook.run("look")["cache_hit"]


def test_a_file_that_changes_on_the_worker_is_read_again(executor, open_notebook, tmp_path):
    (tmp_path / "data.txt").write_text("one")
    cells = {"read": "text = open('data.txt').read()", "show": here("print(text)")}
    notebook = open_notebook(cells, executor.entry(working_dir=str(tmp_path)))
    assert notebook.run("show")["stdout"] == "one\n"
    assert notebook.run("read")["cache_hit"]
    (tmp_path / "data.txt").write_text("other")
    assert notebook.run("show")["stdout"] == "other\n"


def test_a_new_cell_that_may_write_a_workers_file_comes_first(executor, open_notebook, tmp_path):
    (tmp_path / "data.txt").write_text("old")
    cells = {"above": "", "read": "print(open('data.txt').read())"}
    notebook = open_notebook(cells, executor.entry(working_dir=str(tmp_path)))
    assert notebook.run("read")["stdout"] == "old\n"
    notebook.put("/cells/above", source="with open('data.txt', 'w') as file: file.write('new')")
    assert notebook.run("read")["stdout"] == "new\n"


def test_a_gateway_behind_a_jupyter_server_needs_only_text_frames(gateway, open_notebook, tmp_path):
    cells = {
        "make": here("data = bytes(range(256)) * 20_000"),
        "use": "import os\nturned = data[::-1]\nprint(os.environ['SIGN'], open('n').read())",
        "back": here("print(turned == data[::-1])"),
    }
    with ServerBeforeGateway(tmp_path, gateway) as front:
        notebook = open_notebook(cells, front.entry())
        (notebook.path / "n").write_text("sent")
        assert notebook.run("back")["stdout"] == "True\n"
        assert notebook.cell("use")["console_stdout"] == "there sent\n"
        notebook.close()
        eventually(lambda: gateway.kernels() == 0, "its kernel to be given back")


def test_the_tracer_reaches_a_kernel_that_has_only_ipykernel(gateway, open_notebook):
    packages = gateway.add_bare_kernel("bare")
    cells = {
        "lacks": "import numpy",
        "make": "xs = [1]\nxs.append(2)",
        "show": here("print(xs)"),
    }
    notebook = open_notebook(cells, gateway.entry(kernel="bare"))
    assert notebook.run("show")["stdout"] == "[1, 2]\n"
    failed = notebook.execute("lacks")
    assert "No module named 'numpy' on worker 'far'" in failed["error"]
    assert "suggest_install" not in failed
    assert notebook.run("make")["cache_hit"]
    (packages / "extra-1.0.dist-info").mkdir()
    assert not notebook.run("make")["cache_hit"]


def test_a_changed_image_is_noticed_though_its_entry_is_the_same(
    gateway, server, open_notebook, tmp_path
):
    packages = gateway.add_bare_kernel("image")
    with zipfile.ZipFile(write_wheel(tmp_path, "tool")) as wheel:
        wheel.extractall(packages)
    entry = gateway.entry(kernel="image", runtime_id="v1")
    notebook = open_notebook({"show": "import tool\nprint(tool.ANSWER)"}, entry)
    assert notebook.run("show")["stdout"] == "42\n"
    notebook.close()
    (packages / "tool.py").write_text("ANSWER = 'patched'")
    again = server.open(notebook.path)
    assert again.run("show")["stdout"] == "patched\n"
    again.close()


def test_a_value_that_cannot_be_stored_is_made_again_beside_its_reader(executor, open_notebook):
    cells = {
        "make": here("numbers = (n * n for n in range(9))"),
        "first": "print(next(numbers), next(numbers))",
        "second": here("print(next(numbers))"),
        "third": "print(next(numbers))",
    }
    notebook = open_notebook(cells, executor.entry())
    printed = [notebook.run(name)["stdout"] for name in ("first", "second", "third")]
    assert printed == ["0 1\n", "4\n", "9\n"]
    assert set(statuses(notebook).values()) == {"ready"}
    assert notebook.cell("make")["remote_worker"] is None


@pytest.mark.parametrize(
    ("maker", "obstacle"),
    [
        ("lines = open('data.txt')", "it fails there with FileNotFoundError"),
        ("lines = (c for c in 'ab')\nopen('log.txt', 'w').close()", "it writes files"),
        ("import os\nlines = (c for c in os.environ['SIGN'])", "other files or variables"),
    ],
)
def test_one_that_cannot_be_made_there_gets_a_clear_error(
    maker, obstacle, executor, open_notebook, tmp_path
):
    cells = {"make": here(maker), "use": "print(next(lines))"}
    notebook = open_notebook(cells, executor.entry(working_dir=str(tmp_path)))
    (notebook.path / "data.txt").write_text("text")
    error = notebook.execute("use")["error"]
    assert error.startswith("lines cannot travel from cell make to worker far")
    assert obstacle in error
    assert statuses(notebook) == {"make": "ready", "use": "error"}


def test_so_does_a_working_folder_that_only_this_machine_has(executor, open_notebook, tmp_path):
    cells = {"move": here("import os\nos.chdir('cells')"), "look": "print(os.listdir())"}
    error = open_notebook(cells, executor.entry(working_dir=str(tmp_path))).execute("look")["error"]
    assert error.startswith("cwd state cannot travel from cell move to worker far")


MEET = """\
def meet(step, name):
    import os, time
    folder = os.path.join(os.environ['MEETING'], step)
    os.makedirs(os.path.join(folder, name))
    for _ in range(600):
        if len(os.listdir(folder)) == 3:
            return os.getpid()
        time.sleep(0.05)
"""


def test_a_sweep_fans_out_over_as_many_kernels_as_it_may(machine, open_notebook, tmp_path):
    cells = {
        "meet": here(MEET),
        **{v: f"# @variant g {v}\nname = {v!r}\npid = meet('first', name)" for v in "abc"},
        "each": "# @per_variant\nlater = meet('second', name)\nprint(name)",
        "show": here("print([len(set(pids.values()) - {None}) for pids in (pid, later)])"),
    }
    sweep = [{"group": "g", "active": "a", "mode": "sweep"}]
    config = {"variant_group": sweep, "env": {"MEETING": str(tmp_path)}}
    notebook = open_notebook(cells, machine.entry(max_kernels=3), **config)
    assert notebook.run("show")["stdout"] == "[3, 3]\n"
    assert notebook.cell("each")["console_stdout"] == "[a]\na\n[b]\nb\n[c]\nc\n"
    eventually(lambda: machine.kernels() == 1, "the further kernels to be given back")


def test_a_worker_killed_mid_cell_is_an_error_and_nothing_is_cached(open_notebook, gate, tmp_path):
    with Executor(tmp_path) as worker:
        notebook = open_notebook({"slow": f"x = 1\n{gate.source}"}, worker.entry())
        socket = notebook.connect()
        socket.send("cell_execute", cell_id="slow")
        gate.await_entry()
        worker.process.kill()
        failure = socket.expect("cell_error")
        assert failure["error"].startswith("Worker 'far' was lost")
        assert failure["remote_error_code"] == "worker_lost"
        gate.await_exit()
        assert notebook.execute("slow")["error_code"] == "worker_unreachable"
        gate.release()
        worker.start()
        assert not notebook.run("slow")["cache_hit"]
    assert notebook.run("slow")["cache_hit"], "a stored result outlasts its worker"


def test_so_is_the_death_of_a_gateways_kernel(open_notebook, gate, tmp_path):
    with Gateway(tmp_path) as gateway:
        notebook = open_notebook({"slow": f"x = 1\n{gate.source}"}, gateway.entry())
        socket = notebook.connect()
        socket.send("cell_execute", cell_id="slow")
        gate.await_entry()
        (kernel,) = psutil.Process(gateway.process.pid).children()
        os.kill(kernel.pid, signal.SIGKILL)
        assert socket.expect("cell_error")["error"] == "Worker 'far' was lost: its kernel died."
        gate.await_exit()
        eventually(lambda: gateway.kernels() == 0, "the dead kernel to be given back")
        assert notebook.cell("slow")["artifact_uris"] == {}


def test_a_wrong_token_is_an_error_and_nothing_is_cached(machine, open_notebook, tally):
    wrong = machine.entry(token="not-the-token")
    del wrong["config"]["token_env"]
    notebook = open_notebook({"a": tally.source}, wrong)
    failed = notebook.execute("a")
    assert failed["error"].startswith("Worker 'far' refused the token")
    assert (failed["remote_error_code"], tally.count) == ("worker_unauthorized", 0)
    assert notebook.execute("a")["status"] == "error"


def test_cells_there_get_the_notebooks_variables_and_no_token(machine, open_notebook):
    source = f"import os\nprint(os.environ['COLOUR'], {TOKEN!r} in str(dict(os.environ)))"
    notebook = open_notebook({"a": source}, machine.entry(), env={"COLOUR": "red", TOKEN_ENV: ""})
    assert notebook.run("a")["stdout"] == "red False\n"


def test_a_large_input_streams_through_the_server(executor, start_server):
    server, size = start_server(**{TOKEN_ENV: TOKEN}), 200_000_000
    cells = {
        "warm": "pass",
        "make": here(f"import numpy\ndata = numpy.ones({size}, 'u1')"),
        "use": "print(data.sum(dtype='u8'))",
    }
    notebook = server.open(server.write(cells, worker="far", workers=[executor.entry()]))
    notebook.run("warm")
    notebook.run("make")
    before = _peak_memory(server)
    assert notebook.run("use")["stdout"] == f"{size}\n"
    assert _peak_memory(server) - before < size / 4


def _peak_memory(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
