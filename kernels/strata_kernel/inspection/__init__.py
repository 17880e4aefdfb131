"""What the server asks of a scratch kernel. Nothing here runs in the kernel that cells use."""

from __future__ import annotations

import importlib
import json
import sys
from typing import Any

ANSWER_MIME = "application/vnd.strata.answer+json"


def call_code(function: str, arguments: dict[str, Any], tools: str | None) -> str:
    """Code that calls `module.function` of this package, and binds no name."""
    request = json.dumps([function, arguments, tools])
    return f"__import__({__name__!r}, fromlist=['serve']).serve({request!r})"


def serve(request: str) -> None:
    function, arguments, tools = json.loads(request)
    if tools and tools not in sys.path:
        from strata_kernel import installed

        installed.add_root(tools)
        sys.path.append(tools)
        importlib.invalidate_caches()
    module, _, name = function.partition(".")
    answer(getattr(importlib.import_module(f"{__name__}.{module}"), name)(**arguments))


def answer(value: Any) -> None:
    """Send a value at once, so that it arrives even if the kernel does not outlive the call."""
    shell().display_pub.publish({ANSWER_MIME: json.dumps(value)})


def shell() -> Any:
    from IPython.core.getipython import get_ipython

    return get_ipython()
