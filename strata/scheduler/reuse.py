"""When a trace that still holds may also stand in for running its cell."""

from __future__ import annotations

import time

from strata.cache.trace import Trace
from strata.scheduler.steps import Step


def is_reusable(step: Step, trace: Trace, since: float) -> bool:
    """`since` is when the session began."""
    if step.always_runs:
        return False
    policy = step.cache
    match policy and policy.kind:
        case "forever":
            return True
        case "session":
            return trace.created >= since
        case "ttl" if policy:
            return time.time() - trace.created < (policy.ttl or 0)
    return not trace.volatile
