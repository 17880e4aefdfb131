"""Finding, opening, closing and deleting notebooks."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata.notebook.discovery import discover as find_notebooks
from strata.notebook.discovery import is_notebook, notebook_paths
from strata.notebook.errors import InvalidEdit, NotANotebook, NotebookError
from strata.notebook.git import last_update
from strata.notebook.locations import is_single_file
from strata.notebook.protocol import replies, requests
from strata.notebook.protocol.state import Config, Opened
from strata.notebook.scaffold import create_notebook
from strata.server.broadcaster import Broadcaster
from strata.server.routing import RouteRequest
from strata.session.environment import EnvironmentChange
from strata.session.errors import EnvironmentBusy, Forbidden


async def config(request: RouteRequest) -> Config:
    """What this server offers the caller"""
    return await request.server.config(request.caller)


async def discover(request: RouteRequest) -> replies.DiscoverReply:
    """List the notebooks in the caller's folder, newest first"""
    root = request.storage.root
    notebooks = [
        replies.DiscoveredNotebook(
            path=str(found.path),
            name=found.name,
            notebook_id=found.notebook_id,
            updated_at=found.updated_at,
            edited_at=found.edited_at,
            is_file=is_single_file(found.path) or None,
        )
        for found in await asyncio.to_thread(find_notebooks, root)
        if await _is_listed(request, found.path)
    ]
    return replies.DiscoverReply(root=str(root), notebooks=notebooks)


async def validate_recents(
    request: RouteRequest, body: requests.RecentsRequest
) -> replies.RecentsReply:
    """Keep the paths that are still notebooks"""
    storage, valid = request.storage, []
    for path in body.paths:
        with suppress(InvalidEdit):
            if is_notebook(real := storage.resolve(path)) and await _is_listed(request, real):
                valid.append(path)
    return replies.RecentsReply(valid=valid)


async def open_notebook(request: RouteRequest, body: requests.PathRequest) -> Opened:
    """Open a notebook, and wait for its environment

    A notebook that the caller has open already gives the same session, read from disk again.
    """
    path = request.storage.resolve(body.path)
    broadcaster = await request.server.open_session(path, request.caller)
    await broadcaster.session.open()
    return Opened(**await opened_fields(request, broadcaster))


async def view_notebook(request: RouteRequest, body: requests.PathRequest) -> Opened:
    """Open a notebook to read it. Nothing is installed, and no code runs in this session"""
    path = request.storage.resolve(body.path)
    broadcaster = await request.server.open_session(path, request.caller, to_read=True)
    await broadcaster.session.open(sync=False)
    return Opened(**await opened_fields(request, broadcaster))


async def create(request: RouteRequest, body: requests.CreateRequest) -> Opened:
    """Create a notebook and open it, while its environment is still being made"""
    target = request.storage.path_for_new(body.parent_path, body.name)
    version = await offered_python(request, body.python_version)
    details = body.name, version, owner(request), body.starter_cell
    request.server.disk.saving(
        request.storage.root, lambda: create_notebook(target.parent, *details)
    )
    return Opened(**await open_new(request, target))


def list_sessions(request: RouteRequest) -> replies.SessionsReply:
    """List the open sessions"""
    sessions = [
        replies.SessionSummary(
            session_id=session.id,
            path=str(session.path),
            name=session.notebook.manifest.name,
            notebook_id=session.notebook.manifest.notebook_id,
            created_at=session.notebook.manifest.created_at,
            updated_at=last_update(session.path, session.notebook.manifest.updated_at),
        )
        for session in request.server.registry.sessions()
        if request.caller.may_see(session.notebook.manifest.owner)
    ]
    return replies.SessionsReply(sessions=sessions)


async def find_session(request: RouteRequest) -> Opened:
    """What opening this session's notebook returned, as it is now"""
    request.session.document.reload()
    return Opened(**await opened_fields(request, request.broadcaster))


