"""Who may reach a worker, where a token may go, and what a bad set-up is told."""

import asyncio
import getpass
import os
from dataclasses import replace

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from strata.backends.remote.config import AllowlistEntry, RemoteOptions, WorkerError, resolve
from strata.environments.environment import own_environment
from strata.notebook.document import load_notebook
from strata.notebook.models import WorkerSpec
from strata.scheduler.options import RunnerOptions
from strata.scheduler.runner import Runner
from strata.worker.main import main
from strata_kernel.common.blobs import Blobs, DamagedBlobError, hash_bytes
from strata_kernel.remote import blob_cache
from tests.support.clouds import json_service
from tests.support.server import PROXY_TOKEN, proxy_headers, write_notebook
from tests.support.workers import TOKEN, TOKEN_ENV, Gateway

URL = "http://127.0.0.1:1"  # Never contacted.


def spec(**config):
    return WorkerSpec(name="far", backend="executor", config={"url": URL} | config)


def test_a_worker_will_not_listen_off_loopback_without_a_token(monkeypatch, capsys):
    monkeypatch.delenv("STRATA_WORKER_TOKEN", raising=False)
    with pytest.raises(SystemExit):
        main(["--host", "0.0.0.0"])
    assert "needs STRATA_WORKER_TOKEN" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("headers", "status"),
    [({}, 401), ({"Authorization": f"Bearer {TOKEN}", "Origin": "http://127.0.0.1"}, 403)],
)
def test_a_worker_refuses_strangers_and_browsers(executor, headers, status):
    with pytest.raises(InvalidStatus) as refusal:
        connect(
            f"ws://127.0.0.1:{executor.port}/v1/execute", additional_headers=headers, proxy=None
        )
    assert refusal.value.response.status_code == status


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"url": None}, "needs a config.url"),
        ({"url": "ftp://127.0.0.1"}, "needs a config.url"),
        ({"url": "http://127.0.0.1:port"}, "needs a config.url"),
        ({"url": "http://me:secret@127.0.0.1"}, "user name"),
        ({"transport": "pigeon"}, "neither http nor signed"),
        ({"transport": "manifest"}, "needs STRATA_NOTEBOOK_WORKER_STORE"),
        ({"token_env": "UNSET"}, "UNSET is not set"),
        ({"token": "two\nlines"}, "a header cannot hold"),
        ({"max_kernels": 0}, "from 1 to"),
        ({"kernel": 3}, "not text"),
    ],
)
def test_a_bad_entry_says_what_is_wrong(config, problem):
    with pytest.raises(WorkerError, match=problem):
        resolve(spec(**config), RemoteOptions(), {})


def test_an_allowlist_pairs_each_token_with_one_worker():
    variables = {"T_acme": "one", "OTHER": "two"}
    entries = [f"T_{{tenant}}={URL}/{{tenant}}", f"OTHER={URL}/other", f"{URL}/open"]
    options = RemoteOptions(
        grants=tuple(AllowlistEntry.parse(e, "acme", variables) for e in entries)
    )
    granted = spec(url=f"{URL}/acme/v1/execute", token_env="T_acme")
    assert resolve(granted, options, {}).token == "one"
    assert resolve(spec(url=f"{URL}/open/"), options, variables).token is None
    for config in (
        {"url": f"{URL}/acme", "token_env": "OTHER"},
        {"url": f"{URL}/open", "token_env": "T_acme"},
        {"url": f"{URL}/rival"},
        {"url": f"{URL}/open", "env": {"KERNEL_USERNAME": "root"}},
    ):
        with pytest.raises(WorkerError) as refusal:
            resolve(spec(**config), options, variables)
        assert refusal.value.code == "worker_not_allowed"


def test_a_service_reaches_only_the_workers_on_its_allowlist(start_server, executor):
    server = start_server(
        STRATA_DEPLOYMENT_MODE="service",
        STRATA_AUTH_MODE="trusted_proxy",
        STRATA_PROXY_TOKEN=PROXY_TOKEN,
        STRATA_MULTI_TENANT_ENABLED="true",
        STRATA_TENANTS_TRUST_EACH_OTHER="true",
        STRATA_NOTEBOOK_HARNESS_USER=getpass.getuser(),
        STRATA_NOTEBOOK_WORKER_ALLOWLIST=f"{TOKEN_ENV}={executor.url}",
        **{TOKEN_ENV: TOKEN},
    )
    with json_service(lambda request: (200, {})) as unlisted:
        workers = [executor.entry(), executor.entry("other", url=unlisted.url)]
        cells = {"a": "# @worker far\nprint(6 * 7)", "b": "# @worker other\nprint(1)"}
        path = server.write(cells, under="acme", workers=workers)
        notebook = server.open(path, proxy_headers("ada", "acme"))
        assert notebook.run("a")["stdout"] == "42\n"
        assert notebook.run("a")["cache_hit"]
        assert notebook.execute("b")["error_code"] == "worker_not_allowed"
        catalog = notebook.get("/workers")["workers"]
        assert [worker["allowed"] for worker in catalog] == [True, True, False]
        assert notebook.request("PUT", "/worker", {"worker": "other"}).status_code == 403
        assert unlisted.requests == []


