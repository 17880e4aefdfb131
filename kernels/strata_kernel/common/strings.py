"""What a piece of text may refer to: variables, files, or the world outside."""

from __future__ import annotations

import re

_LONGEST = 100_000
_LONGEST_PATH = 400

IDENTIFIER = re.compile(r"[^\W\d]\w*")
_AT_VARIABLE = re.compile(r"(?<![\w@])@([^\W\d]\w*)")
_SQL = re.compile(r"\b(select|describe|summarize|pivot|copy)\b|^\s*from\s", re.IGNORECASE)
_FORMULA = re.compile(r"^[^\n~]*[\w)]\s*~\s*[\w(-][^\n~]*$")
_EXPANSION = re.compile(r"\$([^\W\d]\w*)|\{([^{}]*)\}")
_QUOTED = re.compile(r"'([^'\n]+)'|\"([^\"\n]+)\"")
_FILE_URL = re.compile(r"^(?:file://|(?:sqlite|duckdb)[\w+]*:///)")
_REMOTE_URL = re.compile(
    r"(?:^|['\"])(?:s3a?|gcs|gs|az|abfss?|hdfs|hf|postgres\w*|mysql|mssql|snowflake)[\w+]*://"
    r"|'https?://\S+\.(?:csv|parquet|json)\w*'"
)
_FILE_LIKE = re.compile(r"[^\s.]\.[A-Za-z]\w{0,11}$|[\w.~]/|^/\w")
_TODAY = re.compile(r"^(?:now|today)$|\bcurrent_(?:date|timestamp)\b|\bnow\(\)", re.IGNORECASE)


def variables_in(text: str) -> set[str]:
    """The names that a library may look up when it is given this query or formula."""
    if len(text) > _LONGEST:
        return set()
    if "__main__ import " in text:  # The setup that `timeit` is given.
        return set(IDENTIFIER.findall(text))
    if _SQL.search(text) or ("~" in text and _FORMULA.match(text)):
        return set(IDENTIFIER.findall(text))
    return set(_AT_VARIABLE.findall(text)) if "@" in text else set()


def expanded_in(line: str) -> set[str]:
    """The names behind `$name` and `{expression}` in a shell or magic line."""
    found = _EXPANSION.findall(line)
    return {name for pair in found for name in IDENTIFIER.findall(" ".join(pair))}


def paths_in(text: str) -> list[str]:
    """The text itself if it could be a path, or the paths quoted in a query."""
    if len(text) > _LONGEST:
        return []
    quoted = ["".join(pair) for pair in _QUOTED.findall(text)] if _SQL.search(text) else []
    return [
        _FILE_URL.sub("", path)
        for path in (quoted or [text])
        if 0 < len(path) <= _LONGEST_PATH
        and path.isprintable()
        and ("://" not in path or _FILE_URL.match(path))
    ]


def looks_like_a_file(path: str) -> bool:
    """A bare word may name a file or folder too, but only the disk can tell."""
    return _FILE_LIKE.search(path) is not None


def reaches_outside(text: str) -> bool:
    """Whether native code, given this text, would consult the network or today's date."""
    return len(text) <= _LONGEST and bool(_REMOTE_URL.search(text) or _TODAY.search(text))
