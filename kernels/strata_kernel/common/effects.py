"""Which calls change an object or configure a library, judged by their dotted name.

An assignment is written with a trailing "=", as in `plt.rcParams=`. So is a query that changes a
database, with the variable that holds its text, if one does: `duckdb.sql(query)=`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

MAGIC = "%"  # The effect of a magic that configures IPython itself.
STATE_MAGIC = "%state="  # And of one that sets what a probe reads, such as `%cd`.

MUTATING_METHODS = frozenset(
    """append appendleft extend extendleft insert remove pop popleft popitem clear sort reverse
    update setdefault add discard rotate difference_update intersection_update fill resize put
    fit partial_fit fit_transform fit_predict set_params write writelines seek close send
    execute executemany executescript commit""".split()  # noqa: SIM905
)
MUTATING_FUNCTIONS = frozenset(
    """shuffle put place putmask copyto fill_diagonal at heappush heappop heapify heapreplace
    heappushpop insort insort_left insort_right setattr delattr setitem delitem next setp
    """.split()  # noqa: SIM905
)
_STREAM_METHODS = frozenset({"write", "writelines", "seek", "close", "send"})  # Never settings.
_CONFIGURING_METHODS = MUTATING_METHODS - _STREAM_METHODS
# In a function's body, where only bare names are to be had, these suggest process state.
SETTING_NAMES = frozenset(
    """chdir environ putenv load_dotenv setrecursionlimit setlocale getcontext setcontext
    filterwarnings simplefilter basicConfig dictConfig addHandler setLevel set_option
    set_printoptions seterr set_config rcParams set_theme set_style
    """.split()  # noqa: SIM905
)
MUTATING_OPTIONS = frozenset({"inplace", "out", "ax", "file"})
RUNS_A_QUERY = frozenset({"sql", "execute", "executemany"})
_READING_QUERY = re.compile(
    r"(?:\s|--.*|\()*(?:select|with|from|describe|summarize|show|explain|pivot|values)\b[^;]*;?\s*$",
    re.IGNORECASE,
)
_WRITING_QUERY = re.compile(
    r"\s*(?:create|insert|update|delete|drop|alter|attach|set)\s", re.IGNORECASE
)
_CONFIGURING_CALL = re.compile(
    r"(?:^|\.)(?:set|set_\w+|set[A-Z]\w+|seterr\w*|setlocale|setcontext|setrecursionlimit"
    r"|setattr|(?:un)?register\w*|enable\w*|disable\w*|init|init_\w+|config|configure\w*|\w+Config"
    r"|use|use_\w+|install\w*|add[A-Z_]\w+|output_notebook|pandas|ioff|ion|switch_backend|reload"
    r"|\w*seed|chdir|putenv|load_dotenv|\w*filter(?:warnings)?|resetwarnings|reset_\w+|rc"
    r"|rcdefaults|xkcd|setfirstweekday|setdefaulttimeout|field_size_limit)$"
)
# What a probe reads and restores needs no replay.
_PROBED = re.compile(
    r"^(?:(?:os|posix)\.(?:environ|chdir)|sys\.(?:path|setrecursionlimit)|warnings\.|decimal\."
    r"|dotenv\.|numpy\..*(?:set_printoptions|seterr)$|pandas\..*(?:_option$|options\.)"
    r"|seaborn\.(?:\w+\.)?(?:re)?set|(?:matplotlib|pylab)\.(?:.*\.)?(?:rc|style\.|set_cmap)"
    r"|.*(?:seed|set_?state)$)"
)


def may_mutate(word: str) -> bool:
    """Whether a method, function or option of this name usually changes an object in place."""
    known = word in MUTATING_METHODS or word in MUTATING_FUNCTIONS or word in MUTATING_OPTIONS
    return known or word.startswith(("set_", "add_", "register"))


def only_reads(query: object) -> bool:
    return isinstance(query, str) and _READING_QUERY.match(query) is not None


def in_function(chain: str, texts: Iterable[str]) -> str | None:
    """The effect of a dotted name in compiled code, where only the plainest signs count."""
    last = chain.rpartition(".")[2]
    if last in RUNS_A_QUERY:
        return f"{chain}=" if any(map(_WRITING_QUERY.match, texts)) else None
    return chain if last in ("set_config", "setlocale") or last.startswith("register") else None


def may_configure(effect: str) -> bool:
    """Whether this would change process state, were its first name a module's."""
    return (
        effect == MAGIC
        or effect.endswith("=")
        or effect.rpartition(".")[2] in _CONFIGURING_METHODS
        or _CONFIGURING_CALL.search(effect) is not None
    )


def needs_replay(qualified: str) -> bool:
    """Whether an effect, spelled from its module's real name, is beyond the probes."""
    is_function = qualified.count(".") < 2 and qualified.rpartition(".")[2] in MUTATING_METHODS
    return may_configure(qualified) and not is_function and not _PROBED.match(qualified)
