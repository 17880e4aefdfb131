"""Which Python a notebook gets, and what Strata does and does not do to it."""

import os
import shlex
import sys

import pytest
from msgspec.structs import replace

from strata.environments.environment import SyncError
from strata.environments.jobs import EnvironmentJobs
from strata.environments.sandbox import SandboxUnavailable, choose_sandbox
from strata.environments.selection import PythonQuery, choose_python
from strata.session.environment import EnvironmentChange
from strata.session.errors import JobFailed, SessionError
from strata.session.watching.watcher import SessionWatcher
from tests.support.cli import Cli
from tests.support.folders import contents, write_folder
from tests.support.kernels import eventually, missing
from tests.support.packages import OFFLINE, make_environment, query, uv, write_project, write_wheel
from tests.support.studies import study  # noqa: F401

# ruff: noqa: F811
PREFIX = "import sys\nprint(sys.prefix)"
WORKSPACE = '[tool.uv.workspace]\nmembers = ["study", "libs/*"]\nexclude = ["libs/old"]\n'


@pytest.fixture(autouse=True)
def wheels(tmp_path, tmp_path_factory, monkeypatch):
    """`tmp_path` is a repository, and uv can install only these wheels."""
    (tmp_path / ".git").mkdir()
    folder = tmp_path_factory.mktemp("wheels")
    for name, value in (OFFLINE | {"UV_FIND_LINKS": str(folder), "PIP_NO_INDEX": "1"}).items():
        monkeypatch.setenv(name, value)
    releases = [("alpha", "1.0"), ("alpha", "2.0"), ("beta", "1.0"), ("gamma", "1.0")]
    for name, version in releases:
        write_wheel(folder, name, version, f"VERSION = {version}")


def site_of(venv):
    return next(venv.glob("lib/*/site-packages"))


def install_kernelspec(folder, name, python, monkeypatch):
    (folder / "kernels" / name).mkdir(parents=True)
    argv = f'["{python}", "-m", "ipykernel_launcher", "-f", "{{connection_file}}"]'
    (folder / "kernels" / name / "kernel.json").write_text(f'{{"argv": {argv}}}')
    monkeypatch.setenv("JUPYTER_PATH", str(folder))


def test_each_source_gives_way_to_the_one_before(tmp_path, monkeypatch):
    strata, folder = Cli(tmp_path), write_folder(tmp_path / "a" / "study", {"a": PREFIX})
    manifest = (folder / "notebook.toml").read_text()

    def check(source, prefix, *options, settings=""):
        (folder / "notebook.toml").write_text(settings + manifest)
        (cell,) = strata("run", folder, "--format", "json", *options).json["cells"]
        python = strata("status", folder, *options).json["python"]
        assert (python["source"], cell["stdout"]) == (source, f"{prefix}\n")

    def environment(name, package):  # Environments with the same packages would share results.
        make_environment(tmp_path / name, package)
        return tmp_path / name

    (folder / "cells" / "a.py").write_text(f"# @nocache\n{PREFIX}")
    check("own", sys.prefix)
    strata.env["VIRTUAL_ENV"] = str(active := environment("active", "alpha"))
    check("active", active)
    check("project", environment(".venv", "beta"))
    shown = strata("status", folder, "--format", "human").out
    assert "Cells use ../../.venv, the nearest virtual environment." in shown
    write_project(folder)
    check("notebook", folder / ".venv")
    install_kernelspec(tmp_path, "lab", active / "bin" / "python", monkeypatch)
    strata.env["JUPYTER_PATH"] = str(tmp_path)
    check("kernelspec", active, settings='kernel = "lab"\n')
    both = 'kernel = "lab"\npython = "../../.venv"\n'
    check("setting", tmp_path / ".venv", settings=both)
    check("option", active, "--python", "active/bin/python", settings=both)