@pytest.mark.parametrize("backend", ["executor", "gateway"])
def test_a_token_follows_no_redirect_and_goes_with_no_probe(backend, open_notebook):
    with (
        json_service(lambda request: (200, {})) as elsewhere,
        json_service(lambda request: (307, {}, {"Location": elsewhere.url})) as worker,
    ):
        config = {"url": worker.url, "token_env": TOKEN_ENV}
        notebook = open_notebook({"a": "1"}, {"name": "far", "backend": backend, "config": config})
        notebook.get("/workers")
        assert "HTTP 307" in notebook.execute("a")["error"]
        assert [TOKEN in str(request.headers) for request in worker.requests] == [False, True]
        assert elsewhere.requests == []


def test_the_catalog_tells_which_workers_answer(executor, gateway, open_notebook):
    with json_service(lambda request: (503, {"message": "warming up"})) as ailing:
        entries = [
            executor.entry(),
            gateway.entry("cluster"),
            executor.entry("sick", url=ailing.url),
        ]
        entries[0]["config"] |= {"url": f"{executor.url}/v1/execute", "transport": "direct"}
        notebook = open_notebook({"a": ""}, *entries)
        notebook.get("/workers")
        notebook.get("/workers")
        _, far, cluster, sick = notebook.get("/workers", refresh=True)["workers"]
    assert (far["health"], far["transport"], cluster["health"]) == ("healthy", "http", "healthy")
    assert (far["health_url"], len(far["health_history"])) == (f"{executor.url}/health", 2)
    assert (sick["health"], sick["last_error"]) == ("unavailable", "HTTP 503, warming up")


def test_an_unknown_kernel_lists_the_gateways_own(gateway, open_notebook):
    error = open_notebook({"a": "1"}, gateway.entry(kernel="nope")).execute("a")["error"]
    assert error.startswith("Worker 'far' has no kernel 'nope'. It has: ")
    assert "python3" in error


def test_a_gateway_at_its_limit_does_not_blame_the_token(open_notebook, tmp_path):
    with Gateway(tmp_path, "--KernelGatewayApp.max_kernels=0") as full:
        error = open_notebook({"a": "1"}, full.entry()).execute("a")["error"]
    assert error == "Worker 'far' will not start a kernel (HTTP 403, Resource Limit)."


def test_another_python_is_an_error_and_nothing_is_cached(machine, tally, tmp_path, monkeypatch):
    # No packages exist for the Python that this notebook claims to have.
    monkeypatch.setattr("strata.backends.remote.gateway.ensure_overlay", lambda environment: None)
    path = write_notebook(
        tmp_path, {}, {"a": tally.source}, worker="far", workers=[machine.entry()]
    )

    async def run():
        options = RunnerOptions(pool_size=0, inherited={TOKEN_ENV: TOKEN})
        runner = Runner(load_notebook(path), lambda event: None, options)
        runner.update(environment=replace(own_environment(), python_version="3.99.0", abi="other"))
        try:
            return (await runner.run("a"))["a"].failure, runner.stored_runs.last_success("a")
        finally:
            await runner.close()

    failure, success = asyncio.run(run())
    assert (failure.code, success, tally.count) == ("worker_python_mismatch", None, 0)
    assert f"runs Python {own_environment().python_version}" in failure.message
    assert "this notebook runs 3.99.0" in failure.message


def test_no_room_here_for_a_workers_value_costs_a_replay(executor, tmp_path, monkeypatch):
    monkeypatch.setattr(Blobs, "has_room", lambda *_, **__: False)  # In this process only.
    cells = {"a": "x = bytes(5000)", "b": {"source": "print(len(x))", "worker": "local"}}
    path = write_notebook(tmp_path, {}, cells, worker="far", workers=[executor.entry()])

    async def run():
        options = RunnerOptions(pool_size=0, inherited={TOKEN_ENV: TOKEN})
        runner = Runner(load_notebook(path), lambda event: None, options)
        runner.update(environment=own_environment())
        try:
            return await runner.run_all()
        finally:
            await runner.close()

    results = asyncio.run(run())
    assert (results["a"].failure, results["b"].failure) == (None, None)
    assert results["b"].console("stdout") == "5000\n"


def test_a_workers_cache_keeps_only_sound_blobs_and_stays_within_its_cap(tmp_path):
    own = blob_cache.WorkerBlobCache(tmp_path / "tenant")
    with pytest.raises(DamagedBlobError):
        own.write_piece(hash_bytes(b"meant"), 0, b"garbled")
    names = [hash_bytes(content) for content in (b"oldest", b"older", b"new")]
    for age, name, content in zip((1, 2, None), names, (b"oldest", b"older", b"new"), strict=True):
        own.write_piece(name, 0, content)
        os.utime(own.blobs.path(name), age and (age, age))
    blob_cache.trim_caches(tmp_path, cap_bytes=8)
    assert set(os.listdir(own.blobs.folder)) == set(names[1:])
