"""Strata: a notebook server whose ready cells show what a fresh run would show.

`strata.load` gives a notebook's value, and `strata.run` runs a whole notebook. The rest manage
named results. All are imported on first use, so that importing this package costs nothing.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from strata.api import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "CellFailed",
    "EnvironmentDiffers",
    "RunResult",
    "StrataError",
    "delete_result",
    "load",
    "named_results",
    "remove_alias",
    "result_details",
    "result_log",
    "run",
    "save",
    "set_alias",
]


def __getattr__(name: str) -> object:
    if "strata_kernel.tracer" in sys.modules:
        from strata_kernel import strata_module, tracer

        # In one of Strata's kernels, the server does the work.
        if tracer.current and name in strata_module.NAMES:
            return strata_module.NAMES[name]
    if name not in __all__:
        raise AttributeError(f"module 'strata' has no attribute {name!r}")
    if sys.platform == "win32":
        from strata.entry_points import WINDOWS

        raise OSError(WINDOWS)
    from strata import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
