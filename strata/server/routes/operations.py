"""What a load balancer, a monitor, a developer or an MCP client asks of the server itself."""

from __future__ import annotations

import asyncio
import json
import os
from importlib import import_module

from strata.notebook.protocol.replies import Health
from strata.server.errors import HttpError
from strata.server.routing import Download, RouteRequest, WithStatus


def health(request: RouteRequest) -> Health:
    """Whether the server answers"""
    return Health(status="ok")


async def readiness(request: RouteRequest) -> Health | WithStatus:
    """Whether the server can open and save notebooks"""
    server = request.server
    storage = server.settings.notebook_storage_dir
    checks = {"storage": os.access(storage, os.R_OK | os.X_OK)}
    checks["space"] = server.disk.has_room_for_saves(storage) or await server.keep_disk_floor()
    if all(checks.values()):
        return Health(status="ready", checks=checks)
    return WithStatus(503, Health(status="unavailable", checks=checks))


def metrics(request: RouteRequest) -> Download:
    """Counts in Prometheus's text format"""
    broadcasters = request.server.broadcasters.values()
    running = sum(bool(each.session.runs.current) for each in broadcasters)
    gauges = {
        "strata_sessions": ("Open sessions", len(broadcasters)),
        "strata_sockets": ("Open sockets", sum(len(each.connections) for each in broadcasters)),
        "strata_runs": ("Runs in progress", running),
    }
    text = request.server.metrics.exposition(gauges)
    return Download(text, "text/plain; version=0.0.4; charset=utf-8")


async def openapi(request: RouteRequest) -> Download:
    """This description of the API"""
    description = await asyncio.shield(request.server.description)
    return Download(json.dumps(description).encode(), "application/json")


async def mcp(request: RouteRequest, body: bytes) -> WithStatus:
    if not request.server.settings.mcp_enabled:
        raise HttpError(404, "MCP is off; start the server with STRATA_MCP_ENABLED=true")
    transport = await asyncio.to_thread(import_module, "strata.server.mcp")  # It takes a second.
    return await transport.exchange(request, body)
