"""The right answer: what each cell prints when plain IPython runs them all from the top.

Run as a script, this is the process that does so. It forks for each notebook, so every run starts
from the same clean interpreter, and none of Strata's code is loaded in it.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass

IMPORTED_AHEAD = ("pandas", "matplotlib.pyplot")


@dataclass(frozen=True)
class Printed:
    stdout: str
    error: str


class Oracle:
    def __init__(self, imported_ahead=IMPORTED_AHEAD):
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, *imported_ahead],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"MPLBACKEND": "agg", "PYTHONHASHSEED": "0"},
            text=True,
        )

    def run(self, sources, folder):
        """What each of {name: source} prints or raises. It goes on past an error."""
        print(json.dumps([sources, str(folder)]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        return {name: Printed(*printed) for name, printed in answer.items()}

    def close(self):
        self._process.communicate()


def plain_newlines(text):
    """Shell lines run on a terminal, which ends lines with CR LF."""
    return text.replace("\r\n", "\n")


def _run(shell, sources, folder):
    os.chdir(folder)
    sys.path.insert(0, "")
    answer = {}
    for name, source in sources.items():
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            result = shell.run_cell(source, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        answer[name] = plain_newlines(stdout.getvalue()), repr(error) if error else ""
    return answer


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
    shell.displayhook.write_format_data = shell.display_pub.publish = lambda *_, **__: None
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
