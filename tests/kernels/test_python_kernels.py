import sys

import pytest

from strata.environments.environment import installed_pythons
from strata.environments.sandbox import SandboxUnavailable, choose_sandbox
from strata.kernels import specs
from strata.kernels.specs import interpreter_of
from strata.session.repl import Repls
from tests.support.api import Api
from tests.support.cli import Cli
from tests.support.kernels import missing
from tests.support.packages import make_environment, uv, write_wheel
from tests.support.server import ok

LAUNCH = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]


@pytest.mark.parametrize("major", [6, 7])
async def test_a_python_kernelspec_gets_the_whole_promise(study, install, tmp_path, major):
    wheel = write_wheel(tmp_path / "wheels", "answers")
    python = make_environment(tmp_path / "env", f"ipykernel=={major}.*", wheel)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    installed = sorted(path.name for path in site.iterdir() if path.name != "__pycache__")
    install("lab", [python, *LAUNCH], "python", env={"WHERE": "lab"})
    cells = {
        "a": "import answers, ipykernel, os, sys\nfound = [answers.ANSWER]",
        "b": "found.append(ipykernel.version_info[0])",
        "c": "print(found, os.environ['WHERE'], sys.prefix)",
        "d": "numbers = (n for n in range(3))",
    }
    nb = await study(cells, 'kernel = "lab"\n')
    assert await nb.printed("c") == f"[42, {major}] lab {tmp_path / 'env'}"
    await nb.reopen()
    nb.edit("c", "print(found)")
    assert (await nb.printed("c"), nb.ran) == (f"[42, {major}]", ["c"])
    repls = nb.session.feature(Repls)
    await repls.open("c")
    assert (await repls.evaluate("c", "__import__('answers').ANSWER + len(found)")).result == "44"
    assert installed == sorted(path.name for path in site.iterdir() if path.name != "__pycache__")
    assert sorted(path.name for path in nb.path.iterdir()) == [".strata", "cells", "notebook.toml"]

    uv(
        "pip",
        "install",
        "--python",
        python,
        write_wheel(tmp_path / "wheels", "answers", "2.0", "ANSWER = 7"),
    )
    nb.session.runner.update()
    assert nb.session.runner.state("a").causes[0].message == "answers went from 1.0 to 2.0."
    assert await nb.printed("c") == f"[7, {major}]"


def test_a_spec_is_read_as_jupyter_reads_it(install):
    install("own", ["{prefix}/bin/python", *LAUNCH], "python", interrupt_mode="Message")
    spec = specs.find("own")
    assert spec.interrupts_by_message
    assert interpreter_of(spec).prefixes[0].samefile(sys.prefix)


async def test_values_pass_between_pythons_and_a_wrapper_is_honoured(study, install, tmp_path):
    python = make_environment(tmp_path / "env")
    install("wrapped", ["env", "ACTIVATED=yes", python, *LAUNCH], "python")
    cells = {
        "a": "def double(x): return 2 * x\nnumbers = (n for n in range(4))",
        "b": "# @kernel wrapped\nimport os\nmade = double(sum(numbers)), os.environ['ACTIVATED']",
        "c": "print(made)",
    }
    assert await (await study(cells)).printed("c") == "(12, 'yes')"


async def test_only_data_passes_between_versions_of_python(study, install, tmp_path):
    others = list(installed_pythons().values())[1:]
    if not others:
        pytest.skip("this machine has one version of Python")
    install("other", [make_environment(tmp_path / "env", python=others[0]), *LAUNCH], "python")
    cells = {
        "a": "data = [1]\ndef f(): pass",
        "b": "# @kernel other\nprint(data)",
        "c": "# @kernel other\nf()",
    }
    nb = await study(cells)
    assert await nb.printed("b") == "[1]"
    assert "Only data passes between versions" in await nb.error("c")


async def test_a_service_confines_kernels_and_attaches_to_none(study, install, tmp_path, r):
    python = make_environment(tmp_path / "env", write_wheel(tmp_path / "wheels", "answers"))
    install("lab", [python, *LAUNCH], "python")
    (secret := tmp_path / "secret").write_text("ours")
    cells = {
        "a": "# @kernel lab\nimport answers, os\nn = answers.ANSWER\n"
        f"print(os.path.exists('{secret}'))",
        "b": f"cat(n, file.exists('{secret}'))",
        "c": f"# @kernel bash\ntest -e {secret} || echo hidden",
        "d": "# @kernel existing:kernel.json\n1",
        "e": "# @kernel http://127.0.0.1:1/api/kernels/k\n1",
    }
    nb = await study(cells, b="r")
    try:
        sandbox = choose_sandbox(nb.path)
    except SandboxUnavailable:
        missing("bubblewrap")
    await nb.reopen(sandbox=sandbox, root=nb.path, inherited={})
    assert [await nb.printed(cell) for cell in "abc"] == ["False", "42 FALSE", "hidden"]
    for cell in "de":
        assert "Only a personal server" in await nb.error(cell)


async def test_kernels_are_listed_and_chosen(install, tmp_path):
    install("lab", [sys.executable, *LAUNCH], "python")
    install("remote", ["x"], "scala", metadata={"kernel_provisioner": {"provisioner_name": "yarn"}})
    api = Api(tmp_path / "notebooks")
    try:
        session = (await api.notebook({"a": "echo hi"})).id
        listed = ok(await api.request("GET", f"/{session}/kernels"))
        assert (
            ok(await api.request("PUT", f"/{session}/kernel", {"kernel": "bash"}))["kernel"]
            == "bash"
        )
    finally:
        await api.stop()
    kernels = {each["name"]: each for each in listed["kernels"]}
    assert [kernels[name]["support"] for name in ("lab", "bash")] == ["python", "other"]
    assert "provisioner yarn" in kernels["remote"]["problem"]
    strata = Cli(tmp_path)
    assert strata("kernels", "--format", "json").json == listed
    assert ["bash", "bash", "in", "order", "Bash"] in map(
        str.split, strata("kernels").out.splitlines()
    )
