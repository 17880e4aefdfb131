"""A notebook's dependencies and Python version. Every change is a job that all clients see."""

from __future__ import annotations

from strata.environments import dependencies
from strata.environments.environment import SyncError
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol import replies, requests
from strata.notebook.protocol.environment import EnvInfo, OperationLog
from strata.server.errors import HttpError
from strata.server.routes.lifecycle import offered_python
from strata.server.routing import Call, Download, WithStatus
from strata.session.environment import EnvironmentChange
from strata.session.views.environment import dependency_views

ImportRequest = requests.JobRequest | requests.RequirementsRequest | requests.EnvironmentYamlRequest


def info(call: Call) -> EnvInfo:
    """The environment, its jobs, and its declared and locked packages"""
    return EnvInfo(**call.views.environment.info())


def current_job(call: Call) -> replies.JobReply:
    """The running job, else the latest finished one"""
    return replies.JobReply(**call.views.environment.info(), cells=call.views.cells())


def start_job(call: Call, body: requests.JobRequest) -> replies.JobAccepted:
    """Start a job. Its outcome arrives as frames"""
    sources = (body.requirements is not None) + (body.environment_yaml is not None)
    if (body.package is not None) != (body.action in ("add", "remove")):
        raise InvalidEdit("add and remove take a package, and the other actions take none")
    if sources != (body.action == "import"):
        raise InvalidEdit("only import takes requirements or environment_yaml, and exactly one")
    _check_package(body.package)
    is_import = body.action == "import"
    return _start(
        call, _import(call, body) if is_import else EnvironmentChange(body.action, body.package)
    )


async def set_python(
    call: Call, body: requests.PythonVersionRequest
) -> replies.JobAccepted | WithStatus:
    """Start a job that moves the notebook to another Python"""
    version = await offered_python(call, body.python_version)
    now = current_job(call)
    if version != now.environment.requested_python_version:
        return _start(call, EnvironmentChange("change_python", python_version=version))
    reason = "already_at_requested_version"
    return WithStatus(200, replies.JobAccepted(**vars(now), accepted=False, reason=reason))


async def add_dependency(call: Call, body: requests.PackageRequest) -> replies.EnvChange:
    """Add a package, and wait"""
    _check_package(body.package)
    return await _apply(call, EnvironmentChange("add", body.package))


async def remove_dependency(call: Call, package: str) -> replies.EnvChange:
    """Remove a package, and wait"""
    return await _apply(call, EnvironmentChange("remove", package))


async def sync(call: Call) -> replies.EnvChange:
    """Bring the environment in line with pyproject.toml, and wait"""
    return await _apply(call, EnvironmentChange("sync"))


async def import_dependencies(call: Call, body: ImportRequest) -> replies.EnvChange:
    """Replace the declared packages with this file's, and wait"""
    return await _apply(call, _import(call, body))


def preview_import(call: Call, body: ImportRequest) -> replies.ImportPreview:
    """What importing this file would change"""
    preview = _preview(call, body)
    return replies.ImportPreview(
        **call.views.environment.info(),
        preview_dependencies=dependency_views(preview.dependencies),
        additions=dependency_views(preview.additions),
        removals=dependency_views(preview.removals),
        unchanged=dependency_views(preview.unchanged),
        normalized_requirements=list(preview.requirements),
        imported_count=len(preview.requirements),
        warnings=list(preview.warnings),
    )


def export_requirements(call: Call) -> Download:
    """The declared packages, as requirements.txt"""
    text = dependencies.export_requirements(call.session.path)
    return Download(text.encode(), "text/plain; charset=utf-8", "requirements.txt")


def _check_package(package: str | None) -> None:
    try:
        if package is not None:
            dependencies.check_requirement(package)
    except SyncError as error:
        fault = {"type": "value_error", "loc": ["body", "package"], "msg": str(error)}
        raise HttpError(422, [fault | {"input": package}]) from None


def _preview(call: Call, body: ImportRequest) -> dependencies.ImportPreview:
    if (text := getattr(body, "requirements", None)) is not None:
        return dependencies.preview_requirements(call.session.path, text)
    return dependencies.preview_environment_yaml(call.session.path, dict(body)["environment_yaml"])


def _import(call: Call, body: ImportRequest) -> EnvironmentChange:
    preview = _preview(call, body)
    return EnvironmentChange("import", requirements=preview.requirements, warnings=preview.warnings)


def _start(call: Call, change: EnvironmentChange) -> replies.JobAccepted:
    call.session.environment.start(change)
    return replies.JobAccepted(**vars(current_job(call)))


async def _apply(call: Call, change: EnvironmentChange) -> replies.EnvChange:
    environment = call.session.environment
    before = environment.current
    job = await environment.run(change)
    is_import = change.action == "import"
    return replies.EnvChange(
        **vars(current_job(call)),
        lockfile_changed=job.lockfile_changed,
        stale_cell_count=job.stale_cell_count,
        stale_cell_ids=job.stale_cell_ids,
        warm_pool_reset=environment.current != before,
        operation_log=OperationLog(**vars(job)),
        package=change.package,
        imported_count=len(change.requirements) if is_import else None,
        warnings=list(change.warnings) if is_import else None,
    )
