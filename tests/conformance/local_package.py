"""A package that builds without an index."""

import tomlkit

_BUILD_BACKEND = """\
import zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    {before_build}
    name, info = "localpkg-1.0-py3-none-any.whl", "localpkg-1.0.dist-info/"
    with zipfile.ZipFile(wheel_directory + "/" + name, "w") as wheel:
        wheel.writestr("localpkg.py", "ANSWER = 42")
        wheel.writestr(info + "METADATA", "Metadata-Version: 2.1\\nName: localpkg\\nVersion: 1.0")
        wheel.writestr(info + "WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(info + "RECORD", "")
    return name
"""


def local_package(directory, before_build="pass"):
    """A requirement for `localpkg`, a package built from `directory` without any index."""
    directory.mkdir()
    (directory / "backend.py").write_text(_BUILD_BACKEND.format(before_build=before_build))
    build = {"requires": [], "build-backend": "backend", "backend-path": ["."]}
    project = {"project": {"name": "localpkg", "version": "1.0"}, "build-system": build}
    (directory / "pyproject.toml").write_text(tomlkit.dumps(project))
    return f"localpkg @ {directory.as_uri()}"
