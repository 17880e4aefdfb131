"""Parameters and `raises-exception` where cells run in another language."""

from tests.support.cli import Cli
from tests.support.folders import write_folder


def test_r_gets_a_parameter_and_goes_on_after_an_allowed_error(r, tmp_path):
    cells = {
        "settings": "# @parameters\nn = 1",
        "raises": "# @raises-exception\ntwice <- n * 2\nstop('as expected')",
        "show": "cat(twice)",
    }
    in_r = dict.fromkeys(("raises", "show"), 'language = "r"')
    nb = write_folder(tmp_path / "nb", cells, "", in_r)
    done = Cli(tmp_path)("run", nb, "-p", "n", "21")
    assert "as expected" in done.out and "    42\n" in done.out
