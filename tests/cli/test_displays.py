"""Displays as a terminal shows them."""

import pytest

from strata.cli.displays import display_text

HTML = "<IPython.core.display.HTML object>"
TABLE = "<table><tr><th></th><th>kg</th></tr>\n<tr><td>Köln</td><td>1<br>2</td></tr></table>"


@pytest.mark.parametrize(
    ("plain", "others", "shown"),
    [
        ("   a\n0  1", {"text/html": TABLE}, "   a\n0  1"),
        ("<Thing at 0x7f>", {}, "<Thing at 0x7f>"),
        ("'<b>'", {}, "'<b>'"),
        (HTML, {"text/html": "<style>b {}</style><b>R</b>&amp;D<p>next"}, "R&D\nnext"),
        (HTML, {"text/html": "<script>draw()</script>"}, "[HTML]"),
        (repr(TABLE), {"text/html": f"<h1>Loads</h1>{TABLE}"}, "Loads\n      kg\nKöln  1 2"),
        ("<IPython.core.display.JSON object>", {"application/json": {"é": 1}}, '{\n "é": 1\n}'),
        ("<IPython.core.display.Math object>", {"text/latex": "$x^2$"}, "$x^2$"),
        ("x**2", {"text/latex": "$x^2$", "image/png": "AA=="}, "x**2"),
        ("<IPython.core.display.Image object>", {"image/png": "AA=="}, "[picture]"),
        ("<Figure size 6x4>", {"image/png": "AA=="}, "[picture] <Figure size 6x4>"),
        ("Figure({\n" * 500, {"application/vnd.plotly.v1+json": {}}, "[chart]"),
        ("V" * 999, {"application/vnd.jupyter.widget-view+json": {}}, f"[widget] {'V' * 71}…"),
        ("1\n" * 41 + "1", {}, "1\n" * 40 + "[2 more lines]"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_display_is_short_and_says_what_it_is(plain, others, shown):
    assert display_text({"text/plain": plain, **others}) == f"{shown}\n"