def test_the_search_ends_at_the_repository_and_below_shared_folders(tmp_path, monkeypatch):
    make_environment(tmp_path / ".venv")
    (folder := tmp_path / "outer" / "inner" / "study").mkdir(parents=True)
    write_project(folder.parent, "alpha")  # It shows no sign of uv, so it is passed over.
    assert choose_python(query(folder)).interpreter.python == tmp_path / ".venv/bin/python"
    (tmp_path / "outer" / ".git").write_text("gitdir: elsewhere")
    assert choose_python(query(folder)).source == "own"
    (tmp_path / "outer" / ".git").unlink()
    tmp_path.chmod(0o1777)
    assert choose_python(query(folder)).source == "own"
    tmp_path.chmod(0o700)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert choose_python(query(folder)).source == "own"


def test_a_conda_environment_is_asked_about_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "deleted"))
    monkeypatch.setenv("CONDA_PREFIX", sys.base_prefix)
    if not os.path.exists(f"{sys.base_prefix}/bin/python"):
        pytest.skip("this Python has no `python` command")
    choice = choose_python(query(tmp_path))
    assert choice.source == "active" and "conda" in choice.reason
    assert choice.interpreter.prefixes[0].samefile(sys.base_prefix)


@pytest.mark.parametrize(
    ("name", "why"), [("gone", "there is no"), ("notebook.toml", "not a working Python")]
)
def test_a_python_that_cannot_be_used_is_reported_and_no_other_is_tried(tmp_path, name, why):
    folder = write_folder(tmp_path / "study", {"a": "1"}, f'python = "{name}"\n')
    assert why in Cli(tmp_path)("run", folder, status=2).err
    assert why in Cli(tmp_path)("status", folder).json["python"]["error"]


@pytest.mark.parametrize("where", [".", "study"])
async def test_an_environment_that_others_made_is_left_as_it_is(study, tmp_path, where):
    nb = await study({"a": "import alpha, gamma\nprint(alpha.VERSION)"})
    project = write_project(tmp_path / where, "alpha==2.0")
    uv("lock", cwd=project)
    make_environment(venv := project / ".venv", "alpha==1.0", "gamma")
    before = contents(venv), (project / "uv.lock").read_bytes()
    await nb.reopen()
    assert await nb.printed("a") == "1.0"
    await nb.session.environment.run(EnvironmentChange("sync"))
    for change in [
        EnvironmentChange("remove", "alpha"),
        EnvironmentChange("import", requirements=["beta"]),
        EnvironmentChange("change_python", python_version="3.12"),
    ]:
        with pytest.raises(JobFailed, match="use the tool that made it"):
            await nb.session.environment.run(change)
    with pytest.raises(JobFailed):
        await nb.session.environment.run(EnvironmentChange("add", "nowhere"))
    assert before == (contents(venv), (project / "uv.lock").read_bytes())

    await nb.session.environment.run(EnvironmentChange("add", "beta"))
    assert nb.session.environment.current.packages == dict.fromkeys(
        ["alpha", "beta", "gamma"], "1.0"
    )
    assert "beta" in (project / "pyproject.toml").read_text()
    assert nb.status("a") == "ready"


@pytest.mark.parametrize("locked", [True, False])
async def test_a_uv_project_with_no_environment_gets_one_out_of_its_way(study, tmp_path, locked):
    with (write_project(tmp_path, "alpha") / "pyproject.toml").open("a") as file:
        file.write("[tool.uv]\n")
    if locked:
        uv("lock", "--upgrade-package", "alpha==1.0", cwd=tmp_path)
    before = contents(tmp_path)
    nb = await study({"a": "import alpha\nprint(alpha.VERSION)"})
    assert await nb.printed("a") == ("1.0" if locked else "2.0")
    assert before == {k: v for k, v in contents(tmp_path).items() if not k.startswith("study/")}
    assert sorted(os.listdir(nb.path)) == [".strata", "cells", "notebook.toml"]
    await nb.session.environment.run(EnvironmentChange("add", "beta"))
    assert "beta" in nb.session.environment.current.packages


