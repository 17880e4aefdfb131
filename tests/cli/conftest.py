import pytest

from tests.support.cli import Cli


@pytest.fixture
def strata(tmp_path):
    return Cli(tmp_path)
