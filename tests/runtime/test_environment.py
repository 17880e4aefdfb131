"""uv jobs on real projects, and kernels in the environments that they make."""

import asyncio
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from strata.environments import dependencies
from strata.environments.environment import (
    SyncError,
    installed_pythons,
)
from strata.environments.jobs import EnvironmentJobs
from strata.environments.overlay import ensure_overlay
from tests.support.kernels import eventually, is_running, missing, open_kernel, printed, run, start
from tests.support.packages import (
    OFFLINE,
    current_environment,
    project,
    query,
    write_project,
    write_source_package,
    write_wheel,
)


@pytest.fixture
def variables(tmp_path):
    for name, version in [("alpha", "1.0"), ("alpha", "2.0"), ("beta", "1.0")]:
        write_wheel(tmp_path / "wheels", name, version)
    return os.environ | OFFLINE | {"UV_FIND_LINKS": str(tmp_path / "wheels")}


@pytest.fixture
def folder(tmp_path):
    return write_project(tmp_path / "my nötebook", "alpha==1.0")


@pytest.fixture
def jobs(folder, variables):
    return EnvironmentJobs(query(folder), variables=variables)


def project_files(folder):
    return {p.name: p.is_file() and p.read_bytes() for p in folder.iterdir()}


def another_python():
    return (list(installed_pythons())[1:] or missing("A second Python"))[0]


@pytest.mark.parametrize("text", [None, "# For this project.\n[tool.ruff]\nline-length = 90\n"])
async def test_without_a_project_the_servers_python_is_used(tmp_path, text):
    if text:
        (tmp_path / "pyproject.toml").write_text(text)
    environment = await EnvironmentJobs(query(tmp_path)).sync()
    assert environment.own and str(environment.python) == sys.executable
    assert "tornado" in environment.packages
    assert not (tmp_path / ".venv").exists()


async def test_a_sync_is_needed_only_when_something_changed(folder, variables):
    output = []
    jobs = EnvironmentJobs(query(folder), lambda _stream, text: output.append(text), variables)
    assert current_environment(folder) is None
    first = await jobs.sync()
    assert first.packages == {"alpha": "1.0"} and "alpha==1.0" in "".join(output)
    assert current_environment(folder) == first
    write_project(folder, "alpha==2.0")
    assert current_environment(folder) is None
    assert (await jobs.sync()).fingerprint != first.fingerprint
    shutil.rmtree(folder / ".venv")
    assert current_environment(folder) is None


@pytest.mark.parametrize(
    "name", ["FROZEN", "LOCKED", "DEV", "ONLY_INSTALL_LOCAL", "SYSTEM_PYTHON", "WORKING_DIRECTORY"]
)
async def test_settings_for_the_servers_own_project_do_not_apply(folder, jobs, variables, name):
    await jobs.sync()
    (kept := folder / ".venv" / "kept").touch()
    jobs = EnvironmentJobs(query(folder), variables=variables | {f"UV_{name}": "1"})
    assert set((await jobs.add("beta")).packages) == {"alpha", "beta"}
    assert [each.name for each in dependencies.declared(project(folder))] == ["alpha", "beta"]
    assert kept.exists()


def test_an_export_has_the_source_that_a_marker_chooses(folder):
    with (folder / "pyproject.toml").open("a") as file:
        file.write(
            "[tool.uv.sources]\nalpha = [\n"
            """    { url = "https://a.invalid/old.whl", marker = "python_version < '3'" },\n"""
            """    { url = "https://a.invalid/new.whl", marker = "python_version > '3'" },\n]"""
        )
    assert (
        dependencies.export_requirements(project(folder)) == "alpha @ https://a.invalid/new.whl\n"
    )