def test_a_workspace_member_uses_the_environment_at_the_root(tmp_path):
    (tmp_path / "pyproject.toml").write_text(WORKSPACE)
    make_environment(tmp_path / ".venv")
    for name in ("new", "old"):
        (write_project(tmp_path / "libs" / name) / "study").mkdir()
    choice = choose_python(query(tmp_path / "libs/new/study"))
    assert choice.interpreter.python == tmp_path / ".venv/bin/python"
    assert (choice.project.folder, choice.project.root) == (tmp_path / "libs/new", tmp_path)
    assert choose_python(query(tmp_path / "libs/old/study")).project.folder == tmp_path


async def test_a_change_of_the_lock_at_a_workspaces_root_is_synced(study, tmp_path):
    (tmp_path / "pyproject.toml").write_text(WORKSPACE)
    nb = await study({"a": "import alpha\nprint(alpha.VERSION)"})
    write_project(nb.path, "alpha")
    assert await nb.printed("a") == "2.0"
    uv("lock", "--upgrade-package", "alpha==1.0", cwd=tmp_path)
    assert await nb.printed("a") == "1.0"
    lock = (tmp_path / "uv.lock").read_bytes()
    with pytest.raises(JobFailed):
        await nb.session.environment.run(EnvironmentChange("add", "nowhere"))
    assert (tmp_path / "uv.lock").read_bytes() == lock


async def test_a_first_sync_that_fails_leaves_the_environment_to_strata(tmp_path):
    jobs = EnvironmentJobs(query(write_project(tmp_path, "nowhere")))
    with pytest.raises(SyncError):
        await jobs.sync()
    write_project(tmp_path, "beta")
    assert (await jobs.sync()).packages == {"beta": "1.0"}


@pytest.mark.parametrize("level", ["notebook", "cell"])
def test_the_hint_installs_where_a_kernelspecs_cells_run(tmp_path, monkeypatch, level):
    install_kernelspec(tmp_path, "lab", make_environment(tmp_path / "lab"), monkeypatch)
    write_wheel(tmp_path / "wheels", "tabulate")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "wheels"))
    top, note = ('kernel = "lab"\n', "") if level == "notebook" else ("", "# @kernel lab\n")
    strata = Cli(tmp_path)
    folder = write_folder(tmp_path / "study", {"a": f"{note}import tabulate"}, top)
    hint = strata("run", "study", status=1).out.partition("To install it: strata ")[2]
    strata(*shlex.split(hint.splitlines()[0]))
    strata("run", "study")
    assert sorted(os.listdir(folder)) == [".strata", "cells", "notebook.toml"]


async def test_an_install_from_outside_makes_only_its_users_stale(study, tmp_path):
    python = make_environment(tmp_path / ".venv", "alpha==1.0", "beta")
    nb = await study({"a": "import alpha\nprint(alpha.VERSION)", "b": "import beta"})
    await nb.session.runs.run_all()
    nb.session.feature(SessionWatcher)
    uv("pip", "install", "--python", python, "alpha==2.0")
    await eventually(lambda: nb.status("a") != "ready")
    assert (await nb.printed("a"), nb.status("b")) == ("2.0", "ready")


@pytest.mark.parametrize("line", ["{}", "import sys; sys.path.append({!r})"])
async def test_cells_follow_a_pth_file_and_the_code_that_it_points_to(study, tmp_path, line):
    make_environment(tmp_path / ".venv", "beta")
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "ours.py").write_text(f"def name(): return {name!r}")
    guarded = "try:\n    from ours import name\nexcept ImportError:\n    name = str"
    nb = await study({"a": guarded, "b": "print(name())", "c": "import beta"})
    assert (await nb.printed("b"), await nb.printed("c")) == ("", "")
    for name in ("one", "two"):
        (site_of(tmp_path / ".venv") / "ours.pth").write_text(line.format(str(tmp_path / name)))
        assert await nb.printed("b") == name
    (tmp_path / "two" / "ours.py").write_text("def name(): return 'edited'")
    assert (await nb.printed("b"), nb.status("c")) == ("edited", "ready")


