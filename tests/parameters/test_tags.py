"""`skip-execution` and `raises-exception`, against what nbclient does."""

import nbclient
import nbformat

from tests.support.sales import ran

CELLS = {
    "start": "x, seen = 1, []",
    "skipped": "# @skip-execution\nx = 2\nraise SystemExit",
    "raises": "# @raises-exception\nseen.append(1)\nlazy = iter('ab')\nprint('a')\n1 / 0\nx = 3",
    "syntax": "# @raises-exception\nx = = 4",
    "passes": "# @raises-exception\ny = 5",
    "show": "print(x, y, seen, next(lazy))",
}


def shown(notebook):
    return [
        [(o.output_type, o.get("text"), o.get("ename")) for o in c.outputs] for c in notebook.cells
    ]


def test_a_run_shows_what_nbclient_shows(write, run, tmp_path):
    nb = write("nb", CELLS)
    cells = run(nb, "--out", "out.ipynb")
    assert cells["skipped"]["reason"] == "tagged skip-execution"
    assert cells["show"]["stdout"] == "1 5 [1] a\n"
    report = nbformat.read(tmp_path / "out.ipynb", 4)
    nbformat.validate(report)
    ours = shown(report)
    assert ours == shown(nbclient.execute(report))
    assert ran(run(nb)) == ["skipped"]

    (nb / "cells/show.py").write_text("print(list(lazy))")  # Which needs a replay.
    assert run(nb)["show"]["stdout"] == "['a', 'b']\n"
    (nb / "cells/raises.py").write_text(CELLS["raises"].removeprefix("# @raises-exception"))
    assert run(nb, status=1)["raises"]["status"] == "error"


def test_a_timeout_is_no_allowed_error(write, run):
    nb = write("nb", {"a": "# @raises-exception\n# @timeout 0.2\nimport time\ntime.sleep(30)"})
    assert run(nb, status=1)["a"]["error_code"] == "timeout"
