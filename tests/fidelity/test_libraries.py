"""The promise with real libraries. These are slow, and need the `libraries` extra:

uv pip install --constraint constraints.txt --editable '.[dev,libraries]'
scripts/test -m libraries --dist load
"""

import pytest

from tests.fidelity.play import play
from tests.fidelity.scenarios import load_scenarios
from tests.fidelity.selection import HERE, select
from tests.support.oracle import KernelOracle

pytestmark = pytest.mark.libraries

SAMPLES = {
    "rules": [
        "chance/faker-seed-instance",
        "failures/failed-cell-mutated-through-function",
        "hidden-reads/sympy-var",
        "native-files/h5py-literal-name",
        "pickles/networkx-subgraph-view",
        "settings/mpmath-precision",
        "settings/yaml-custom-tag",
    ],
    "syscalls": [
        "native-files/cv2-f-string-in-folder",
        "native-files/duckdb-glob-f-string",
        "native-files/sqlalchemy-to-sql-replace",
        "reported/link-pointed-elsewhere",
        "workers/joblib-worker-reads-file",
    ],
}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return KernelOracle(tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize(
    ("scenario", "without"), select(load_scenarios(HERE / "libraries"), SAMPLES)
)
def test_the_promise_holds(scenario, without, server_without, oracle, tmp_path):
    play(scenario, server_without(without), oracle, tmp_path, allow_needless=without == "rules")
