"""Service mode: a link that appears after a path was checked, and links that a tenant may use."""

import shutil
import subprocess
import sys

import pytest

from tests.server.test_tenants import ANN, SERVICE
from tests.support.kernels import missing
from tests.support.packages import write_project
from tests.support.server import proxy_headers

SWAPPED_AFTER_THE_CHECK = """
import os, sys
from pathlib import Path
from strata.environments.tenant.links import stop_following
from strata.notebook import atomic, files, locations

storage = Path(sys.argv[1])
stop_following(storage)
checked = locations.inside(storage / "acme", "cells/a.py")
os.rename(storage / "acme/cells", storage / "acme/moved")
os.symlink(storage / "zenith/cells", storage / "acme/cells")
for use in (files.read_bytes, lambda path: atomic.write_atomically(path, b"ours"), os.unlink):
    try:
        print(use(checked))
    except OSError as error:
        print(error.strerror)
"""

THROUGH_LINKS = """\
import glob, os
import helper
text, names = open("linked/a.txt").read(), os.listdir("linked")
print(helper.N, text, sorted(glob.glob("*/*.txt")), len(names))
"""


@pytest.fixture(autouse=True)
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("bubblewrap")


def test_a_folder_swapped_for_a_link_after_the_check_is_not_followed(tmp_path):
    for tenant in ("acme", "zenith"):
        (tmp_path / tenant / "cells").mkdir(parents=True)
        (tmp_path / tenant / "cells" / "a.py").write_text(tenant)
    arguments = [sys.executable, "-c", SWAPPED_AFTER_THE_CHECK, str(tmp_path)]
    seen = subprocess.check_output(arguments, text=True).splitlines()
    assert seen == ["Too many levels of symbolic links"] * 3
    assert (tmp_path / "acme" / "cells" / "a.py").read_text() == "zenith"  # Others still follow it.


def test_a_service_runs_cells_in_an_environment_whose_python_is_a_link(start_server):
    server = start_server(**{f"STRATA_{name.upper()}": value for name, value in SERVICE.items()})
    path = write_project(server.write({"a": "import sys; print(sys.prefix)"}, under="acme"))
    nb = server.open(path, ANN)
    nb.await_environment()
    assert nb.run("a")["stdout"] == f"{path / '.venv'}\n"
    sharing = server.write(
        {"a": "import sys; print(sys.prefix)"}, under="acme", python=f"{path}/.venv"
    )
    assert server.open(sharing, ANN).run("a")["stdout"] == f"{path / '.venv'}\n"
    (sharing / ".venv").symlink_to(path / ".venv")
    refused = server.request("POST", "/open", {"path": str(sharing)}, proxy_headers("abe", "acme"))
    assert (refused.status_code, "follows no link" in refused.text) == (400, True)


def test_a_service_follows_no_link_yet_knows_what_a_cell_read_through_one(start_server):
    server = start_server(**{f"STRATA_{name.upper()}": value for name, value in SERVICE.items()})
    with open(f"/proc/{server.process.pid}/mountinfo") as mounts:
        assert any(f" {server.storage} " in line and "nosymfollow" in line for line in mounts)
    path = server.write({"a": THROUGH_LINKS}, under="acme")
    (data := server.storage / "acme" / "data").mkdir()
    (data / "a.txt").write_text("one")
    (data / "helper.py").write_text("N = 1")
    (path / "linked").symlink_to(data)
    (path / "helper.py").symlink_to(data / "helper.py")
    nb = server.open(path, ANN)
    for file, text, expected in (
        ("a.txt", "two", "1 two ['linked/a.txt'] 2"),
        ("a.txt", "three", "1 three ['linked/a.txt'] 2"),
        ("helper.py", "N = 22", "22 three ['linked/a.txt'] 2"),
        ("b.txt", "", "22 three ['linked/a.txt', 'linked/b.txt'] 3"),
    ):
        (data / file).write_text(text)
        assert nb.run("a")["stdout"] == f"{expected}\n"
        assert nb.run("a")["cache_hit"]