@pytest.mark.parametrize("line", ["{}", "import site; site.addsitedir({!r})"])
async def test_the_packages_of_a_linked_environment_count_as_installed(study, tmp_path, line):
    shared = make_environment(tmp_path / "shared", "alpha==1.0", "beta")
    make_environment(tmp_path / ".venv")
    site = site_of(tmp_path / "shared")
    (site_of(tmp_path / ".venv") / "shared.pth").write_text(line.format(str(site)))
    check = "import beta, strata_kernel.installed as i\nprint(i.is_installed(beta.__file__))"
    nb = await study({"a": "import alpha\nprint(alpha.VERSION)", "b": check})
    assert (await nb.printed("a"), await nb.printed("b")) == ("1.0", "True")
    assert not list(site.glob("__pycache__/alpha*"))
    uv("pip", "install", "--python", shared, "alpha==2.0")
    assert await nb.printed("a") == "2.0"


async def test_a_library_whose_options_are_followed_may_be_local_code(study, tmp_path):
    make_environment(tmp_path / ".venv")
    (package := tmp_path / "vendor" / "pandas").mkdir(parents=True)
    options = "import types\noptions = types.SimpleNamespace(d={})"
    (package / "__init__.py").write_text(f"import wave\n{options}")
    (site_of(tmp_path / ".venv") / "vendor.pth").write_text(str(package.parent))
    nb = await study({"a": "import pandas\nprint(pandas.options.d)"})
    assert await nb.printed("a") == "{}"


async def test_cells_follow_an_editable_install_to_another_checkout(study, tmp_path):
    python = make_environment(tmp_path / ".venv")
    nb = await study({"a": "import study", "b": "print(study.NAME)"})
    for name in ("one", "two"):
        (package := write_project(tmp_path / name) / "src" / "study").mkdir(parents=True)
        (package / "__init__.py").write_text(f"NAME = {name!r}")
        with (tmp_path / name / "pyproject.toml").open("a") as file:
            file.write('[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n')
        uv("pip", "install", "--python", python, "--editable", tmp_path / name)
        assert await nb.printed("b") == name
    (package / "__init__.py").write_text("NAME = 'built'")
    uv("pip", "install", "--python", python, "--reinstall", tmp_path / "two")
    (package / "__init__.py").write_text("NAME = 'two'")
    assert await nb.printed("b") == "built"


async def test_pip_in_a_cell_installs_into_an_environment_that_has_no_pip(study, tmp_path):
    make_environment(tmp_path / ".venv")
    nb = await study(
        {"a": "%pip install -q beta\n!pip install -q gamma", "b": "import beta, gamma"}
    )
    await nb.printed("a")
    await nb.printed("b")
    assert set(nb.session.environment.current.packages) == {"beta", "gamma"}


async def test_a_tenant_gets_no_python_from_outside_its_folder(study, tmp_path, monkeypatch):
    make_environment(theirs := tmp_path / ".venv", "alpha")
    monkeypatch.setenv("VIRTUAL_ENV", str(theirs))
    nb = await study({"a": PREFIX})
    confined = replace(query(nb.path), root=nb.path)
    assert choose_python(confined).source == "own"
    (nb.path / "link").symlink_to(theirs)
    for setting in (str(theirs), "../.venv/bin/python", "link", sys.executable, "/nowhere"):
        choice = choose_python(replace(confined, setting=setting))
        assert "outside the permitted folder" in choice.problem and not choice.environment()

    (program := nb.path / "fake" / "bin" / "python").parent.mkdir(parents=True)
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran")
    program.chmod(0o755)
    assert choose_python(replace(confined, setting="fake")).problem
    assert not (tmp_path / "ran").exists()

    try:
        options = {"sandbox": choose_sandbox(nb.path), "root": nb.path, "inherited": {}}
    except SandboxUnavailable:
        missing("bubblewrap")
    manifest = (nb.path / "notebook.toml").read_text()
    make_environment(nb.path / "env", "beta")
    (nb.path / "notebook.toml").write_text(f'python = "env"\n{manifest}')
    assert await (await nb.reopen(**options)).printed("a", "rerun") == str(nb.path / "env")
    (nb.path / "notebook.toml").write_text(f'python = "link"\n{manifest}')
    with pytest.raises(SessionError, match="outside the permitted folder"):
        await nb.run("a")
    await nb.reopen(**options, python=str(theirs))  # The operator's choice.
    assert await nb.printed("a", "rerun") == str(theirs)
    with pytest.raises(JobFailed, match="operator"):
        await nb.session.environment.run(EnvironmentChange("add", "beta"))


