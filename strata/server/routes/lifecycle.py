"""Finding, opening, closing and deleting notebooks."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata.notebook.discovery import discover as find_notebooks
from strata.notebook.discovery import notebook_folders
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol import replies, requests
from strata.notebook.protocol.state import Config, Opened
from strata.notebook.scaffold import create_notebook
from strata.server.channel import Channel
from strata.server.routing import Call
from strata.session.environment import EnvironmentChange
from strata.session.errors import EnvironmentBusy, Forbidden


async def config(call: Call) -> Config:
    """What this server offers the caller"""
    return await call.hub.config(call.caller)


async def discover(call: Call) -> replies.DiscoverReply:
    """List the notebooks in the caller's folder, newest first"""
    root = call.library.root
    notebooks = [
        replies.DiscoveredNotebook(
            path=str(found.path),
            name=found.name,
            notebook_id=found.notebook_id,
            updated_at=found.updated_at,
        )
        for found in await asyncio.to_thread(find_notebooks, root)
    ]
    return replies.DiscoverReply(root=str(root), notebooks=notebooks)


def validate_recents(call: Call, body: requests.RecentsRequest) -> replies.RecentsReply:
    """Keep the paths that are still notebooks"""
    return replies.RecentsReply(valid=call.library.notebooks_among(body.paths))


async def open_notebook(call: Call, body: requests.PathRequest) -> Opened:
    """Open a notebook, and wait for its environment

    A notebook that the caller has open already gives the same session, read from disk again.
    """
    channel = await call.hub.attach(call.library.resolve(body.path), call.caller)
    await channel.session.open()
    return Opened(**await opened_fields(call, channel))


async def create(call: Call, body: requests.CreateRequest) -> Opened:
    """Create a notebook and open it, while its environment is still being made"""
    target = call.library.place_for(body.parent_path, body.name)
    version = await offered_python(call, body.python_version)
    create_notebook(target.parent, body.name, version, owner(call), body.starter_cell)
    return Opened(**await open_new(call, target))


def list_sessions(call: Call) -> replies.SessionsReply:
    """List the open sessions"""
    sessions = [
        replies.SessionSummary(
            session_id=session.id,
            path=str(session.path),
            name=session.notebook.manifest.name,
            notebook_id=session.notebook.manifest.notebook_id,
            created_at=session.notebook.manifest.created_at,
            updated_at=session.notebook.manifest.updated_at,
        )
        for session in call.hub.registry.under()
    ]
    return replies.SessionsReply(sessions=sessions)


async def find_session(call: Call) -> Opened:
    """What opening this session's notebook returned, as it is now"""
    call.session.reload()
    return Opened(**await opened_fields(call, call.channel))


async def close(call: Call) -> replies.ClosedReply:
    """Close a session. Its results stay in the store"""
    await call.hub.registry.close(call.session)
    return replies.ClosedReply(session_id=call.session.id, path=str(call.session.path))


async def delete(call: Call) -> replies.DeletedReply:
    """Close a session and remove its notebook's folder"""
    session = call.session
    await _delete(call, session.path)
    name = session.notebook.manifest.name
    return replies.DeletedReply(path=str(session.path), session_id=session.id, name=name)


async def delete_by_path(call: Call, body: requests.PathRequest) -> replies.DeletedReply:
    """Remove a notebook's folder, open or not"""
    path = call.library.resolve(body.path)
    await _delete(call, path)
    return replies.DeletedReply(path=str(path))


async def quiesce(call: Call, body: requests.QuiesceRequest) -> replies.QuiesceReply:
    """Bring a notebook to rest, and refuse writes until it is released"""
    return await _quiesce(call, call.session.path, body)


def release(call: Call) -> replies.ReleaseReply:
    """End a notebook's quiesce hold"""
    return _release(call, call.session.path)


async def quiesce_project(
    call: Call, body: requests.QuiesceRequest, path: str
) -> replies.QuiesceReply:
    """Bring every notebook under a folder to rest, open or not"""
    return await _quiesce(call, call.library.resolve(path), body)


def release_project(call: Call, path: str) -> replies.ReleaseReply:
    """End a folder's quiesce hold"""
    return _release(call, call.library.resolve(path))


async def offered_python(call: Call, version: str | None) -> str:
    offered = await call.hub.python_versions()
    if version and version not in offered:
        raise InvalidEdit(f"this server offers Python {', '.join(offered)}, not {version!r}")
    return version or offered[0]


def owner(call: Call) -> str | None:
    settings = call.hub.settings
    if settings.is_service or not settings.personal_mode_user_header:
        return None
    return call.headers.get(settings.personal_mode_user_header, "").strip() or None


async def open_new(call: Call, path: Path) -> dict[str, Any]:
    """Open a notebook that was just made, without waiting for its first sync."""
    channel = await call.hub.attach(path, call.caller)
    environment = channel.session.environment
    environment.refresh()
    if environment.needs_sync:
        with suppress(EnvironmentBusy, Forbidden):  # The snapshot says why there is none.
            environment.start(EnvironmentChange("sync"))
    return await opened_fields(call, channel)


async def opened_fields(call: Call, channel: Channel) -> dict[str, Any]:
    offer = await call.hub.config(call.caller)
    session, views = channel.session, channel.views
    session.check_open()
    place = {"session_id": session.id, "path": str(session.path), "dag": views.dag()}
    return vars(offer) | views.state_fields() | place


async def _delete(call: Call, path: Path) -> None:
    if path == call.library.root:
        raise InvalidEdit("the storage folder itself cannot be deleted")
    await call.hub.registry.delete(path)


async def _quiesce(call: Call, path: Path, body: requests.QuiesceRequest) -> replies.QuiesceReply:
    cancelled = await call.hub.registry.quiesce(path, body.timeout_seconds, body.max_hold_seconds)
    return replies.QuiesceReply(
        path=str(path),
        notebooks=await asyncio.to_thread(lambda: list(map(str, notebook_folders(path)))),
        cancelled_cells={str(folder): cells for folder, cells in cancelled.items()},
        hold_expires_in_seconds=body.max_hold_seconds,
    )


def _release(call: Call, path: Path) -> replies.ReleaseReply:
    return replies.ReleaseReply(path=str(path), released=call.hub.registry.holds.release(path))
