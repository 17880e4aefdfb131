"""Cell code that lets a test see from outside whether, and how often, it runs."""

import fcntl

from tests.support.server import PATIENCE, eventually

_GATE_SCRIPT = """\
import fcntl, os, time
with open({held!r}, "w") as held:
    fcntl.flock(held, fcntl.LOCK_EX)
    open({entered!r}, "w").close()
    for _ in range(6000):
        if os.path.exists({released!r}):
            break
        time.sleep(0.05)
"""


class Gate:
    """Code that blocks until released. It holds a file lock meanwhile, so a test can tell
    whether it still runs without knowing which process runs it or how it gets stopped."""

    def __init__(self, directory):
        self._files = {name: directory / name for name in ("held", "entered", "released")}
        self.script = directory / "gate.py"
        self.script.write_text(_GATE_SCRIPT.format(**{k: str(v) for k, v in self._files.items()}))
        self.source = f"exec(open({str(self.script)!r}).read(), {{}})\n"

    def await_entry(self):
        eventually(self._files["entered"].exists, "the gated code to start")

    def is_running(self):
        with self._files["held"].open("a") as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def await_exit(self, timeout=PATIENCE):
        eventually(lambda: not self.is_running(), "the gated code to stop", timeout)

    def release(self):
        self._files["released"].touch()


class Tally:
    """A line of code that counts how often it really ran."""

    def __init__(self, path):
        self._path = path
        path.touch()
        self.source = f"print(end='.', file=open({str(path)!r}, 'a'), flush=True)\n"

    @property
    def count(self):
        return len(self._path.read_text())
