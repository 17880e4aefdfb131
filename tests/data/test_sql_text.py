"""Splitting SQL into statements and parameters."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.languages.sql import SqlSyntaxError, split, table_names


@pytest.mark.parametrize(
    ("dialect", "text", "names"),
    [
        ("sqlite", "select :a, :größe where x=:a", ["a", "größe", "a"]),
        ("sqlite", "select ':a', \":b\", [:c], `:d`, 'it''s :e' -- :f\n/* :g */", []),
        ("sqlite", r"select '\', :a", ["a"]),
        ("postgresql", "select x::int, :a::text, y[1:n], array[:b]", ["a", "b"]),
        ("postgresql", r"select $$ :a $$, $x$ $$ :b $x$, E'\' :c', /* /* */ :d */ :e", ["e"]),
        ("duckdb", "select {'k':v}, total: 1, :a", ["a"]),
        ("mysql", "select '\\' :a', @x:=1, 1--:b # :c", ["b"]),
        ("snowflake", 'select v:field, "V":other, :a // :b', ["a"]),
        ("bigquery", "select '''it's :a''', `p:d.t`, :b", ["b"]),
    ],
)
def test_parameters(dialect, text, names):
    (statement,) = split(text, dialect)
    assert statement["pieces"][1::2] == names


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("select ';';; -- done;\n", ["SELECT"]),
        ("begin; delete from t; end", ["BEGIN", "DELETE", "END"]),
        ("with a as (select 1) insert into t select * from a; (select 1)", ["INSERT", "SELECT"]),
        (
            "create trigger x after insert on t begin update t set a = case when 1 then 2 end; "
            "delete from u; end; drop table u",
            ["CREATE", "DROP"],
        ),
        (
            "create procedure p() begin if a then select 1; end if; select 2; end; call p()",
            ["CREATE", "CALL"],
        ),
        ("create table event (begin int, x int); select 1", ["CREATE", "SELECT"]),
    ],
)
def test_statements(text, kinds):
    assert [statement["kind"] for statement in split(text, "sqlite")] == kinds


@pytest.mark.parametrize("opener", ["'", '"', "/*", "$$"])
def test_what_never_closes_is_an_error_with_its_line(opener):
    with pytest.raises(SqlSyntaxError, match="line 2"):
        split(f"select\n{opener} x", "postgresql")


def test_only_what_stands_for_a_table_counts_as_one():
    text = (
        'select price, sum(n) from sales s, "Shops" join (select a, b from days) d on s.a = d.a, '
        "read_csv(path) where x in (y, z) order by p, q"
    )
    assert table_names(text) == ["sales", "Shops", "days", "read_csv"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("a:;'\"$-/*\\ \n(E"), st.sampled_from(["sqlite", "postgresql", "mysql"]))
def test_nothing_is_lost_or_made_up(text, dialect):
    try:
        statements = split(text, dialect)
    except SqlSyntaxError:
        return
    for statement in statements:
        pieces = statement["pieces"]
        assert "".join(":" * (i % 2) + piece for i, piece in enumerate(pieces)) in text