async def test_checkouts_agree_on_a_fingerprint_that_follows_the_code(tmp_path, variables):
    fingerprints = []
    for name, code in [("one", "A = 1"), ("two", "A = 1"), ("three", "A = 22")]:
        wheel = write_wheel(write_project(tmp_path / name) / "vendor", "gamma", code=code)
        environment = await EnvironmentJobs(query(tmp_path / name), None, variables).add(str(wheel))
        fingerprints.append(environment.fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


async def test_changes_keep_a_hand_written_file_as_it_was_saved(folder, jobs):
    path = folder / "pyproject.toml"
    path.write_bytes(b"\xef\xbb\xbf# Mine.\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert set((await jobs.add("beta")).packages) == {"alpha", "beta"}
    assert set((await jobs.remove("alpha")).packages) == {"beta"}
    assert (await jobs.replace_dependencies(["alpha<2"])).packages == {"alpha": "1.0"}
    content = path.read_bytes()
    assert content.startswith(b"\xef\xbb\xbf# Mine.\r\n")
    assert content.count(b"\n") == content.count(b"\r\n")
    assert dependencies.declared(project(folder)) == [
        dependencies.Dependency(name="alpha", version="1.0", specifier="<2")
    ]
    assert dependencies.resolved(project(folder)) == [
        dependencies.Dependency(name="alpha", version="1.0")
    ]
    assert dependencies.export_requirements(project(folder)) == "alpha<2\n"


async def test_adding_a_package_gives_a_notebook_its_own_project(folder, jobs):
    (folder / "pyproject.toml").unlink()
    with pytest.raises(SyncError):
        await jobs.add("nowhere")
    assert current_environment(folder).own
    assert (await jobs.add("beta")).packages == {"beta": "1.0"}


async def test_a_failed_job_changes_nothing(folder, jobs, tmp_path):
    before, files = await jobs.sync(), project_files(folder)
    unbuildable = write_source_package(tmp_path / "broken", "broken", "pass")
    for job in [
        lambda: jobs.add("nowhere"),
        lambda: jobs.add(unbuildable),
        lambda: jobs.add("--index-url=file:///elsewhere"),
        lambda: jobs.add("beta\n--upgrade"),
        lambda: jobs.remove("beta"),
        lambda: jobs.replace_dependencies(["beta", unbuildable]),
        lambda: jobs.change_python("3.99"),
        lambda: jobs.change_python("--help"),
    ]:
        with pytest.raises(SyncError):
            await job()
        assert project_files(folder) == files
        assert current_environment(folder) == before


async def test_a_cancelled_job_changes_nothing_and_leaves_no_build(folder, jobs, tmp_path):
    before, files = await jobs.sync(), project_files(folder)
    marker = tmp_path / "building"
    code = f"import os, time; os.symlink(str(os.getpid()), {str(marker)!r}); time.sleep(600)"
    job = asyncio.ensure_future(jobs.add(write_source_package(tmp_path / "slow", "slow", code)))
    await eventually(marker.is_symlink)
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert project_files(folder) == files
    assert current_environment(folder) == before
    await eventually(lambda: not is_running(int(os.readlink(marker))))


async def test_a_save_during_a_failing_sync_is_kept(folder, jobs, tmp_path):
    code = f"open({str(folder / 'pyproject.toml')!r}, 'a').write('# Saved.')"
    write_project(folder, write_source_package(tmp_path / "broken", "broken", code))
    with pytest.raises(SyncError):
        await jobs.sync()
    assert (folder / "pyproject.toml").read_text().endswith("# Saved.")


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ('version = "1"', "version = ", 3),
        ("alpha==1.0", "alpha >> 1", 6),
        ("alpha==1.0", "alpha==9", 6),
        (">=3.10", "==3.99.*", 4),
    ],
)
async def test_a_bad_project_names_its_line_and_keeps_the_environment(folder, jobs, old, new, line):
    before = await jobs.sync()
    path = folder / "pyproject.toml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SyncError) as raised:
        await jobs.sync()
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert new in path.read_text()
    assert project(folder).environment() == before


async def test_changing_python(folder, jobs):
    version = another_python()
    (folder / ".python-version").write_text(next(iter(installed_pythons())))
    await jobs.sync()
    changed = await jobs.change_python(version)
    assert changed.python_version.startswith(f"{version}.") and "alpha" in changed.packages
    assert dependencies.requested_python(project(folder)) == version
    assert [path.name for path in folder.glob(".venv*")] == [".venv"]


