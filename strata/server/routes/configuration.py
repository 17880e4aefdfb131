"""A notebook's settings. A route that names no entry replaces the whole setting."""

from __future__ import annotations

import asyncio

from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.notebook.protocol import replies, requests
from strata.notebook.protocol.cells import CellView
from strata.notebook.protocol.state import Catalog
from strata.server.routing import RouteRequest
from strata.session import listings
from strata.session.secrets import mask_specs, mask_table


async def set_name(request: RouteRequest, body: requests.NameRequest) -> replies.NameReply:
    """Rename the notebook. Its folder keeps its name"""
    await request.session.configuration.set_name(body.name)
    manifest = request.session.notebook.manifest
    return replies.NameReply(notebook_id=manifest.notebook_id, name=manifest.name)


async def set_env(request: RouteRequest, body: requests.EnvRequest) -> replies.EnvReply:
    """Set the variables that cells see. Secrets stay in the session's memory"""
    await request.session.configuration.set_env(body.env)
    return _env(request)


async def put_variable(
    request: RouteRequest, body: requests.VariableRequest, name: str | None = None
) -> replies.EnvReply:
    """Add one variable, or replace the one that the path names"""
    await request.session.configuration.replace_variable(name, (body.name, body.value), body.secret)
    return _env(request)


async def remove_variable(request: RouteRequest, name: str) -> replies.EnvReply:
    """Remove one variable"""
    await request.session.configuration.replace_variable(name, None)
    return _env(request)


def set_parameters(request: RouteRequest, body: requests.ParametersRequest) -> CellView:
    """Set fields of the parameters form. It runs nothing, and gives the parameters cell"""
    return request.views.cell(request.session.parameter_form.update(body.values).id)


async def set_timeout(request: RouteRequest, body: requests.TimeoutRequest) -> replies.TimeoutReply:
    """Set how long a cell may run"""
    await request.session.configuration.set_timeout(body.timeout)
    timeout = request.session.notebook.manifest.timeout
    return replies.TimeoutReply(timeout=timeout, cells=request.views.cells())


async def set_run_on_save(
    request: RouteRequest, body: requests.RunOnSaveRequest
) -> replies.RunOnSaveReply:
    """Choose whether saving a cell's file runs it"""
    await request.session.configuration.set_run_on_save(body.run_on_save)
    return replies.RunOnSaveReply(run_on_save=request.session.notebook.manifest.run_on_save)


async def set_ai(request: RouteRequest, body: requests.AiRequest) -> replies.AiReply:
    """Set or clear the notebook's model"""
    await request.session.configuration.set_ai_model(body.model)
    return replies.AiReply(ai=request.views.ai())


async def set_mounts(request: RouteRequest, body: requests.MountsRequest) -> replies.MountsReply:
    """Set the mounts"""
    await request.session.configuration.set_mounts(body.mounts)
    return _mounts(request)


async def put_mount(
    request: RouteRequest, body: MountSpec, name: str | None = None
) -> replies.MountsReply:
    """Add one mount, or replace the one that the path names"""
    await request.session.configuration.replace_spec("mount", name, body)
    return _mounts(request)


async def remove_mount(request: RouteRequest, name: str) -> replies.MountsReply:
    """Remove one mount"""
    await request.session.configuration.replace_spec("mount", name, None)
    return _mounts(request)


def connections(request: RouteRequest) -> replies.ConnectionsReply:
    """The database connections"""
    request.session.document.reload()
    return replies.ConnectionsReply(**request.views.connection_fields())


async def connection_schema(request: RouteRequest, name: str) -> replies.SchemaReply:
    """A connection's tables and their columns"""
    return await listings.database_schema(request.session, name)


async def set_connections(
    request: RouteRequest, body: requests.ConnectionsRequest
) -> replies.SavedConnectionsReply:
    """Set the database connections. An `auth` value that is not `${VAR}` is saved blank"""
    await request.session.configuration.set_connections(body.connections)
    return _connections(request)


async def put_connection(
    request: RouteRequest, body: ConnectionSpec, name: str | None = None
) -> replies.SavedConnectionsReply:
    """Add one connection, or replace the one that the path names"""
    await request.session.configuration.replace_spec("connection", name, body)
    return _connections(request)


