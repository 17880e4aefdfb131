"""The example with SQL and a mount, run from the command line."""

import shutil
from pathlib import Path

from tests.support.cli import Cli

EXAMPLE = Path(__file__).parents[2] / "examples" / "shop-sql"


def test_the_example_runs_and_follows_its_mounted_file(tmp_path):
    left_out = shutil.ignore_patterns(".*", "shop.db")
    notebook = shutil.copytree(EXAMPLE, tmp_path / "copy", ignore=left_out)
    strata = Cli(notebook)

    def run():
        cells = strata("run", ".", "--format", "json").json["cells"]
        return cells[-1]["stdout"], {cell["id"] for cell in cells if cell["cache_hit"]}

    assert run()[0] == "2 of 3 best sellers need restocking, going by orders.csv\n"
    assert run()[1] >= {"least", "sales", "short", "report"}
    with (notebook / "data" / "orders.csv").open("a") as orders:
        orders.write("2026-03-07,honey,10,8.00\n")
    assert run()[0].startswith("3 of 4")
