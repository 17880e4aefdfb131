"""What the kernel-side code of a cell kind may use while its cell runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython import get_ipython

from strata_kernel import tracer
from strata_kernel.common.records import Request
from strata_kernel.kernel import questions
from strata_kernel.kernel.iopub import current_request

if TYPE_CHECKING:
    from strata_kernel.tracer import Tracer
    from strata_kernel.tracing.files import IOTracer


class CellError(Exception):
    """An error that fails the cell with its message and no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def request() -> Request:
    run = _tracer().cell
    return run.request if run else {}


def arguments() -> dict[str, Any]:
    """The running program's `arguments`."""
    return request().get("arguments", {})


def ask(service: str, question: Any = None) -> Any:
    """Wait for one of the program's services to answer. Any thread may ask. Raises `CellError`."""
    _tracer()
    kernel, parent = get_ipython().kernel, current_request().message
    answer, error = questions.ask(kernel, parent, service, question)
    if error is not None:
        raise CellError(error)
    return answer


def mount_path(name: str) -> Path:
    """The value of a mount's variable. A writable mount's folder is made if it is missing."""
    mount = next(each for each in request()["mounts"] if each["name"] == name)
    path = Path(mount["path"])
    if request().get("observe", True) and not path.exists():
        if not mount["writable"]:
            raise CellError(f"Mount {name}: there is no folder {path}. Check its uri.")
        path.mkdir(parents=True)
    return path


def io_tracer() -> IOTracer:
    """The tracer of the cell's I/O, for code that must record what audit hooks cannot see."""
    return _tracer().io


def _tracer() -> Tracer:
    if tracer.current is None:
        raise CellError(questions.ENDED)
    return tracer.current
