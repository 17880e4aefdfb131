"""A Python kernel's part in sending values to another kernel, and in loading values from one.

Stored pickles name `from_guest` and `_Unavailable`, so both stay here under those names.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from strata_kernel.exchange import pickles
from strata_kernel.exchange.to_r import to_r

OFFER = "strata_offer"  # A message that carries one value, or says why it cannot be sent.


def offer(form: str, names: Sequence[str]) -> None:
    """Publish each variable in an `OFFER` message, encoded for R or as a pickle."""
    from IPython import get_ipython

    shell = get_ipython()
    for name in names:
        try:
            content = (to_r if form == "r" else pickles.dumps)(shell.user_ns[name])
        except Exception as error:  # Pickling runs the value's own code.
            shell.kernel.iopub.publish(OFFER, {"name": name, "why": str(error)[:500]})
        else:
            shell.kernel.iopub.publish(OFFER, {"name": name}, None, [content])


def from_guest(content: bytes) -> Any:
    """Load a running kernel's pickle. An error would make its cell run again, so none is raised."""
    try:
        return pickles.loads(content)
    except Exception as error:
        return _Unavailable(f"{type(error).__name__}: {error}")


class _Unavailable:
    """A placeholder for a value that could not be loaded. Any use of it raises."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unavailable, (self._why,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._fail()

    def _fail(self, *_: object) -> NoReturn:
        raise RuntimeError(f"A value from the running kernel cannot be loaded here. {self._why}")

    __repr__ = __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __call__ = _fail
