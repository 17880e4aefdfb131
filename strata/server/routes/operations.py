"""What a load balancer, a monitor or a developer asks of the server itself."""

from __future__ import annotations

import asyncio
import json
import os

from strata.notebook.protocol.replies import Health
from strata.server.routing import Call, Download, WithStatus


def health(call: Call) -> Health:
    """Whether the server answers"""
    return Health(status="ok")


def readiness(call: Call) -> Health | WithStatus:
    """Whether the server can open notebooks"""
    storage = call.hub.settings.notebook_storage_dir
    checks = {"storage": os.access(storage, os.R_OK | os.X_OK)}
    if all(checks.values()):
        return Health(status="ready", checks=checks)
    return WithStatus(503, Health(status="unavailable", checks=checks))


def metrics(call: Call) -> Download:
    """Counts in Prometheus's text format"""
    channels = call.hub.channels.values()
    gauges = {
        "strata_sessions": ("Open sessions", len(channels)),
        "strata_sockets": ("Open sockets", sum(len(each.connections) for each in channels)),
        "strata_runs": (
            "Runs in progress",
            sum(bool(each.session.runs.current) for each in channels),
        ),
    }
    return Download(call.hub.metrics.exposition(gauges), "text/plain; version=0.0.4; charset=utf-8")


async def openapi(call: Call) -> Download:
    """This description of the API"""
    description = await asyncio.shield(call.hub.description)
    return Download(json.dumps(description).encode(), "application/json")
