"""Checkouts of one project, which have only a shared cache in common."""

import asyncio
import os
import shlex
import shutil
import sysconfig
import uuid
import venv
from pathlib import Path

import yaml

from strata.backends.remote.config import RemoteOptions
from strata.environments.environment import own_environment
from strata.notebook.document import load_notebook
from strata.scheduler.options import RunnerOptions
from strata.scheduler.runner import Runner
from tests.support.cli import Cli
from tests.support.manual import ROOT, blocks
from tests.support.server import write_notebook

BUCKET = "s3://team-bucket/strata"
IN_CI = {
    "CI": "true",
    "GITHUB_ACTIONS": "true",
    "GITHUB_TOKEN": "dummy-github-token",
    "GITHUB_RUN_ID": "42",
    "RUNNER_OS": "Linux",
    "TZ": "UTC",
    "TERM": "dumb",
    "LANG": "C.UTF-8",
}


CELLS = {
    "load": "rows = [line * 999 for line in open('data.txt')]",
    "count": "class Box: pass\nbox = Box()\nbox.size = len(rows)",
    "show": "print(box.size)",
}


class Team:
    """Checkouts of one notebook that share a cache in a folder."""

    def __init__(self, root, cells=CELLS, **config):
        self.cache, self.original = root / "cache", write_notebook(root, {}, cells, **config)
        (self.original / "data.txt").write_text("a\nb\n")

    def checkout(self):
        return shutil.copytree(self.original, self.original.with_name(uuid.uuid4().hex))

    def run(self, path=None, inherited=(), **remote):
        """The cells that executed in a checkout, and all the results."""
        remote = RemoteOptions(**{"shared_cache": str(self.cache)} | remote)
        options = RunnerOptions(pool_size=0, inherited=dict(inherited), remote=remote)

        async def run_all():
            runner = Runner(load_notebook(path or self.checkout()), lambda event: None, options)
            runner.update(environment=own_environment())
            try:
                return await runner.run_all()
            finally:
                await runner.close()

        results = asyncio.run(run_all())
        assert {result.outcome for result in results.values()} == {"ok"}
        return [name for name, result in results.items() if not result.cache_hit], results


class Computer:
    """Has its own home, a checkout, and elsewhere an environment with the project as editable."""

    def __init__(self, home, project, place, cache):
        self.cache, self.checkout = cache, home / place
        shutil.copytree(project, self.checkout, copy_function=shutil.copyfile)  # With new times.
        environment = home / f"env-of-{home.name}"
        venv.create(environment, symlinks=True)
        (packages,) = environment.glob("lib/python*/site-packages")
        for each in Path(sysconfig.get_path("purelib")).iterdir():
            if each.suffix != ".pth" and "strata" not in each.name:
                (packages / each.name).symlink_to(each)
        (packages / "project.pth").write_text(f"{self.checkout / 'src'}\n")
        self.variables = {
            "HOME": str(home),
            "VIRTUAL_ENV": str(environment),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        }

    def run_in_ci(self, notebook):
        """The manual's workflow. Returns the cells' results."""
        (workflow,) = blocks(ROOT / "docs/remote.md", "yaml")
        (job,) = yaml.safe_load(workflow)["jobs"].values()
        secrets = {name: "dummy-credential" for name in job["env"] if name.startswith("AWS")}
        return self._run(job["steps"][-1]["run"], notebook, job["env"] | secrets | IN_CI)

    def run_next_morning(self, notebook):
        (script,) = (b for b in blocks(ROOT / "docs/remote.md", "sh") if "MODE=read" in b)
        export, command = script.strip().splitlines()
        variables = dict(each.split("=") for each in shlex.split(export)[1:])
        return self._run(command, notebook, variables)

    def _run(self, command, notebook, variables):
        program, *arguments = shlex.split(command.replace("train.ipynb", notebook))
        assert program == "strata"
        variables = {name: v.replace(BUCKET, str(self.cache)) for name, v in variables.items()}
        run = Cli(self.checkout)(*arguments, "--format", "json", **self.variables, **variables)
        return run.json["cells"]


def ci_and_laptop(root, project):
    (project / ".git").mkdir(exist_ok=True)
    ci = Computer(root / "runner", project, "work/shop/shop", root / "cache")
    return ci, Computer(root / "ada", project, "my code", root / "cache")
