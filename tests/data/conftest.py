"""One server for all of these tests, and the services that its notebooks use."""

import pytest

from tests.support import clouds, databases
from tests.support.server import PROXY_TOKEN, server_factory


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start(
            STRATA_NOTEBOOK_WARM_POOL_SIZE=0,
            DB_PASSWORD=databases.PASSWORD,
            **clouds.NO_REAL_CLOUDS,
        )


@pytest.fixture
def notebook(server):
    opened = []

    def open_notebook(cells=None, **config):
        opened.append(server.open(server.write(cells, **config)))
        return opened[-1]

    yield open_notebook
    for each in opened:
        each.disconnect()
        each.request("POST", "/close")


@pytest.fixture(scope="session")
def aws():
    with clouds.aws() as service:
        yield service


@pytest.fixture
def service_mode():
    return {
        "STRATA_DEPLOYMENT_MODE": "service",
        "STRATA_AUTH_MODE": "trusted_proxy",
        "STRATA_PROXY_TOKEN": PROXY_TOKEN,
        "STRATA_MULTI_TENANT_ENABLED": "true",
        "STRATA_TENANTS_TRUST_EACH_OTHER": "true",
    }
