"""A wheel holds the UI, which is built with no Node. A build that cannot make the UI fails."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.folders import contents

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    """The project as git would give it, with nothing built."""
    root = tmp_path / "checkout"
    unbuilt = shutil.ignore_patterns("static", "node_modules", "__pycache__")
    for folder in ("strata", "kernels", "scripts", "static"):
        shutil.copytree(ROOT / folder, root / folder, ignore=unbuilt)
    for file in ("pyproject.toml", "README.md", "hatch_build.py", ".gitignore"):
        shutil.copy(ROOT / file, root)
    return root


def build_wheel(checkout, **variables):
    """As pip does it, with the build's requirements in an environment of their own."""
    command = [find_uv_bin(), "build", "--wheel", "--python", sys.executable]
    inherited = {name: value for name, value in os.environ.items() if "STRATA" not in name}
    variables = inherited | {"PATH": str(checkout / "no-programs")} | variables
    return subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)


def wheel_files(checkout, **variables):
    done = build_wheel(checkout, **variables)
    assert done.returncode == 0, done.stderr
    (wheel,) = checkout.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


def test_the_wheel_holds_the_ui_and_its_prebuilt_renderers(checkout):
    before = contents(checkout / "static")
    pages = {"index.html", "docs/index.html", "assets/frame.html", "assets/prebuilt/plotly.min.js"}
    assert {f"strata/static/{page}" for page in pages} <= wheel_files(checkout)
    assert contents(checkout / "static") == before


def test_the_ui_can_be_left_out(checkout):
    files = wheel_files(checkout, STRATA_SKIP_UI_BUILD="1")
    assert "strata/__init__.py" in files
    assert not any(name.startswith("strata/static/") for name in files)


@pytest.mark.parametrize("fault", ["broken source", "outdated lock"])
def test_a_build_that_cannot_make_the_ui_fails_and_says_why(checkout, fault):
    if fault == "broken source":
        (checkout / "static" / "vite.config.ts").write_text("import {")
    else:
        path = checkout / "static" / "package.json"
        path.write_text(re.sub(r'"dequal": "[^"]+"', '"dequal": "2.0.2"', path.read_text()))
    done = build_wheel(checkout)
    assert done.returncode and not list(checkout.glob("dist/*.whl"))
    assert ("vite.config.ts" if fault == "broken source" else "not pin dequal@2.0.2") in done.stderr
    assert "STRATA_SKIP_UI_BUILD=1" in done.stderr
