"""Whether a call changes an object or configures a library, judged by its dotted name.

An *effect* is the dotted name of something that a cell calls or assigns to. An assignment ends in
"=", as in `plt.rcParams=`. So does a query that may change a database, with the variable that holds
its text, if one does: `duckdb.sql(query)=`.
"""

from __future__ import annotations

from collections.abc import Iterable

from strata_kernel.rules import calls, text

MAGIC = "%"  # The effect of a magic that configures IPython itself.
STATE_MAGIC = "%state="  # The effect of a magic that sets process state, such as `%cd`.
BUILTINS = "%builtins"  # The effect of a function that gets hold of that module.


def may_mutate(word: str) -> bool:
    """Whether a method, function or option of this name usually changes an object in place."""
    return (
        word in calls.MUTATING_METHODS
        or word in calls.MUTATING_FUNCTIONS
        or word in calls.MUTATING_OPTIONS
        or word.startswith(calls.MUTATING_PREFIXES)
    )


def searches_notebook(word: str) -> bool:
    """Whether a function or method of this name looks through all that the notebook defines."""
    return word == "__subclasses__" or word in calls.SEARCH_NOTEBOOK


def is_read_only_query(query: object) -> bool:
    return isinstance(query, str) and text.READING_QUERY.match(query) is not None


def in_function(dotted: str, constants: Iterable[str]) -> str | None:
    """The effect of a dotted name in a function's body, where only the clearest signs count."""
    if dotted.endswith("="):
        return dotted
    last = dotted.rpartition(".")[2]
    if last in calls.RUN_QUERY:
        return f"{dotted}=" if any(map(text.WRITING_QUERY.match, constants)) else None
    return dotted if calls.CONFIGURING_CALL_IN_FUNCTION.match(last) else None


def may_configure(effect: str) -> bool:
    """Whether this would configure a library, if its first name were a module."""
    return (
        effect == MAGIC
        or effect.endswith("=")
        or effect.rpartition(".")[2] in calls.CONFIGURING_METHODS
        or calls.CONFIGURING_CALL.search(effect) is not None
    )


def looks_like_configuration(qualified: str) -> bool:
    """Whether a call, spelled from its module's real name, is named like a setting."""
    # `numpy.append` is a plain function, while `sys.meta_path.append` changes the module's state.
    if qualified.count(".") < 2 and qualified.rpartition(".")[2] in calls.MUTATING_METHODS:
        return False
    return may_configure(qualified)
