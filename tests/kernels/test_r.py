import asyncio

import pytest

from strata.kernels.outputs import ConsoleWritten
from strata.languages.r import prepare
from tests.support.folders import contents

FRAME = """
import pandas as pd
table = pd.DataFrame({
    "whole": [1, 2, 3],
    "gappy": pd.array([1, None, 3], "Int64"),
    "real": [0.5, float("nan"), float("inf")],
    "flag": [True, False, True],
    "maybe": pd.array([True, None, False], "boolean"),
    "naïve text": ["é 字", None, "NA"],
    "size": pd.Categorical(["s", None, "l"], ["s", "l"], ordered=True),
    "when": pd.to_datetime(["2020-01-02 03:04:05.25", None, "1960-01-01 00:00:00.0"]).as_unit("us"),
    "span": pd.to_timedelta([90, None, 0], "s").as_unit("us"),
}, index=["p", "q", "r"])
table["there"] = table["when"].dt.tz_localize("Europe/Paris")
"""
PLAIN = """
import datetime
plain = {"n": 3, "x": 2.5, "s": "é", "b": True, "none": None, "raw": b"ab", "big": 2.0**40,
         "list": [1, None, 3], "mixed": [1, "a", {"k": []}], "day": datetime.date(2020, 2, 29)}
"""


async def test_frames_and_plain_values_go_to_r_and_back(study, r):
    in_r = """
    copy <- table; same <- plain
    classes <- unname(sapply(table, function(column) class(column)[1]))
    means <- aggregate(mpg ~ cyl, mtcars, mean)
    grid <- matrix(1:6, 2); counts <- table(c("a", "b", "a")); none <- table[0, 1:3]
    cat(sum(table$whole), nchar(table[["naïve text"]][1]), format(table$when[1]), plain$n + 1L)
    """
    back = """
pd.testing.assert_frame_equal(copy, table)
assert same == plain, same
print(*classes)
print(means.round(1).values.tolist(), grid.tolist(), counts, none.shape)
"""
    nb = await study({"a": FRAME + PLAIN, "b": in_r, "c": back}, b="r")
    assert (await nb.printed("c")).splitlines() == [
        "integer integer numeric logical logical character ordered POSIXct difftime POSIXct",
        "[[4.0, 26.7], [6.0, 19.7], [8.0, 15.1]] [[1, 3, 5], [2, 4, 6]] {'a': 2, 'b': 1} (0, 3)",
    ]
    assert await nb.printed("b") == "6 3 2020-01-02 03:04:05 4"
    assert nb.session.runner.state("b").references == ["plain", "table"]

    await nb.reopen()
    nb.edit("c", "print(len(means), copy['whole'].sum())")
    assert (await nb.printed("c"), nb.ran) == ("3 6", ["c"])


async def test_each_name_has_its_nearest_writer_in_either_language(study, r):
    cells = {
        "a": "rate = 2\nfit = 'python'\nunrelated = 1",
        "b": "scale <- function(x) x * rate\nfit <- lm(mpg ~ wt, mtcars)\nn <- 1",
        "c": "rate = 10\nn += 1",
        "d": "cat(scale(n), class(fit))",
        "e": "print(fit)",
    }
    nb = await study(cells, b="r", d="r")
    assert await nb.printed("d") == "20 lm"
    assert "NameError" in await nb.error("e")
    nb.replace("a", "unrelated = 1", "unrelated = 2")
    assert (await nb.printed("d"), nb.ran) == ("20 lm", ["a"])
    nb.replace("c", "10", "100")
    assert (await nb.printed("d"), sorted(nb.ran)) == ("200 lm", ["b", "c", "d"])

    nb.edit("c", "n = object()")
    assert "Python's n cannot pass to R: R has nothing like" in await nb.error("d")


async def test_files_that_r_reads_and_writes_are_followed(study, r):
    cells = {
        "a": 'rows <- read.csv(paste0("da", "ta.csv"))\nwriteLines(format(sum(rows$n)), "sum.txt")',
        "b": "print(open('sum.txt').read().strip())",
        "c": 'cat(system("echo hi", intern = TRUE))',
    }
    nb = await study(cells, a="r", c="r")
    (nb.path / "data.csv").write_text("n\n1\n2\n")
    assert await nb.printed("b") == "3"
    assert (await nb.run("c")).volatile and not (await nb.run("a")).volatile
    assert nb.ran == []
    (nb.path / "data.csv").write_text("n\n5\n")
    assert (await nb.printed("b"), nb.ran) == ("5", ["a", "b"])


async def test_plots_errors_variables_and_an_interrupt(study, r):
    cells = {"a": '# @env WHO=me\nwho <- Sys.getenv("WHO")\nplot(1:3)', "b": "cat(who"}
    nb = await study(cells, a="r", b="r")
    assert "image/png" in (await nb.run("a")).outputs[0]["data"]
    assert "unexpected end of input" in await nb.error("b")
    nb.edit("b", 'cat(who, nchar(Sys.getenv("WHO")), ls())')
    assert (await nb.printed("b"), nb.ran) == ("me 0 who", ["b"])

    nb.edit("b", 'cat("hello", readline("name? "))')
    assert "nobody to answer" in await nb.error("b")

    async def answer(prompt, password):
        return prompt.upper()

    assert (await nb.session.runner.run("b", on_input=answer))["b"].console(
        "stdout"
    ) == "name? NAME? \nhello NAME? "

    added = await nb.session.cells.add('message("begun")\nSys.sleep(600)', "r")
    heard = asyncio.Event()
    nb.session.events.subscribe(lambda event: isinstance(event, ConsoleWritten) and heard.set())
    running = asyncio.ensure_future(nb.run(added.id))
    await heard.wait()
    await nb.session.runs.cancel()
    assert (await running).outcome == "cancelled"


async def test_a_secret_stays_in_r_and_off_the_disk(study, r):
    cells = {"a": 'key <- Sys.getenv("API_KEY")', "b": "cat(nchar(key))"}
    nb = await study(cells, '[env]\nAPI_KEY = "dummy-secret"\n', a="r", b="r")
    assert await nb.printed("b") == "12"
    await nb.close()
    assert not any(b"dummy-secret" in content for content in contents(nb.path / ".strata").values())


async def test_an_r_cell_needs_an_r_kernel(study):
    nb = await study({"a": "# @kernel bash\n1"}, a="r")
    assert await nb.error("a") == "This is an R cell, and bash is no R kernel."


@pytest.mark.parametrize(
    ("code", "reads", "binds", "sure"),
    [
        ("x <- y + 1\nz = x # w", "y", "x z", "x z"),
        ("x <- x + 1", "x", "x", "x"),
        ("d$a <- b$c", "b d", "d", ""),
        ("names(d)[i] <- 'v'", "d i names v", "d i", ""),
        ("if (a)\n  x <- 1\nx", "a x", "x", ""),
        ("x <- a +\n  x\n", "a x", "x", "x"),
        ("f(key = v) -> out", "f out v", "out", ""),
        ("for (i in s) { t = i }", "i s t", "i t", ""),
        ('glue::glue("{who} # no") ; `a b` <- r"(q")"', "who", "", ""),
        ("rm(x); data(iris)", "data iris rm x", "iris x", ""),
    ],
)
def test_names_in_r_source(code, reads, binds, sure):
    facts = prepare(code).analysis
    found = sorted(facts.reads), sorted(facts.binds), list(facts.sure)
    assert found == (reads.split(), binds.split(), sure.split())
