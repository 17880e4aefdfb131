"""One kernel: its output, interrupts, input and death."""

import asyncio
import os

import psutil
import pytest
from jupyter_client import AsyncKernelClient

from strata_kernel.process import KernelDied
from tests.support.kernels import PATIENCE, eventually, open_kernel, printed, run, start


async def test_it_behaves_as_a_jupyter_kernel(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 7")
    async with open_kernel(tmp_path) as kernel:
        assert await printed(kernel, "import helper; print(helper.VALUE)") == "7"
        assert not (tmp_path / "__pycache__").exists()
        assert await printed(kernel, "print(type(get_ipython()).__name__)") == "ZMQInteractiveShell"
        assert (await run(kernel, "6 * 7")).of("execute_result")[0]["data"]["text/plain"] == "42"
        assert (await run(kernel, "6 * 7;  # quiet")).messages == []
        assert await printed(kernel, "import asyncio\nprint(await asyncio.sleep(0, 3))") == "3"
        assert await printed(kernel, "%%capture kept\nprint('hidden')") == ""
        assert await printed(kernel, "!echo {kept.stdout}") == "hidden"
        await printed(
            kernel, "import decimal\nawait asyncio.sleep(0)\ndecimal.getcontext().prec = 3"
        )
        assert await printed(kernel, "print(decimal.Decimal(1) / 3)") == "0.333"
        for code, name in [("1 / 0", "ZeroDivisionError"), ("(", "SyntaxError")]:
            failed = await run(kernel, code)
            assert failed.content["ename"] == failed.of("error")[0]["ename"] == name
        assert (await run(kernel, "exit()")).content["ename"] == "SystemExit"
        for setup in ("import matplotlib.pyplot as plt", "%matplotlib inline"):
            (figure,) = (await run(kernel, f"{setup}\nplt.plot([1, 2]);")).of("display_data")
            assert "image/png" in figure["data"]
        (help_text,) = (await run(kernel, "len?")).of("display_data")
        assert "number of items" in help_text["data"]["text/plain"]
        found = await printed(kernel, "import ipykernel; print(ipykernel.get_connection_file())")
        assert found == str(kernel.connection_file)
        completed = await kernel.request("complete_request", {"code": "helpe", "cursor_pos": 5})
        assert "helper" in completed["matches"]
        assert (await kernel.request("complete_request", {}))["status"] == "error"


async def test_hashes_are_seeded_unless_the_user_says_otherwise(tmp_path):
    code = "import os, sys; print(sys.flags.hash_randomization, os.getenv('PYTHONHASHSEED'))"
    async with open_kernel(tmp_path, variables={}) as kernel:
        assert await printed(kernel, code) == "0 None"
    async with open_kernel(tmp_path, variables={"PYTHONHASHSEED": "random"}) as kernel:
        assert await printed(kernel, code) == "1 random"


async def test_every_kind_of_output_arrives_in_order_before_the_reply(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        await printed(kernel, "import ctypes, multiprocessing, os, subprocess, sys")
        for _ in range(200):
            assert await printed(kernel, "print('a'); os.write(1, b'b'); print('c');") == "a\nbc"
        ran = await run(
            kernel,
            "subprocess.run(['echo', 'child']); os.write(2, 'é'.encode()); display(1)\n"
            "fork = multiprocessing.get_context('fork').Process(target=print, args=['fork'])\n"
            "fork.start(); fork.join(); print('\\ud800'); ctypes.CDLL(None).printf(b'C');",
        )
        assert ran.text() == "child\nfork\n?\nC"
        assert [kind for kind, _ in ran.messages[:3]] == ["stream", "stream", "display_data"]
        assert ran.messages[1][1] == {"name": "stderr", "text": "é"}


async def test_a_flood_loses_nothing_and_makes_few_messages(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        ran = await run(kernel, "for i in range(200_000): print(i, flush=True)\ndisplay('end')")
        assert ran.text().split() == [str(i) for i in range(200_000)]
        assert ran.messages[-1][0] == "display_data"
        assert len(ran.messages) < 5000


async def test_an_endless_flood_waits_for_the_reader_and_can_be_stopped(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        process = psutil.Process(int(await printed(kernel, "import os; print(os.getpid())")))
        before = process.memory_info().rss
        task, _ = await start(kernel, "while True: print('x' * 100_000)")
        os.system("sleep 0.5")  # A stalled server.
        assert process.memory_info().rss - before < 100 << 20
        await kernel.stop_running(grace=PATIENCE)
        assert (await task).content["ename"] == "KeyboardInterrupt"
        assert await printed(kernel, "print('next')") == "next"


async def test_background_output_stays_with_the_cell_that_started_it(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        unclaimed = []
        kernel.on_unclaimed = lambda _type, content, *_: unclaimed.append(content["text"])
        await printed(
            kernel,
            "import asyncio, threading, concurrent.futures as futures\n"
            "go, later = threading.Event(), asyncio.Event()\n"
            "thread = threading.Thread(target=lambda: (go.wait(), print('thread')))\n"
            "thread.start()\n"
            "async def wait(): await later.wait(); print('task')\n"
            "task = asyncio.ensure_future(wait())\n"
            "pool = futures.ThreadPoolExecutor(1); pool.submit(int).result();",
        )
        code = (
            "go.set(); thread.join(); later.set(); await task; pool.submit(print, 'mine').result()"
        )
        assert await printed(kernel, code) == "mine"
        assert "".join(unclaimed) == "thread\ntask\n"


async def test_an_interrupt_stops_the_cell_and_only_that_cell(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        await printed(kernel, "import asyncio, os, time; kept = 1")
        for code in [
            "time.sleep(600)",
            "await asyncio.sleep(600)",
            "await asyncio.sleep(0)\nwhile True: pass",
            "try: time.sleep(600)\nexcept KeyboardInterrupt: pass",
        ]:
            task, _ = await start(kernel, f"print('begun')\n{code}")
            await kernel.stop_running(grace=PATIENCE)
            assert (await task).content["status"] == "error"
            assert await printed(kernel, "await asyncio.sleep(0.001); print(kept)") == "1"
        for _ in range(30):  # Before the kernel has even read the request.
            task = asyncio.ensure_future(kernel.execute("time.sleep(600)", {}, lambda *_: None))
            await asyncio.sleep(0)
            await kernel.stop_running(grace=PATIENCE)
            assert (await task).content["ename"] == "KeyboardInterrupt"
        await kernel.stop_running()
        assert await printed(kernel, "print(kept)") == "1"


WAIT = """\
import signal, threading, time
def wait(*_):
    print('begun', flush=True)
    time.sleep(600)
def callback():
    get_ipython().events.unregister('pre_execute', callback)
    wait()
def transformer(lines):
    get_ipython().input_transformers_post.remove(transformer)
    try: wait()
    except BaseException: return lines
class Finalized:
    __del__ = wait
def leave_signals_to_another_thread():
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
"""


async def test_an_interrupt_that_python_or_ipython_drops_still_stops_the_cell(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        await printed(kernel, WAIT)
        for setup, code in [
            ("get_ipython().events.register('pre_execute', callback)", "ran = True"),
            ("get_ipython().input_transformers_post.append(transformer)", "ran = True"),
            ("", "Finalized(); threading.Event().wait(); ran = True"),
            # The sleep misses this signal, as it does one that comes just before it.
            ("leave_signals_to_another_thread()", "wait(); ran = True"),
        ]:
            await printed(kernel, setup)
            task, _ = await start(kernel, code)
            await kernel.stop_running(grace=PATIENCE)
            assert (await task).content["ename"] == "KeyboardInterrupt"
            assert await printed(kernel, "print('ran' in globals())") == "False"


async def test_a_cell_that_catches_its_interrupt_gets_no_second_one(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        await printed(kernel, f"{WAIT}import ctypes\nusleep = ctypes.CDLL(None).usleep")
        code = "try: wait()\nexcept KeyboardInterrupt: time.sleep(0.6)\n"
        code += "while usleep(400_000): pass\n"  # Any signal ends this wait, which starts again.
        task, _ = await start(kernel, code + "get_ipython().run_cell('saved = True')")
        await kernel.stop_running(grace=PATIENCE)
        await task
        assert await printed(kernel, "print(saved)") == "True"


async def test_an_interrupt_cancels_queued_cells_too(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        running, _ = await start(kernel, "import time; print(); time.sleep(600)")
        queued = asyncio.ensure_future(kernel.execute("ran = True", {}, lambda *_: None))
        await asyncio.sleep(0)
        await kernel.stop_running(grace=PATIENCE)
        assert (await running).content["ename"] == (await queued).content["ename"]
        assert await printed(kernel, "print('ran' in globals())") == "False"


async def test_flushed_text_shows_while_native_code_holds_the_gil(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        seen = []
        code = "for word in 'abc': print(word, flush=True)\nsum(range(10**15))"
        task = asyncio.ensure_future(kernel.execute(code, {}, lambda *m: seen.append(m[1]["text"])))
        await eventually(lambda: "".join(seen) == "a\nb\nc\n")
        await kernel.stop_running(grace=0.05)
        with pytest.raises(KernelDied):
            await task


async def test_a_forked_copy_of_the_kernel_ends_with_its_cell(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        code = "import os\nif os.fork(): print(os.wait()[1])\nelse: print('child')"
        assert await printed(kernel, code) == "child\n0"


async def test_a_cell_that_ignores_the_interrupt_is_killed(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        code = "import signal, time; signal.signal(2, signal.SIG_IGN); print(); time.sleep(600)"
        task, _ = await start(kernel, code)
        await kernel.stop_running(grace=0.05)
        with pytest.raises(KernelDied, match="SIGKILL"):
            await task
        assert not kernel.alive


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("os._exit(3)", "code 3"),
    ],
)
async def test_a_dead_kernel_says_how_it_died(tmp_path, code, message):
    async with open_kernel(tmp_path) as kernel:
        for _ in range(2):
            with pytest.raises(KernelDied, match=message):
                await run(kernel, f"import os; {code}")
        assert not kernel.connection_file.parent.exists()


async def test_input_is_asked_for_or_fails_clearly(tmp_path):
    async def answer(prompt, password):
        return None if prompt == "end" else f"{prompt}:{password}"

    async with open_kernel(tmp_path) as kernel:
        ran = await run(kernel, "import getpass; print(input('a'), getpass.getpass('b'))", answer)
        assert ran.text() == "a:False b:True\n"
        assert (await run(kernel, "input('end')", answer)).content["ename"] == "EOFError"
        assert (await run(kernel, "input()")).content["ename"] == "StdinNotImplementedError"


async def test_closing_flushes_files_that_a_cell_left_open(tmp_path, monkeypatch):
    monkeypatch.setattr("strata.kernels.client._SHUTDOWN_SECONDS", PATIENCE)
    async with open_kernel(tmp_path) as kernel:
        await printed(kernel, "log = open('log.txt', 'w'); log.write('kept');")
    assert (tmp_path / "log.txt").read_text() == "kept"


async def test_widgets_talk_both_ways_and_capture_output(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        unclaimed = []
        kernel.on_unclaimed = lambda msg_type, *_: unclaimed.append(msg_type)
        slider = await printed(
            kernel,
            "import ipywidgets\n"
            "view = ipywidgets.interactive(lambda x: print('x is', x), x=3)\n"
            "view.update(); print(view.children[0].model_id)",
        )
        shown = "print([output['text'] for output in view.out.outputs])"
        assert await printed(kernel, shown) == r"['x is 3\n']"
        data = {"method": "update", "state": {"value": 5}}
        kernel.send_comm("comm_msg", {"comm_id": slider, "data": data})
        assert await printed(kernel, shown) == r"['x is 5\n']"
        await eventually(lambda: unclaimed)
        assert set(unclaimed) == {"comm_msg"}


async def test_a_stock_jupyter_client_can_join(tmp_path):
    async with open_kernel(tmp_path) as kernel:
        await printed(kernel, "shared = 5")
        client = AsyncKernelClient(connection_file=str(kernel.connection_file))
        client.load_connection_file()
        client.start_channels()
        try:
            await client.wait_for_ready(PATIENCE)
            seen = []
            await client.execute_interactive("shared", output_hook=seen.append, timeout=PATIENCE)
            unseen = []
            await client.execute_interactive(
                "shared", silent=True, output_hook=unseen.append, timeout=PATIENCE
            )
        finally:
            client.stop_channels()
        kinds = [message["msg_type"] for message in seen]
        assert kinds == ["status", "execute_input", "execute_result", "status"]
        assert [message["msg_type"] for message in unseen] == ["status", "status"]
        assert seen[2]["content"]["data"]["text/plain"] == "5"
