"""IPython as plain Python, with every name where it was."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.analysis.plain_python import from_ipython, parses

FRAGMENTS = [
    *("%time ", "%%time", "%%bash --out ", "%%capture ", "!", "?", "x", "é", "😀", " = ", "\n"),
    *("    ", "if x:", "{", "}", "$", "'", "'''", "(", ")", "\\\n", "#", "# @loop_until ", "cd "),
]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("y = (1\n  % x)\n!ls", "y = (1\n  % x)\n#"),
        ("%timeit -n 3 for i in x: pass", "for i in x: pass"),
        ("a, b = %time f(x)", "a, b = _((f(x)), )"),
        ("!a $x '$y' $$z {{w}} \\\n {v:.2f}", "_((x), )\n_((v), )"),
        ("if x:\n    %pwd\nx.y??", "if x:\n    _()\n_((x.y), )"),
        ("pip install x", "#"),
        ("%%html\n<b>{x}</b>", "#\n#"),
    ],
)
def test_translation(source, expected):
    plain = from_ipython(source)
    assert (plain.text.replace("__strata__", "_"), plain.is_readable) == (expected, True)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_source_gives_python_whose_pieces_are_the_sources_own(source):
    plain = from_ipython(source)
    assert parses(plain.text) and len(plain.lines) == source.count("\n") + 1
    for offset, character in enumerate(source):
        if character.isalpha() and (place := plain.position(offset)):
            assert plain.offset(*place) == offset
    for line in plain.lines:
        for column, start, length in line.pieces:
            assert line.text[column : column + length] == source[start : start + length]
