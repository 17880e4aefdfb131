"""What a tenant's cells and builds can and cannot see, on folders that these tests set up."""

import getpass
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from strata.environments import dependencies
from strata.environments.environment import SyncError
from strata.environments.jobs import EnvironmentJobs
from strata.environments.sandbox import (
    Command,
    OtherUser,
    SandboxUnavailable,
    choose_sandbox,
)
from strata_kernel.process import KernelDied
from tests.support.kernels import (
    eventually,
    kernel_of,
    missing,
    open_kernel,
    open_pool,
    printed,
    run,
    start,
)
from tests.support.packages import (
    OFFLINE,
    project,
    query,
    write_project,
    write_source_package,
    write_wheel,
)


@pytest.fixture
def secret(tmp_path, monkeypatch):
    """Another tenant's file, beside a variable of the server's."""
    monkeypatch.setenv("SERVER_TOKEN", "hush")
    path = write_project(tmp_path / "theirs", "their-private-package") / "pyproject.toml"
    return path.resolve()


@pytest.fixture
def sandbox(tmp_path):
    if not shutil.which("bwrap"):
        missing("bubblewrap")
    return choose_sandbox(tmp_path / "ours")


@pytest.mark.parametrize("own_project", [True, False])
async def test_a_cell_sees_only_its_tenant(sandbox, secret, own_project):
    folder = sandbox.root / "notebook"
    folder.mkdir()
    if own_project:
        write_project(folder)
    environment = await EnvironmentJobs(query(folder), None, OFFLINE, sandbox).sync()
    options = {"environment": environment, "variables": {"GIVEN": "yes"}, "sandbox": sandbox}
    async with (
        open_kernel(secret.parent) as theirs,
        open_pool(folder, **options) as pool,
        kernel_of(pool) as kernel,
    ):
        await printed(kernel, "import glob, os, sys, zmq; open('mine', 'w').close()")
        assert (folder / "mine").exists()
        for path in (secret, theirs.connection_file, Path(__file__)):
            assert await printed(kernel, f"print(os.path.exists({str(path)!r}))") == "False"
        assert await printed(kernel, "print(os.getenv('SERVER_TOKEN'), os.getenv('GIVEN'))") == (
            "None yes"
        )
        commands = await printed(kernel, "!cat /proc/[0-9]*/cmdline")
        assert "launcher.py" in commands and "\0".join(psutil.Process().cmdline()) not in commands
        for module in ("os", "zmq"):
            assert await printed(kernel, f"print(os.access({module}.__file__, os.W_OK))") == "False"
        task, _ = await start(kernel, "import time; print(); time.sleep(600)")
        await kernel.stop_running(grace=60)
        assert (await task).content["ename"] == "KeyboardInterrupt"
        with pytest.raises(KernelDied, match="SIGABRT"):
            await run(kernel, "os.abort()")
    await eventually(lambda: not kernel.connection_file.parent.parent.exists())


async def test_a_build_sees_only_its_tenant_and_has_its_own_cache(sandbox, secret):
    folder = write_project(sandbox.root / "notebook")
    jobs = EnvironmentJobs(query(folder), None, OFFLINE, sandbox)
    assert "alpha" in (await jobs.add(str(write_wheel(sandbox.root / "wheels", "alpha")))).packages
    assert (sandbox.root / ".home" / ".cache" / "uv").is_dir()
    code = f"import os; print('saw', os.path.exists({str(secret)!r}), os.getenv('SERVER_TOKEN'))"
    with pytest.raises(SyncError, match="saw False None"):
        await jobs.add(write_source_package(sandbox.root / "nosy", "nosy", code))


async def test_the_server_follows_no_link_out_of_a_notebook(sandbox, secret):
    (sandbox.root / "pyproject.toml").symlink_to(secret)
    assert dependencies.declared(project(sandbox.root)) == []
    with pytest.raises(SyncError, match="outside"):
        await EnvironmentJobs(query(sandbox.root), None, OFFLINE, sandbox).replace_dependencies([])
    assert "their-private-package" in secret.read_text()


def test_variables_reach_the_command_but_not_bubblewrap(sandbox):
    with Command(["/bin/sh", "-c", "echo $KEY"], sandbox.root, {"KEY": "hush"}).options(
        sandbox
    ) as options:
        assert "hush" not in repr(options)
        assert subprocess.check_output(**options) == b"hush\n"
    with pytest.raises(ValueError), Command([], sandbox.root, {"KEY": "\0"}).options(sandbox):
        pass


def test_private_folders_within_the_runtime_are_hidden(sandbox):
    with pytest.raises(SandboxUnavailable, match="Move it"):
        choose_sandbox(sandbox.root, hidden=[sandbox.root / "keys"])
    private = Path(pytest.__file__).parent
    hiding = choose_sandbox(sandbox.root, hidden=[private])
    code = f"import os; print(os.listdir({str(private)!r}))"
    with Command([sys.executable, "-c", code], sandbox.root, {}).options(hiding) as options:
        assert subprocess.check_output(**options) == b"[]\n"


async def test_the_operator_may_name_a_user_instead(tmp_path):
    sandbox = choose_sandbox(tmp_path, getpass.getuser())
    async with open_kernel(tmp_path, variables={}, sandbox=sandbox) as kernel:
        assert await printed(kernel, "!echo $HOME") == str(tmp_path / ".home")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch users")
def test_commands_run_as_that_user_with_none_of_roots_groups(tmp_path):
    nobody = pwd.getpwnam("nobody")
    sandbox = OtherUser(tmp_path, nobody.pw_uid, nobody.pw_gid)
    with Command(["sh", "-c", "id -u; id -G"], Path("/"), {}).options(sandbox) as options:
        assert subprocess.check_output(**options).split() == [b"%d" % n for n in nobody[2:4]]


def test_without_a_way_to_confine_cells_the_reason_is_given(tmp_path, monkeypatch):
    with pytest.raises(SandboxUnavailable, match="no user"):
        choose_sandbox(tmp_path, "no-such-user")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailable, match=r"bubblewrap.*STRATA_NOTEBOOK_HARNESS_USER"):
        choose_sandbox(tmp_path)
