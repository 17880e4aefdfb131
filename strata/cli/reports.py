"""Where the report of a run goes: `--out` with its fields filled in, on disk or at a URL."""

from __future__ import annotations

import importlib
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Formatter
from typing import Any

from strata.cli.outcome import SetupError
from strata.cli.user_files import is_url, local_name, write_file_or_url
from strata.interchange import run_report
from strata.interchange.export_model import ExportOptions
from strata.languages.parameters import defaults, nearest, tagged
from strata.notebook import locations
from strata.notebook.document import Notebook
from strata.notebook.models import PARAMETERS
from strata.notebook.secrets import passwords_in
from strata_kernel.common.variables import redact

_SLOW_IMPORTS = {"ipynb": "nbformat", "html": "strata.interchange.html_writer"}
# What would lead to another folder or host, be taken for a pattern, or be refused in a name.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%#\[\]~@]|^\.|\.$')


def options(args: Namespace) -> ExportOptions:
    return ExportOptions(
        app_view=args.app_view,
        console=not args.no_console,
        scripts=not args.no_scripts,
        max_output_bytes=args.max_output_bytes,
    )


def check_options(chosen: ExportOptions, targets: Sequence[str]) -> None:
    """Raises `SetupError` if a run's files cannot be as `chosen` says."""
    if not targets and chosen != ExportOptions():
        raise SetupError("the options for a report need --out FILE")
    if chosen.app_view and "ipynb" in map(_format_of, targets):
        raise SetupError("an .ipynb always has its code; with --app-view, write .html or .md")


def plan(
    templates: Sequence[str], notebook: Notebook, combinations: Sequence[Mapping[str, Any]]
) -> list[list[str]]:
    """Each combination's files. Raises `SetupError` for what can be known to fail before a run."""
    declared = defaults(tagged(notebook, PARAMETERS)).items() if templates else ()
    known = {name: each.value for name, each in declared if each.is_literal}
    planned = [[_filled(t, {**known, **each}) for t in templates] for each in combinations]
    owners: dict[str, int] = {}
    for index, targets in enumerate(planned):
        for target in targets:
            check(target, notebook)
            place = target if is_url(target) else os.path.realpath(local_name(target))
            if owners.setdefault(place, index) != index:
                raise SetupError(
                    f"two combinations would write {shown(target)}; "
                    "give --out a {NAME} field for each --each"
                )
    return planned


def check(target: str, notebook: Notebook) -> None:
    _format_of(target)
    if is_url(target):
        import fsspec

        try:
            fsspec.get_filesystem_class(re.split("::|://", target)[0])
        except (ValueError, ImportError) as error:
            raise SetupError(f"{shown(target)}: {error}") from None
        return
    path = Path(os.path.realpath(local_name(target)))
    is_source = path.exists() and path.samefile(notebook.path)
    if is_source or path.is_relative_to(notebook.path / locations.CELLS):
        raise SetupError(f"{target} is the notebook's own source; choose another file")
    if path.is_dir():
        raise SetupError(f"{target} is a folder")


def write(run: run_report.RunRecord, target: str, chosen: ExportOptions) -> list[str]:
    """Returns a warning for each thing that the report cannot show. Raises `NotebookError`."""
    paths = str(run.notebook.path), shown(target)
    content, warnings = run_report.render(run, _format_of(target), chosen, *paths)
    write_file_or_url(target, content)
    return [f"{shown(target)}: {warning}" for warning in warnings]


def import_writers(targets: Sequence[str]) -> None:
    """That takes most of a second, which a thread can spend while the cells run."""
    for fmt in set(map(_format_of, targets)):
        importlib.import_module("strata.interchange.exporting")
        if fmt in _SLOW_IMPORTS:
            importlib.import_module(_SLOW_IMPORTS[fmt])


def shown(target: str) -> str:
    return redact(target, passwords_in(target))


def _format_of(target: str) -> str:
    path = target.partition("?")[0] if is_url(target) else target
    if fmt := run_report.FORMATS.get(os.path.splitext(path)[1].lower()):
        return fmt
    raise SetupError(f"{shown(target)} must end in .html, .ipynb or .md")


def _filled(template: str, values: Mapping[str, Any]) -> str:
    parts = []
    try:
        for text, name, spec, conversion in Formatter().parse(template):
            parts.append(text)
            if name is None:
                continue
            if name not in values or conversion:
                raise ValueError(f"{{{name}}} is not a parameter{nearest(name, values)}")
            field = format(values[name], spec or "")
            parts.append(_UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", field) or "_")
    except (ValueError, TypeError) as error:
        raise SetupError(f"--out {shown(template)}: {error}") from None
    return "".join(parts)
