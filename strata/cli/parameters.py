"""Parameters on the command line, typed and combined as papermill does."""

from __future__ import annotations

import base64
import csv
import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from strata.cli.outcome import SetupError
from strata.cli.user_files import read_source_or_url
from strata_kernel.common.parameters import checked, literal

_MOST_COMBINATIONS = 10_000
_MOST_YAML_NODES = 1_000_000
_CONSTANTS = {"True": True, "False": False, "None": None}


def combinations(args: Namespace) -> list[dict[str, Any]]:
    """Each run's parameters. Without `--each` there is one run."""
    common: dict[str, Any] = {}
    for source, text in _yaml_texts(args):
        common |= _from_yaml(text, source)
    common |= {name: typed(text) for name, text in args.parameters}
    common |= dict(args.parameters_raw)
    lists: dict[str, dict[str, Any]] = {}
    for name, text in args.each:
        lists.setdefault(name, {}).update((literal(v), v) for v in _listed(name, text))
    if (count := math.prod(map(len, lists.values()))) > _MOST_COMBINATIONS:
        raise SetupError(f"--each gives {count:,} combinations; the most is {_MOST_COMBINATIONS:,}")
    chosen = itertools.product(*(values.values() for values in lists.values()))
    try:
        return [checked(common | dict(zip(lists, each, strict=True))) for each in chosen]
    except ValueError as error:
        raise SetupError(str(error)) from None


def typed(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return text


def _listed(name: str, text: str) -> list[Any]:
    """As in CSV, a value in double quotes may hold commas."""
    try:
        (items,) = csv.reader([text], skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise SetupError(f"--each {name}: {error}") from None
    if not items or not all(map(str.strip, items)):
        raise SetupError(f"--each {name} has an empty value; give a list such as north,south")
    return [typed(item.strip()) for item in items]


def _yaml_texts(args: Namespace) -> Iterator[tuple[str, str]]:
    for encoded in args.parameters_base64:
        try:
            yield "-b", base64.b64decode(encoded).decode()
        except ValueError:
            raise SetupError("-b takes YAML in UTF-8, encoded as base64") from None
    yield from ((file, read_source_or_url(file)) for file in args.parameters_file)
    yield from (("-y", text) for text in args.parameters_yaml)


def _from_yaml(text: str, source: str) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """A loader that leaves dates as they are written."""

    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    try:
        found = _with_text_keys(yaml.load(text, Loader) or {}, itertools.count())
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{source}{line}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{source}: invalid YAML: {error}") from None
    except RecursionError:
        raise SetupError(f"{source}: invalid YAML: it is nested too deeply") from None
    if not isinstance(found, dict):
        raise SetupError(f"{source}: give a mapping, such as `region: south`")
    return found


def _with_text_keys(value: Any, nodes: Iterator[int]) -> Any:
    """papermill makes text of every key, so `{1: a}` arrives as `{"1": "a"}`."""
    if next(nodes) > _MOST_YAML_NODES:
        raise ValueError("it is too large")
    if isinstance(value, dict):
        return {str(key): _with_text_keys(each, nodes) for key, each in value.items()}
    return [_with_text_keys(each, nodes) for each in value] if isinstance(value, list) else value
