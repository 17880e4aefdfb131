"""The tables of names and patterns that decide what a cell may have done.

Read a table through its module when you need it (`calls.READ_CLOCK`), and keep no copy, so that a
test can replace it.
"""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())
