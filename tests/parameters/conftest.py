import pytest

from tests.support.cli import Cli
from tests.support.folders import write_folder


@pytest.fixture
def strata(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Write a folder notebook from its cells, by id."""
    return lambda name, cells, *more: write_folder(tmp_path / name, cells, *more)


@pytest.fixture
def run(strata):
    """The cells of one `strata run`, by id."""

    def run_once(*arguments, **options):
        cells = strata("run", *arguments, "--format", "json", **options).json["cells"]
        return {cell["id"]: cell for cell in cells}

    return run_once
