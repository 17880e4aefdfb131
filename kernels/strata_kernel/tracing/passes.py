"""The end of one pass of a loop."""

from __future__ import annotations

from typing import Any

from strata_kernel.common.records import Report
from strata_kernel.displays import describe


def conclude_pass(carry: str, until: str | None, namespace: dict[str, Any]) -> Report:
    """Whether the loop is done and what its carry is like, or else an error."""
    if carry not in namespace:
        return {"error": f"The loop carries {carry}, and neither it nor a cell above sets that."}
    try:
        done = until is not None and bool(eval(until, namespace))
    except BaseException as error:  # An interrupt included: the pass must still be wound up.
        return {"error": f"@loop_until {until}: {type(error).__name__}: {error}"}
    described = describe(namespace[carry], {})
    return {
        "notes": {"done": done} | {k: described.get(k) for k in ("content_type", "rows", "table")}
    }
