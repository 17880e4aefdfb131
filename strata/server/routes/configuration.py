"""A notebook's settings. Each PUT replaces the whole setting, and answers only the caller."""

from __future__ import annotations

import asyncio

from strata.notebook.protocol import replies, requests
from strata.notebook.protocol.state import Catalog
from strata.server.routing import Call
from strata.session.connections import schema
from strata.session.kernels import installed_kernels
from strata.session.masking import mask_specs, mask_table
from strata.session.views.workers import catalog_fields, probe_workers


async def set_name(call: Call, body: requests.NameRequest) -> replies.NameReply:
    """Rename the notebook. Its folder keeps its name"""
    await call.session.configuration.set_name(body.name)
    manifest = call.session.notebook.manifest
    return replies.NameReply(notebook_id=manifest.notebook_id, name=manifest.name)


async def set_env(call: Call, body: requests.EnvRequest) -> replies.EnvReply:
    """Set the variables that cells see. Secrets stay in the session's memory"""
    await call.session.configuration.set_env(body.env)
    return _env(call)


async def set_timeout(call: Call, body: requests.TimeoutRequest) -> replies.TimeoutReply:
    """Set how long a cell may run"""
    await call.session.configuration.set_timeout(body.timeout)
    timeout = call.session.notebook.manifest.timeout
    return replies.TimeoutReply(timeout=timeout, cells=call.views.cells())


async def set_run_on_save(call: Call, body: requests.RunOnSaveRequest) -> replies.RunOnSaveReply:
    """Choose whether saving a cell's file runs it"""
    await call.session.configuration.set_run_on_save(body.run_on_save)
    return replies.RunOnSaveReply(run_on_save=call.session.notebook.manifest.run_on_save)


async def set_ai(call: Call, body: requests.AiRequest) -> replies.AiReply:
    """Set or clear the notebook's model"""
    await call.session.configuration.set_ai_model(body.model)
    return replies.AiReply(ai=call.views.ai())


async def set_mounts(call: Call, body: requests.MountsRequest) -> replies.MountsReply:
    """Set the mounts"""
    await call.session.configuration.set_mounts(body.mounts)
    mounts = mask_specs(call.session.notebook.manifest.mounts)
    return replies.MountsReply(mounts=mounts, cells=call.views.cells())


def connections(call: Call) -> replies.ConnectionsReply:
    """The database connections"""
    call.session.reload()
    return replies.ConnectionsReply(**call.views.connection_fields())


async def connection_schema(call: Call, name: str) -> replies.SchemaReply:
    """A connection's tables and their columns"""
    return await schema(call.session, name)


async def set_connections(
    call: Call, body: requests.ConnectionsRequest
) -> replies.SavedConnectionsReply:
    """Set the database connections. An `auth` value that is not `${VAR}` is saved blank"""
    await call.session.configuration.set_connections(body.connections)
    return replies.SavedConnectionsReply(**call.views.connection_fields(), cells=call.views.cells())


async def workers(call: Call, query: requests.WorkersQuery) -> Catalog:
    """Where cells can run"""
    call.session.reload()
    await probe_workers(call.session, again=query.refresh)
    return Catalog(**catalog_fields(call.session))


async def set_workers(call: Call, body: requests.WorkersRequest) -> replies.WorkersReply:
    """Declare the workers"""
    await call.session.configuration.set_workers(body.workers)
    declared = mask_specs(call.session.notebook.manifest.workers)
    return replies.WorkersReply(**catalog_fields(call.session), configured_workers=declared)


async def set_worker(call: Call, body: requests.WorkerRequest) -> replies.WorkerReply:
    """Choose the default worker"""
    await call.session.configuration.set_worker(body.worker)
    worker = call.session.notebook.manifest.worker
    return replies.WorkerReply(
        **catalog_fields(call.session), worker=worker, cells=call.views.cells()
    )


async def kernels(call: Call) -> replies.KernelsReply:
    """The Jupyter kernels that are installed on the server"""
    return replies.KernelsReply(kernels=await asyncio.to_thread(installed_kernels))


async def set_kernel(call: Call, body: requests.KernelRequest) -> replies.KernelReply:
    """Choose the notebook's Jupyter kernel. With none, cells run in its own Python"""
    await call.session.configuration.set_kernel(body.kernel)
    kernel = mask_table(call.session.notebook.manifest.kernel)
    return replies.KernelReply(kernel=kernel, cells=call.views.cells())


async def choose_variant(
    call: Call, body: requests.VariantGroupRequest, group: str
) -> replies.VariantsReply:
    """Choose a group's active variant, its mode, or both"""
    await call.session.cells.choose_variant(group, body.active, body.mode)
    return replies.VariantsReply(
        variant_groups=call.views.variant_groups(), cells=call.views.cells()
    )


async def add_variant(
    call: Call, body: requests.AuthorRequest, group: str
) -> replies.NewVariantReply:
    """Copy a group's active variant, and activate the copy"""
    cell = await call.session.cells.add_variant(group, call.caller.identity(body.author))
    return replies.NewVariantReply(
        new_variant_name=call.session.notebook.variants[group].members[cell.id],
        new_cell_id=cell.id,
        variant_groups=call.views.variant_groups(),
        cells=call.views.cells(),
    )


async def set_secret_manager(call: Call, body: requests.SecretManagerRequest) -> replies.EnvReply:
    """Say where secrets are fetched from. An empty body removes the block"""
    await call.session.configuration.set_secret_manager(
        {key: value for key, value in body if value}
    )
    return _env(call)


async def refresh_secrets(call: Call) -> replies.EnvReply:
    """Fetch from the secret manager again. A failure is in `env_fetch_error`"""
    call.session.reload()
    await call.session.secret_sync.refresh()
    return _env(call)


def _env(call: Call) -> replies.EnvReply:
    return replies.EnvReply(**call.views.env_fields(), cells=call.views.cells())
