"""The right answer: what each cell shows when plain IPython runs them all from the top.

Run as a script, this is the process behind `Oracle`. It forks for each notebook, so every run
starts from the same clean interpreter, and none of Strata's code is loaded in it.
"""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass

IMPORTED_AHEAD = ("pandas", "matplotlib.pyplot")
INLINE_BACKEND = "module://matplotlib_inline.backend_inline"
KERNEL_PATIENCE = 180


@dataclass(frozen=True)
class Printed:
    """What one cell showed. `displays` has the plain text of its displays and its result."""

    stdout: str
    error: str
    displays: list


class Oracle:
    """A bare IPython shell, which answers in milliseconds."""

    def __init__(self, imported_ahead=IMPORTED_AHEAD):
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, *imported_ahead],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"MPLBACKEND": INLINE_BACKEND, "PYTHONHASHSEED": "0"},
            text=True,
        )

    def run(self, sources, folder):
        """What each of {name: source} prints or raises. It goes on past an error."""
        print(json.dumps([sources, str(folder)]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        return {name: Printed(*printed) for name, printed in answer.items()}

    def close(self):
        self._process.communicate()


class KernelOracle:
    """A new ipykernel for each run, for libraries that can tell one from a bare shell."""

    def __init__(self, home):
        dropped = ("XDG_", "IPYTHONDIR", "MPLBACKEND")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        self._env = inherited | {"HOME": str(home), "PYTHONHASHSEED": "0"}

    def run(self, sources, folder):
        # Not at the top, since the other oracle's process must stay as plain as it can.
        from jupyter_client import KernelManager
        from jupyter_client.kernelspec import KernelSpecManager

        # With no folders to search, "python3" means this interpreter.
        manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",  # Two test workers could pick the same free port.
            ip=os.path.join(self._env["HOME"], "k"),
        )
        manager.start_kernel(
            cwd=folder, env=self._env, extra_arguments=["--HistoryManager.enabled=False"]
        )
        client, outputs, results = manager.client(), _Outputs(), {}
        try:
            client.start_channels()
            client.wait_for_ready(KERNEL_PATIENCE)
            for name, source in sources.items():
                outputs.start_cell(name)
                reply = client.execute_interactive(
                    source,
                    allow_stdin=False,
                    stop_on_error=False,
                    timeout=KERNEL_PATIENCE,
                    output_hook=lambda message: outputs.add(
                        message["msg_type"], message["content"]
                    ),
                )["content"]
                failed = reply["status"] != "ok"
                results[name] = f"{reply['ename']}: {reply['evalue']}" if failed else ""
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        return {name: Printed(*shown) for name, shown in outputs.with_errors(results).items()}


class _Outputs:
    """Each cell's output area, kept from Jupyter's messages as a front end keeps it."""

    def __init__(self):
        self._stdout, self._displays = {}, {}

    def start_cell(self, name):
        self._cell, self._clear_next = name, False
        self._stdout[name], self._displays[name] = "", []

    def add(self, kind, content):
        if kind == "clear_output" and content["wait"]:
            self._clear_next = True
        elif kind == "clear_output" or (
            self._clear_next and kind in ("stream", "display_data", "execute_result")
        ):
            self.start_cell(self._cell)
        if kind == "stream" and content["name"] == "stdout":
            self._stdout[self._cell] += content["text"]
        elif kind in ("display_data", "execute_result", "update_display_data"):
            display_id = (content.get("transient") or {}).get("display_id")
            text = content["data"].get("text/plain", "")
            for displays in self._displays.values():
                displays[:] = [(i, text if i and i == display_id else old) for i, old in displays]
            if kind != "update_display_data":
                self._displays[self._cell].append((display_id, text))

    def with_errors(self, errors):
        """The fields of each cell's `Printed`."""
        return {
            name: (plain_newlines(self._stdout[name]), error, [t for _, t in self._displays[name]])
            for name, error in errors.items()
        }


def plain_newlines(text):
    """Shell lines run on a terminal, which ends lines with CR LF."""
    return text.replace("\r\n", "\n")


def _run(shell, sources, folder):
    os.chdir(folder)
    sys.path.insert(0, "")
    outputs, errors = _Outputs(), {}
    sys.stdout = stdout = io.StringIO()  # One for all cells, since a cell may keep or replace it.

    def publish(data, metadata=None, *, transient=None, update=False, **_):
        kind = "update_display_data" if update else "display_data"
        outputs.add(kind, {"data": data, "transient": transient})

    shell.displayhook.write_format_data = shell.display_pub.publish = publish
    for name, source in sources.items():
        outputs.start_cell(name)
        result = shell.run_cell(source, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        outputs.add("stream", {"name": "stdout", "text": stdout.getvalue()})
        stdout.seek(0)
        stdout.truncate()
        errors[name] = repr(error) if error else ""
    return outputs.with_errors(errors)


def _serve():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    for module in sys.argv[1:]:
        __import__(module)
    sys.dont_write_bytecode = True
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    # As in a kernel, results and tracebacks are no part of what a cell prints.
    shell.showtraceback = shell.showsyntaxerror = lambda *_, **__: None
    shell.displayhook.write_output_prompt = shell.displayhook.finish_displayhook = lambda: None
    shell.enable_gui = lambda gui=None: None  # Inline figures need no event loop.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        if not (child := os.fork()):
            print(json.dumps(_run(shell, *json.loads(line))), file=answers, flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            sys.exit("a cell killed the oracle")


if __name__ == "__main__":
    _serve()
