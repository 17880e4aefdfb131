"""The route table. Where two paths match a request, the earlier one wins."""

from strata.notebook.protocol import Scope
from strata.notebook.protocol import replies as out
from strata.notebook.protocol import requests as takes
from strata.notebook.protocol.cells import CellView
from strata.notebook.protocol.environment import EnvInfo
from strata.notebook.protocol.state import Catalog, Config, DagView, Opened
from strata.server.routes import cells, inspection, lifecycle, operations, transfer
from strata.server.routes import configuration as conf
from strata.server.routes import environment as env
from strata.server.routing import Route

R, W, X = (Scope.READ,), (Scope.WRITE,), (Scope.EXECUTE,)
ADMIN = (Scope.ADMIN_NOTEBOOKS,)

BASE = "/v1/notebooks"
NOTEBOOK = BASE + "/{notebook_id}"
CELL = NOTEBOOK + "/cells/{cell_id}"
ENV = NOTEBOOK + "/environment"
GROUP = NOTEBOOK + "/variant-groups/{group}"
PROJECT = "/v1/projects/{path*}"

# fmt: off
ROUTES = (
    Route("GET", "/health", operations.health, out.Health, (), public=True),
    Route("GET", "/health/ready", operations.readiness, out.Health, (), public=True),
    Route("GET", "/openapi.json", operations.openapi, None, (), public=True),
    Route("GET", "/metrics", operations.metrics, None, ADMIN),

    Route("GET", f"{BASE}/config", lifecycle.config, Config, R),
    Route("GET", f"{BASE}/discover", lifecycle.discover, out.DiscoverReply, R),
    Route("POST", f"{BASE}/open", lifecycle.open_notebook, Opened, W, takes.PathRequest),
    Route("POST", f"{BASE}/create", lifecycle.create, Opened, W, takes.CreateRequest),
    Route("POST", f"{BASE}/import", transfer.import_ipynb, out.ImportedIpynb, W,
          form=takes.ImportForm, max_bytes=transfer.MAX_IPYNB_BYTES),
    Route("POST", f"{BASE}/import-snapshot", transfer.import_snapshot, out.ImportedSnapshot, W,
          form=takes.ImportForm, max_bytes=transfer.MAX_SNAPSHOT_BYTES),
    Route("POST", f"{BASE}/recents/validate", lifecycle.validate_recents, out.RecentsReply, W,
          takes.RecentsRequest),
    Route("GET", f"{BASE}/sessions", lifecycle.list_sessions, out.SessionsReply, R,
          personal_only=True),
    Route("GET", BASE + "/sessions/{notebook_id}", lifecycle.find_session, Opened, R,
          personal_only=True),
    Route("POST", f"{BASE}/delete-by-path", lifecycle.delete_by_path, out.DeletedReply, W,
          takes.PathRequest, personal_only=True),
    Route("DELETE", NOTEBOOK, lifecycle.delete, out.DeletedReply, W, personal_only=True),
    Route("POST", f"{NOTEBOOK}/close", lifecycle.close, out.ClosedReply, W),
    Route("POST", f"{NOTEBOOK}/quiesce", lifecycle.quiesce, out.QuiesceReply, W + ADMIN,
          takes.QuiesceRequest),
    Route("POST", f"{NOTEBOOK}/release", lifecycle.release, out.ReleaseReply, W + ADMIN),
    Route("POST", f"{PROJECT}/quiesce", lifecycle.quiesce_project, out.QuiesceReply, W + ADMIN,
          takes.QuiesceRequest),
    Route("POST", f"{PROJECT}/release", lifecycle.release_project, out.ReleaseReply, W + ADMIN),
    Route("GET", f"{NOTEBOOK}/export", transfer.export, None, R, query=takes.ExportQuery),

    Route("GET", f"{NOTEBOOK}/cells", cells.list_cells, out.CellsReply, R),
    Route("POST", f"{NOTEBOOK}/cells", cells.add, CellView, W, takes.AddCellRequest),
    Route("PUT", f"{NOTEBOOK}/cells/reorder", cells.reorder, out.CellsReply, W,
          takes.ReorderRequest),
    Route("GET", f"{NOTEBOOK}/dag", cells.dag, DagView, R),
    Route("GET", f"{NOTEBOOK}/history", cells.history, out.HistoryReply, R,
          query=takes.HistoryQuery),
    Route("PUT", CELL, cells.edit, out.EditCellReply, W, takes.EditCellRequest),
    Route("DELETE", CELL, cells.delete, out.DeleteCellReply, W),
    Route("PUT", f"{CELL}/language", cells.set_language, CellView, W, takes.LanguageRequest),
    Route("PUT", f"{CELL}/tests", cells.set_tests, CellView, W, takes.TestsRequest),
    Route("POST", f"{CELL}/execute", cells.execute, out.ExecuteReply, X, query=takes.ExecuteQuery),
    Route("POST", f"{CELL}/cancel", cells.cancel, out.CancelReply, X),
    Route("POST", f"{CELL}/tests", inspection.run_tests, out.TestsReply, X),
    Route("GET", f"{CELL}/data", inspection.page, out.TablePage, R, query=takes.TablePageQuery),
    Route("GET", f"{CELL}/data/summary", inspection.summary, out.TableSummary, R,
          query=takes.ArtifactQuery),
    Route("GET", f"{CELL}/data/export", inspection.export, None, R, query=takes.TableExportQuery),
    Route("GET", f"{CELL}/iterations", cells.iterations, out.IterationsReply, R,
          query=takes.IterationsQuery),
    # A page asks for all of its pictures at once.
    Route("GET", CELL + "/outputs/{index}/blob", cells.output_blob, None, R, query=takes.BlobQuery,
          rate_limited=False),
    Route("GET", f"{NOTEBOOK}/picture", cells.picture, None, R, query=takes.PictureQuery,
          rate_limited=False),

    Route("PUT", f"{NOTEBOOK}/name", conf.set_name, out.NameReply, W, takes.NameRequest),
    Route("PUT", f"{NOTEBOOK}/env", conf.set_env, out.EnvReply, W, takes.EnvRequest),
    Route("PUT", f"{NOTEBOOK}/timeout", conf.set_timeout, out.TimeoutReply, W,
          takes.TimeoutRequest),
    Route("PUT", f"{NOTEBOOK}/run-on-save", conf.set_run_on_save, out.RunOnSaveReply, W,
          takes.RunOnSaveRequest),
    Route("PUT", f"{NOTEBOOK}/ai", conf.set_ai, out.AiReply, W, takes.AiRequest),
    Route("PUT", f"{NOTEBOOK}/mounts", conf.set_mounts, out.MountsReply, W, takes.MountsRequest),
    Route("GET", f"{NOTEBOOK}/connections", conf.connections, out.ConnectionsReply, R),
    Route("GET", f"{NOTEBOOK}/connections/{{name}}/schema", conf.connection_schema,
          out.SchemaReply, R),
    Route("PUT", f"{NOTEBOOK}/connections", conf.set_connections, out.SavedConnectionsReply, W,
          takes.ConnectionsRequest),
    Route("GET", f"{NOTEBOOK}/kernels", conf.kernels, out.KernelsReply, R),
    Route("PUT", f"{NOTEBOOK}/kernel", conf.set_kernel, out.KernelReply, W, takes.KernelRequest),
    Route("GET", f"{NOTEBOOK}/workers", conf.workers, Catalog, R, query=takes.WorkersQuery),
    Route("PUT", f"{NOTEBOOK}/workers", conf.set_workers, out.WorkersReply, W,
          takes.WorkersRequest),
    Route("PUT", f"{NOTEBOOK}/worker", conf.set_worker, out.WorkerReply, W, takes.WorkerRequest),
    Route("PUT", GROUP, conf.choose_variant, out.VariantsReply, W, takes.VariantGroupRequest),
    Route("POST", f"{GROUP}/variants", conf.add_variant, out.NewVariantReply, W,
          takes.AuthorRequest),
    Route("PUT", f"{NOTEBOOK}/secret-manager/config", conf.set_secret_manager, out.EnvReply, W,
          takes.SecretManagerRequest),
    Route("POST", f"{NOTEBOOK}/secret-manager/refresh", conf.refresh_secrets, out.EnvReply, W),

    Route("GET", ENV, env.info, EnvInfo, R),
    Route("GET", f"{NOTEBOOK}/dependencies", env.info, EnvInfo, R),
    Route("POST", f"{NOTEBOOK}/dependencies", env.add_dependency, out.EnvChange, X,
          takes.PackageRequest),
    Route("DELETE", NOTEBOOK + "/dependencies/{package}", env.remove_dependency, out.EnvChange, X),
    Route("PUT", f"{NOTEBOOK}/python-version", env.set_python, out.JobAccepted, X,
          takes.PythonVersionRequest, status=202),
    Route("POST", f"{ENV}/jobs", env.start_job, out.JobAccepted, X, takes.JobRequest, status=202),
    Route("GET", f"{ENV}/jobs/current", env.current_job, out.JobReply, R),
    Route("POST", f"{ENV}/sync", env.sync, out.EnvChange, X),
    Route("GET", f"{ENV}/requirements.txt", env.export_requirements, None, R),
    Route("POST", f"{ENV}/requirements.txt", env.import_dependencies, out.EnvChange, X,
          takes.RequirementsRequest),
    Route("POST", f"{ENV}/environment.yaml", env.import_dependencies, out.EnvChange, X,
          takes.EnvironmentYamlRequest),
    Route("POST", f"{ENV}/requirements.txt/preview", env.preview_import, out.ImportPreview, R,
          takes.RequirementsRequest),
    Route("POST", f"{ENV}/environment.yaml/preview", env.preview_import, out.ImportPreview, R,
          takes.EnvironmentYamlRequest),
)
# fmt: on
