"""The models, the tables and the generated types agree with each other."""

import runpy
import subprocess
import sys
from pathlib import Path

from strata.notebook.protocol import MessageType, Scope
from strata.notebook.ws_payloads import CLIENT_PAYLOADS, SERVER_PAYLOADS
from strata.server.frames import FRAMES
from strata.server.routes import ROUTES

ROOT = Path(__file__).parents[2]


def test_the_typescript_types_match_the_models():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_ws_types.py"))
    assert script["TARGET"].read_text() == script["generate"](), "run scripts/generate_ws_types.py"


def test_every_frame_type_has_one_payload_model():
    assert sorted([*CLIENT_PAYLOADS, *SERVER_PAYLOADS]) == sorted(MessageType)
    assert len(set(SERVER_PAYLOADS.values())) == len(SERVER_PAYLOADS), "a payload gives the type"
    assert FRAMES.keys() <= CLIENT_PAYLOADS.keys()


def test_only_health_checks_the_description_and_files_behind_a_token_are_public():
    open_to_all = {route.path for route in ROUTES if route.public or not route.scopes}
    assert open_to_all == {"/health", "/health/ready", "/openapi.json", "/files-{token}/{path*}"}


def test_only_previews_and_views_need_no_more_than_the_read_scope_without_being_a_get():
    reads = [route for route in ROUTES if route.scopes == (Scope.READ,) and route.method != "GET"]
    assert all(route.path.endswith(("/preview", "/view")) for route in reads)


def test_the_manual_lists_every_route_and_frame():
    manual = (ROOT / "docs" / "protocol.md").read_text()
    ends = {route.path.rpartition("}")[2].removeprefix("/v1/notebooks") for route in ROUTES}
    assert [name for name in (*ends, *MessageType) if name not in manual] == []


def test_a_session_imports_no_server_library():
    code = "import sys, strata.session.session; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"tornado", "zmq", "pydantic_settings", "psutil", "tomlkit", "httpx"}


def test_the_server_imports_nothing_that_only_a_kernel_needs():
    code = "import sys, strata.server.app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"IPython", "ipykernel", "strata_kernel.tracer"}
    assert not loaded & {"zmq", "jupyter_client"}  # These load while the first kernel starts.
