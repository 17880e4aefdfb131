"""A wheel and a git URL each install a Strata that runs a notebook away from this checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.packages import write_project

ROOT = Path(__file__).parent.parent
VARIABLES = os.environ | {"STRATA_SKIP_UI_BUILD": "1", "UV_CONSTRAINT": "constraints.txt"}


def call(*command, cwd, variables=VARIABLES):
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a repository of its own, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
        call("git", *author, *command, cwd=copy)
    return copy


def test_pip_builds_the_web_ui_without_uv(repository, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    variables = os.environ | {"PATH": os.defpath}
    command = [tmp_path / "venv" / "bin" / "pip", "wheel", "--no-deps", "-w", tmp_path, "."]
    call(*command, cwd=repository, variables=variables)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "strata/static/index.html" in wheel.namelist()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_strata_runs_a_notebook(repository, tmp_path, source):
    uv, venv = find_uv_bin(), tmp_path / "venv"
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(uv, "build", "--wheel", "--python", sys.executable, "-o", tmp_path, cwd=repository)
        (package,) = tmp_path.glob("*.whl")
    call(uv, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    with_ui = {name: value for name, value in VARIABLES.items() if "STRATA" not in name}
    call(uv, "pip", "install", "--python", venv, package, cwd=repository, variables=with_ui)
    (site,) = venv.glob("lib/*/site-packages")
    assert not {"kernels", "static", "tests"} & {path.name for path in site.iterdir()}
    assert (site / "strata" / "static" / "index.html").exists() == (source == "git")

    notebook = write_project(tmp_path / "notebook")
    (notebook / "cells").mkdir()
    (notebook / "cells" / "a.py").write_text("import strata_kernel\nprint(strata_kernel.__file__)")
    (notebook / "notebook.toml").write_text(
        'notebook_id = "installed"\n[[cells]]\nid = "a"\nfile = "a.py"\norder = 1\n'
    )
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [venv / "bin" / "strata", "run", notebook, "--format", "json"]
    for cached in (False, True):
        (cell,) = json.loads(call(*command, cwd=tmp_path, variables=variables))["cells"]
        assert cell["cache_hit"] is cached
        assert cell["stdout"].startswith(str(site))
    assert "--notebook-dir" in call(venv / "bin" / "strata-notebook", "--help", cwd=tmp_path)
