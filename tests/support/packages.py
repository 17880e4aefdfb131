"""Projects and wheels that uv can install with no index."""

import base64
import hashlib
import subprocess
import sys
import zipfile

from strata.environments.environment import uv_binary
from strata.environments.selection import PythonQuery, choose_python, folder_project

# A folder with no packages as the index, so that not even uv's cache can supply one.
OFFLINE = {"UV_OFFLINE": "1", "UV_DEFAULT_INDEX": "file:///usr/bin"}


def query(folder):
    """What decides the Python of a folder notebook that has no settings."""
    return PythonQuery(folder, folder / ".strata")


def project(folder):
    return folder_project(query(folder))


def current_environment(folder):
    return choose_python(query(folder)).environment(must_be_current=True)


def uv(*arguments, cwd="/"):
    subprocess.run([uv_binary(), "--quiet", *map(str, arguments)], check=True, cwd=cwd)


def make_environment(folder, *packages, python=sys.executable):
    uv("venv", "--python", python, folder)
    if packages:
        uv("pip", "install", "--python", folder / "bin" / "python", *packages)
    return folder / "bin" / "python"


def write_wheel(folder, name, version="1.0", code="ANSWER = 42"):
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": code,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(map(_record, files.items())) + f"{info}/RECORD,,\n"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def _record(file):
    name, content = file[0], file[1].encode()
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(content)}\n"


def write_source_package(folder, name, while_building):
    """A requirement for a package whose build runs some code, and then fails."""
    folder.mkdir()
    (folder / "backend.py").write_text(
        f"def build_wheel(*args, **kwargs):\n    exec({while_building!r})\n    raise SystemExit(1)"
    )
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nversion = "1"\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    return f"{name} @ {folder.as_uri()}"


def write_project(folder, *dependencies, python=">=3.10"):
    folder.mkdir(parents=True, exist_ok=True)
    listed = "".join(f'    "{each}",\n' for each in dependencies)
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "study"\nversion = "1"\nrequires-python = "{python}"\n'
        f"dependencies = [\n{listed}]\n"
    )
    return folder
