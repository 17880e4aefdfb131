import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.analysis.analyser import analyse

# Source, the names it reads from above, and the names it may bind.
CASES = [
    ("x = y + 1", "y", "x"),
    ("x = 1\nprint(x)", "print", "x"),
    ("x = x + 1", "x", "x"),
    ("x += 1", "x", "x"),
    ("x: int", "int", ""),
    ("a, (b, *c) = d", "d", "a b c"),
    ("a.b = c", "a c", ""),
    ("del x", "x", "x"),
    ("if a:\n    x = 1\nx", "a x", "x"),
    ("if a:\n    x = 1\nelse:\n    x = 2\nx", "a", "x"),
    ("for i in a:\n    pass\ni", "a i", "i"),
    ("while a:\n    b\n    b = 1", "a b", "b"),
    ("with a as f:\n    f", "a", "f"),
    ("try:\n    x = a\nexcept E:\n    x = 0\nx", "a E", "x"),
    ("try:\n    x = a\nexcept E as e:\n    pass\nx", "a E e x", "x e"),
    ("match a:\n    case [x, *y] | {'k': x, **y}:\n        x", "a", "x y"),
    ("[i for i in a if i > b]", "a b", ""),
    ("[i for i in i]", "i", ""),
    ("[j for i in a for j in i]", "a", ""),
    ("[(n := i) for i in a]", "a", "n"),
    ("a and (n := 1)\nn", "a n", "n"),
    ("import a.b, c as d\nfrom e import f as g", "", "a d g"),
    ("def f(a=b, *c: T) -> R:\n    return a + g", "b T R", "f"),
    ("def f(a):\n    return a + g\nf(1)", "g", "f"),
    ("def f():\n    return g\ng = 1\nf()", "", "f g"),
    ("def f():\n    return h()\ndef h():\n    return g\nf()", "g", "f h"),
    ("def f():\n    global n\n    n = 1\nf()", "", "f n"),
    ("def f():\n    x = 1\n    return lambda: x + y\nf()", "y", "f"),
    ("@deco\ndef f():\n    return g", "deco g", "f"),
    ("f = lambda v: v + g", "", "f"),
    ("sorted(a, key=lambda v: v + g)", "sorted a g", ""),
    ("class C(B):\n    x = y\n    z = x", "B y", "C"),
    ("class C:\n    x = 1\n    def m(self):\n        return x\nC()", "x", "C"),
    ("await f(x)", "f x", ""),
    ("f'{x!r:{w}}'", "x w", ""),
    ("größe = 1\nprint(größe, maß)", "print maß", "größe"),
    ("df.query('a > @low')", "df a low", ""),
    ("con.sql('select * from t')", "con select from t", ""),
    ("fit('y ~ x')", "fit x y", ""),
    ("%time total = f(n)", "f n", "total"),
    ("%timeit -n 1 -r 2 y = f(n)", "f n", ""),
    ("%%capture out\nx = y", "y", "x out"),
    ("%%bash --out text\necho $HOME", "", "text"),
    ("!echo {word} $other", "word other", ""),
    ("lines = !ls", "", "lines"),
    ("thing?", "thing", ""),
    ("  x = y", "y", "x"),
    (">>> x = y", "y", "x"),
    ("cd data", "", ""),
]


@pytest.mark.parametrize(("source", "reads", "binds"), CASES)
def test_names(source, reads, binds):
    analysis = analyse(source)
    assert analysis.error is None
    assert set(analysis.facts.reads) == set(reads.split())
    assert analysis.facts.binds == set(binds.split())


@pytest.mark.parametrize(
    ("source", "reads_anything", "binds_anything"),
    [
        ("eval(text)", True, False),
        ("exec(text)", True, True),
        ("exec(text, {})", False, False),
        ("globals()[name]", True, False),
        ("globals()[name] = 1", True, True),
        ("dir(thing)", False, False),
        ("from math import *", False, True),
        ("%who", True, False),
        ("%unheard_of", True, True),
        ("%matplotlib inline", False, False),
    ],
)
def test_what_cannot_be_seen_into(source, reads_anything, binds_anything):
    facts = analyse(source).facts
    assert (facts.reads_anything, facts.binds_anything) == (reads_anything, binds_anything)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("x = 1", "# why\n\nx  =  (1)  # because\n", True),
        ("x = 'a'", 'x = "a"', True),
        ("x", "x;", False),
        ("x = 1", "x = 1.0", False),
        ("!ls a", "!ls b", False),
    ],
)
def test_comments_and_layout_are_no_part_of_a_source(one, other, same):
    assert (analyse(one).identity == analyse(other).identity) is same


def test_a_syntax_error_has_its_line_and_still_names_what_the_cell_meant_to_bind():
    analysis = analyse("\n\ntotal = 1\nrate = (")
    assert analysis.error.lineno == 4
    assert analysis.facts.binds == {"total", "rate"}


def test_deep_nesting_is_no_crash():
    assert "a" in analyse("x = " + "a + " * 20_000 + "a").facts.reads
    assert analyse("(" * 5_000).error


FRAGMENTS = [source for source, _, _ in CASES] + ["\n", "    ", "(", "'", "%%", "\\", "\0", ";"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=6))
def test_any_text_is_analysed_without_an_exception(fragments):
    facts = analyse("".join(fragments)).facts
    assert set(facts.sure) <= facts.binds
    assert facts.mentions <= facts.reads.keys()