@pytest.mark.parametrize("style", [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
async def test_a_scripts_dependencies_make_its_environment(tmp_path, style):
    block = (
        '# /// script\n# dependencies = ["alpha==1.0"]\n#\n# [tool.strata]\n# timeout = 9\n# ///\n'
    )
    script, (mark, newline) = tmp_path / "sales.py", style
    script.write_bytes(mark + f"{block}\n# %%\nx = 1\n".encode().replace(b"\n", newline))
    make_environment(tmp_path / ".venv")
    script_query = PythonQuery(tmp_path, tmp_path / ".strata" / "sales.py", script)
    jobs, before = EnvironmentJobs(script_query), script.read_bytes()
    first = await jobs.sync()
    assert first.packages == {"alpha": "1.0"} and script.read_bytes() == before

    def type_a_cell(*_):
        script.write_bytes(script.read_bytes().replace(b"x = 1", b"x = 2"))

    with pytest.raises(SyncError):
        await EnvironmentJobs(script_query, type_a_cell).add("nowhere")
    assert script.read_bytes() == before.replace(b"x = 1", b"x = 2")
    assert choose_python(script_query).environment(must_be_current=True) == first
    assert set((await jobs.add("beta")).packages) == {"alpha", "beta"}
    assert set((await jobs.remove("alpha")).packages) == {"beta"}
    assert set((await jobs.replace_dependencies(["gamma"])).packages) == {"gamma"}
    assert choose_python(script_query).environment(must_be_current=True)
    assert script.read_bytes().startswith(mark + b"# /// script" + newline)
    assert script.read_bytes().endswith(b"# ///\n\n# %%\nx = 2\n".replace(b"\n", newline))
    assert b"# timeout = 9" + newline in script.read_bytes()
    assert sorted(os.listdir(tmp_path)) == [".git", ".strata", ".venv", "sales.py"]

    script.write_bytes(before.replace(b"alpha==1.0", b"alpha==9"))
    with pytest.raises(SyncError, match=r"sales\.py:2: "):
        await jobs.sync()


async def test_plotly_and_running_a_notebook_need_no_nbformat_of_their_own(study, tmp_path):
    import nbformat
    import plotly

    make_environment(tmp_path / ".venv")
    installed = os.path.dirname(plotly.__path__[0])
    for name in os.listdir(installed):
        if "plotly" in name or name.startswith("narwhals"):
            (site_of(tmp_path / ".venv") / name).symlink_to(f"{installed}/{name}")
    figure = "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1])).show()"
    nb = await study({"a": figure, "b": "%run other.ipynb"})
    other = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("print(6 * 7)")])
    nbformat.write(other, nb.path / "other.ipynb")
    shown = (await nb.run("a")).outputs
    assert any("application/vnd.plotly.v1+json" in each.get("data", ()) for each in shown)
    assert await nb.printed("b") == "42"


async def test_an_environment_whose_jupyter_is_too_old_still_gets_a_kernel(
    study, tmp_path, monkeypatch
):
    """These come from the package index."""
    monkeypatch.undo()
    make_environment(tmp_path / ".venv", "ipykernel==6.15.3", "ipython==7.34.0")
    nb = await study({"a": "x = [1]\ndisplay(x)\nx;", "b": f"x.append(2)\n{PREFIX}"})
    assert await nb.printed("b") == str(tmp_path / ".venv")
    assert len((await nb.run("a")).outputs) == 1
    nb.edit("b", "1 / 0")
    assert "ZeroDivisionError" in await nb.error("b")
