import functools

import pytest

from tests.fidelity.selection import SETTINGS
from tests.support.server import server_factory


@pytest.fixture(scope="module")
def server_without(tmp_path_factory):
    """Gives the module's one server of each kind, which starts when it is first asked for."""
    with server_factory(tmp_path_factory) as start:
        yield functools.cache(
            lambda without: start(STRATA_NOTEBOOK_WARM_POOL_SIZE=1, **SETTINGS[without])
        )
