"""Saying why a project cannot be synced, in one message with a file and line."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

from strata.environments.environment import SyncError, normalize
from strata.environments.requirements import parse_requirement

_LONGEST_MESSAGE = 4000


def check_project(project: Path, project_text: str) -> None:
    """Refuse what uv would pass over in silence, or hand to a build backend to complain about."""
    try:
        tables = tomllib.loads(project_text)
        by_poetry = "project" not in tables and "poetry" in tables.get("tool", ())
        listed = list(tables.get("project", {}).get("dependencies", ()))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return  # uv explains these well.
    if by_poetry:
        raise SyncError("uv does not read [tool.poetry]; add a [project] table", project)
    for text in listed:
        if isinstance(text, str):
            before, found, _ = project_text.partition(text)
            parse_requirement(text, project, before.count("\n") + 1 if found else None)


def explain_failure(stderr: str, project: Path, project_text: str) -> SyncError:
    start = re.search(r"^(error:|\s*\u00d7) ", stderr, re.MULTILINE)
    message = (stderr[start.end() :] if start else stderr).strip()[:_LONGEST_MESSAGE]
    message = re.sub(r"\s*(hint|help): .*--frozen.*", "", message)
    if parse := re.search(r"TOML parse error at line (\d+).*\n(?:.*\|.*\n)*\s*(.*)", message):
        in_lock = "uv.lock" in message[: parse.start()]
        return SyncError(
            parse[2], project.with_name("uv.lock") if in_lock else project, int(parse[1])
        )
    message = re.sub(r"\n\s*(?:cause|Caused by): ", ": ", message) or "uv failed without a message."
    return SyncError(message, project, _blamed_line(message, project_text))


def _blamed_line(message: str, project_text: str) -> int | None:
    """The line of the first requirement that the message names."""
    lines: dict[str, int] = {}
    for number, line in enumerate(project_text.split("\n"), 1):
        if re.match(r"\s*requires-python\b", line):
            lines["interpreter"] = number
        elif re.match(r"""\s*(["']|[\w-]+\s*=\s*\[)""", line):
            for name in re.findall(r"""(?:^|[\[,])\s*["']([A-Za-z0-9][\w.-]*)""", line):
                lines.setdefault(normalize(name), number)
    words = map(normalize, re.findall(r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?", message))
    return next((lines[word] for word in words if word in lines), None)