async def remove_connection(request: RouteRequest, name: str) -> replies.SavedConnectionsReply:
    """Remove one connection"""
    await request.session.configuration.replace_spec("connection", name, None)
    return _connections(request)


async def workers(request: RouteRequest, query: requests.WorkersQuery) -> Catalog:
    """Where cells can run"""
    request.session.document.reload()
    await listings.probe_workers(request.session, again=query.refresh)
    return Catalog(**listings.catalog_fields(request.session))


async def set_workers(request: RouteRequest, body: requests.WorkersRequest) -> replies.WorkersReply:
    """Declare the workers"""
    await request.session.configuration.set_workers(body.workers)
    return _workers(request)


async def put_worker(
    request: RouteRequest, body: WorkerSpec, name: str | None = None
) -> replies.WorkersReply:
    """Add one worker, or replace the one that the path names"""
    await request.session.configuration.replace_spec("worker", name, body)
    return _workers(request)


async def remove_worker(request: RouteRequest, name: str) -> replies.WorkersReply:
    """Remove one worker"""
    await request.session.configuration.replace_spec("worker", name, None)
    return _workers(request)


async def set_worker(request: RouteRequest, body: requests.WorkerRequest) -> replies.WorkerReply:
    """Choose the default worker"""
    await request.session.configuration.set_worker(body.worker)
    worker = request.session.notebook.manifest.worker
    return replies.WorkerReply(
        **listings.catalog_fields(request.session), worker=worker, cells=request.views.cells()
    )


async def kernels(request: RouteRequest) -> replies.KernelsReply:
    """The Jupyter kernels that are installed on the server"""
    return replies.KernelsReply(kernels=await asyncio.to_thread(listings.installed_kernels))


async def set_kernel(request: RouteRequest, body: requests.KernelRequest) -> replies.KernelReply:
    """Choose the notebook's Jupyter kernel. With none, cells run in its own Python"""
    await request.session.configuration.set_kernel(body.kernel)
    kernel = mask_table(request.session.notebook.manifest.kernel)
    return replies.KernelReply(kernel=kernel, cells=request.views.cells())


async def choose_variant(
    request: RouteRequest, body: requests.VariantGroupRequest, group: str
) -> replies.VariantsReply:
    """Choose a group's active variant, its mode, or both"""
    await request.session.cells.choose_variant(group, body.active, body.mode)
    return replies.VariantsReply(
        variant_groups=request.views.variant_groups(), cells=request.views.cells()
    )


async def add_variant(
    request: RouteRequest, body: requests.AuthorRequest, group: str
) -> replies.NewVariantReply:
    """Copy a group's active variant, and activate the copy"""
    cell = await request.session.cells.add_variant(group, request.caller.identity(body.author))
    return replies.NewVariantReply(
        new_variant_name=request.session.notebook.variants[group].members[cell.id],
        new_cell_id=cell.id,
        variant_groups=request.views.variant_groups(),
        cells=request.views.cells(),
    )


async def set_secret_manager(
    request: RouteRequest, body: requests.SecretManagerRequest
) -> replies.EnvReply:
    """Say where secrets are fetched from. An empty body removes the block"""
    routing = {key: value for key, value in body if value}
    await request.session.configuration.set_secret_manager(routing)
    return _env(request)


async def refresh_secrets(request: RouteRequest) -> replies.EnvReply:
    """Fetch from the secret manager again. A failure is in `env_fetch_error`"""
    request.session.document.reload()
    await request.session.configuration.refresh_secrets()
    return _env(request)


def _env(request: RouteRequest) -> replies.EnvReply:
    return replies.EnvReply(**request.views.env_fields(), cells=request.views.cells())


def _mounts(request: RouteRequest) -> replies.MountsReply:
    mounts = mask_specs(request.session.notebook.manifest.mounts)
    return replies.MountsReply(mounts=mounts, cells=request.views.cells())


def _connections(request: RouteRequest) -> replies.SavedConnectionsReply:
    return replies.SavedConnectionsReply(
        **request.views.connection_fields(), cells=request.views.cells()
    )


def _workers(request: RouteRequest) -> replies.WorkersReply:
    declared = mask_specs(request.session.notebook.manifest.workers)
    return replies.WorkersReply(
        **listings.catalog_fields(request.session), configured_workers=declared
    )
