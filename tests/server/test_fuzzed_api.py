"""Requests that Schemathesis makes from the OpenAPI description never get a 500."""

import os

import hypothesis
import schemathesis

from tests.support.packages import OFFLINE

CELLS = {"a": "# @variant model one\nx = 1", "b": "print(x)\nx"}
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))  # For each route.
KNOWN = {"cell_id": "b", "group": "model", "index": "0"}


def point_at(url, body):
    """Replace each address that was generated, in case the server would call it."""
    if isinstance(body, dict):
        body.update({key: url for key in ("url", "base_url") if isinstance(body.get(key), str)})
    if isinstance(body, dict | list):
        for item in body.values() if isinstance(body, dict) else body:
            point_at(url, item)


def statuses_from(operation, nb):
    statuses = set()

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        operation.as_strategy(schemathesis.GenerationMode.POSITIVE)
        | operation.as_strategy(schemathesis.GenerationMode.NEGATIVE)
    )
    def send(case):
        real = KNOWN | {"notebook_id": nb.id}
        for name in case.path_parameters or ():
            case.path_parameters[name] = real.get(name, case.path_parameters[name])
        point_at(nb.server.url, case.body)
        status = case.call(base_url=nb.server.url).status_code
        assert status < 500, case.as_curl_command()
        statuses.add(status)

    send()
    return statuses


def test_no_generated_request_is_a_server_error(start_server):
    # Generated package names and URLs must reach no index and no host.
    server = start_server(**OFFLINE, UV_PYTHON_DOWNLOADS="never")
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = set()
    for operation in schema.get_all_operations():
        statuses |= statuses_from(operation.ok(), server.open(server.write(CELLS)))
    assert statuses >= {200, 400, 422}
