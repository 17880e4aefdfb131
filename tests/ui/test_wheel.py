"""A wheel holds the UI when Node is there, and still builds when it is not."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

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


def wheel_files(checkout, **variables):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    inherited = {name: value for name, value in os.environ.items() if "STRATA" not in name}
    subprocess.run(command, cwd=checkout, env=inherited | variables, check=True)
    (wheel,) = checkout.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


@pytest.fixture
def packages(build, checkout):
    (checkout / "static" / "node_modules").symlink_to(ROOT / "static" / "node_modules")


def test_the_wheel_holds_the_ui_and_its_prebuilt_renderers(checkout, packages):
    pages = {"index.html", "docs/index.html", "assets/frame.js", "assets/prebuilt/plotly.min.js"}
    assert {f"strata/static/{page}" for page in pages} <= wheel_files(checkout)


@pytest.mark.parametrize("reason", ["no Node", "broken source", "skipped"])
def test_the_wheel_builds_without_the_ui(checkout, packages, reason):
    if reason == "broken source":
        (checkout / "static" / "src" / "main.ts").write_text("import {")
    variables = {"no Node": {"PATH": ""}, "skipped": {"STRATA_SKIP_UI_BUILD": "1"}}
    files = wheel_files(checkout, **variables.get(reason, {}))
    assert "strata/__init__.py" in files
    assert not any(name.startswith("strata/static/") for name in files)