async def close(request: RouteRequest) -> replies.ClosedReply:
    """Close a session. Its results stay in the store"""
    await request.server.registry.close(request.session)
    return replies.ClosedReply(session_id=request.session.id, path=str(request.session.path))


async def delete(request: RouteRequest) -> replies.DeletedReply:
    """Close a session and remove its notebook"""
    session = request.session
    await _delete(request, session.path)
    name = session.notebook.manifest.name
    return replies.DeletedReply(path=str(session.path), session_id=session.id, name=name)


async def delete_by_path(request: RouteRequest, body: requests.PathRequest) -> replies.DeletedReply:
    """Remove a notebook's folder, or its file and state, open or not"""
    path = request.storage.resolve(body.path)
    await _delete(request, path)
    return replies.DeletedReply(path=str(path))


async def quiesce(request: RouteRequest, body: requests.QuiesceRequest) -> replies.QuiesceReply:
    """Bring a notebook to rest, and refuse writes until it is released"""
    return await _quiesce(request, request.session.path, body)


def release(request: RouteRequest) -> replies.ReleaseReply:
    """End a notebook's quiesce hold"""
    return _release(request, request.session.path)


async def quiesce_project(
    request: RouteRequest, body: requests.QuiesceRequest, path: str
) -> replies.QuiesceReply:
    """Bring every notebook under a folder to rest, open or not"""
    return await _quiesce(request, request.storage.resolve(path), body)


def release_project(request: RouteRequest, path: str) -> replies.ReleaseReply:
    """End a folder's quiesce hold"""
    return _release(request, request.storage.resolve(path))


async def offered_python(request: RouteRequest, version: str | None) -> str:
    offered = await request.server.python_versions()
    if version and version not in offered:
        raise InvalidEdit(f"this server offers Python {', '.join(offered)}, not {version!r}")
    return version or offered[0]


def owner(request: RouteRequest) -> str | None:
    return request.caller.sees_only or None


async def open_new(request: RouteRequest, path: Path) -> dict[str, Any]:
    """Open a notebook that was just made, without waiting for its first sync."""
    broadcaster = await request.server.open_session(path, request.caller)
    environment = broadcaster.session.environment
    environment.refresh()
    if environment.needs_sync:
        with suppress(EnvironmentBusy, Forbidden):  # The snapshot says why there is none.
            environment.start(EnvironmentChange("sync"))
    return await opened_fields(request, broadcaster)


async def opened_fields(request: RouteRequest, broadcaster: Broadcaster) -> dict[str, Any]:
    offer = await request.server.config(request.caller)
    session, views = broadcaster.session, broadcaster.views
    session.document.check_open()
    place = {"session_id": session.id, "path": str(session.path), "dag": views.dag()}
    return vars(offer) | views.state_fields() | place


async def _is_listed(request: RouteRequest, path: Path) -> bool:
    """One whose owner cannot be read stays listed, so that its owner can see what is wrong."""
    try:
        await request.server.check_visible(path, request.caller)
    except NotebookError as error:
        return not isinstance(error, NotANotebook)
    return True


async def _delete(request: RouteRequest, path: Path) -> None:
    if path == request.storage.root:
        raise InvalidEdit("the storage folder itself cannot be deleted")
    await request.server.check_visible(path, request.caller)
    await request.server.registry.delete(path)


async def _quiesce(
    request: RouteRequest, path: Path, body: requests.QuiesceRequest
) -> replies.QuiesceReply:
    cancelled = await request.server.registry.quiesce(
        path, body.timeout_seconds, body.max_hold_seconds
    )
    return replies.QuiesceReply(
        path=str(path),
        notebooks=await asyncio.to_thread(lambda: list(map(str, notebook_paths(path)))),
        cancelled_cells={str(folder): cells for folder, cells in cancelled.items()},
        hold_expires_in_seconds=body.max_hold_seconds,
    )


def _release(request: RouteRequest, path: Path) -> replies.ReleaseReply:
    released = request.server.registry.holds.release(path)
    return replies.ReleaseReply(path=str(path), released=released)