async def test_a_project_that_is_a_package_is_importable_and_counts_as_local(folder, jobs):
    (folder / "src" / "study").mkdir(parents=True)
    (folder / "src" / "study" / "__init__.py").write_text("VALUE = 3")
    with open(folder / "pyproject.toml", "a") as file:
        file.write('[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n')
    async with open_kernel(folder, environment=await jobs.sync()) as kernel:
        code = "import study, strata_kernel.installed as i; print(i.is_installed(study.__file__))"
        assert await printed(kernel, code) == "False"


async def test_a_kernel_sees_its_own_packages_and_not_the_servers(folder, jobs, variables):
    environment = await jobs.sync()
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    async with open_kernel(folder, environment=environment, variables=variables) as kernel:
        prefix = await printed(kernel, "import alpha, cloudpickle, sys, xxhash; print(sys.prefix)")
        assert prefix == str(folder / ".venv")
        assert list(folder.glob(".venv/lib/*/site-packages/__pycache__/alpha.*.pyc"))
        for module in ("numpy", "pyarrow", "pydantic", "strata.server"):
            assert (await run(kernel, f"import {module}")).content["ename"] == "ModuleNotFoundError"
        await printed(kernel, "%pip install -q beta\nimport beta")
        assert current_environment(folder).packages == {"alpha": "1.0", "beta": "1.0"}
        assert current_environment(folder).fingerprint != environment.fingerprint
        await printed(kernel, "!pip uninstall -y beta")
        assert current_environment(folder) == environment


async def test_overlays_built_at_once_agree(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    environment = await jobs.sync()
    with ThreadPoolExecutor(4) as threads:
        (overlay,) = set(threads.map(ensure_overlay, [environment] * 4))
    assert list(overlay.parent.iterdir()) == [overlay]
    assert (overlay / "ipykernel" / "__init__.py").exists()


@pytest.mark.parametrize(
    "locked",
    [
        "typing-extensions==4.5.0 psutil==5.9.8",
        "typing-extensions==4.12.2",
        "traitlets==5.9.0",
        "pygments==2.3.1",
    ],
)
async def test_a_lock_too_old_for_the_usual_overlay_gets_a_kernel(tmp_path, locked):
    """They get older kernel packages from the index, but for the last, which none suit."""
    write_project(tmp_path, *locked.split())
    name, _, version = locked.split()[0].partition("==")
    async with open_kernel(
        tmp_path, environment=await EnvironmentJobs(query(tmp_path)).sync()
    ) as kernel:
        code = f"import importlib.metadata as m; print(m.version({name!r}))"
        assert await printed(kernel, code) == version


@pytest.mark.parametrize(
    ("python", "locked"),
    [("3.10", ""), ("3.11", "ipykernel==6.29.5"), ("3.12", "ipykernel<7"), ("3.13", "")],
)
async def test_other_pythons_and_ipykernels(tmp_path, python, locked):
    """These fetch the kernel's packages from the package index, once."""
    if python not in installed_pythons():
        pytest.skip(f"Python {python} is not installed")
    write_project(tmp_path, *locked.split(), python=f"=={python}.*")
    async with open_kernel(
        tmp_path, environment=await EnvironmentJobs(query(tmp_path)).sync()
    ) as kernel:
        code = "import asyncio, ipykernel, sys; print(sys.version[:4], ipykernel.version_info[0])"
        assert await printed(kernel, code) == f"{python} {6 if locked else 7}"
        for number in range(1000):
            assert await printed(kernel, f"print({number})") == str(number)
        assert (await run(kernel, "display(1); 2")).of("display_data", "execute_result")[1]
        assert (await run(kernel, "1 / 0")).of("error")
        assert (await run(kernel, "input()", lambda *_: asyncio.sleep(0, "a"))).of("execute_result")
        task, _ = await start(kernel, "print(); await asyncio.sleep(600)")
        await kernel.stop_running(grace=60)
        assert (await task).content["status"] == "error"
        assert (await kernel.request("inspect_request", {"code": "sys", "cursor_pos": 3}))["found"]
