import pytest

from tests.support.runners import drivers


@pytest.fixture
def drive(tmp_path):
    with drivers(tmp_path) as drive:
        yield drive
