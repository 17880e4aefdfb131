"""What an export or a snapshot carries of a notebook's secrets: a mask, or nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec.structs import replace

from strata.cache.dependencies import EnvVariable, ProcessState
from strata.cache.store import Store
from strata.cache.trace import AliasGroup, Trace, to_json
from strata.notebook.document import Notebook
from strata.notebook.redaction import Redactor
from strata.notebook.secrets import is_secret_name, looks_secret, passwords_in
from strata.scheduler.statuses import CellResult
from strata_kernel.common.records import digest

Results = Mapping[str, CellResult | None]

_COMMENT = re.compile(rb"#.*")


def masked(notebook: Notebook, results: Results, redactor: Redactor) -> tuple[Notebook, Results]:
    """The input of every writer. It is masked before a writer can escape or cut a secret."""
    if not redactor:
        return notebook, results
    cells = tuple(
        replace(c, source=redactor.code(c.source), test_source=redactor.code(c.test_source))
        for c in notebook.cells
    )
    results = {cell_id: each and each.masked(redactor) for cell_id, each in results.items()}
    return replace(notebook, cells=cells), results


def masked_file(content: bytes, redactor: Redactor) -> bytes:
    return redactor.code(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def masked_comments(toml: bytes, redactor: Redactor) -> bytes:
    """Only comments, since a number or a date may hold a secret's digits by chance."""
    return _COMMENT.sub(lambda found: masked_file(found[0], redactor), toml)


def masked_trace(trace: Trace, redactor: Redactor, store: Store) -> Trace | None:
    """A stored run without the values that hold a secret. None if one cannot be masked."""
    # The variable may be gone from this process's environment, and so cannot be looked for.
    variables = (r for r, then in trace.files_read.items() if then and isinstance(r, EnvVariable))
    has_read_one = any(looks_secret(variable.name, "") for variable in variables)

    def is_in_blob(name: str) -> bool:
        try:
            with store.blobs.open(name) as file:
                return redactor.is_in_file(file)
        except FileNotFoundError:
            return False

    def public(group: AliasGroup) -> AliasGroup:
        may_hold_one = has_read_one or _may_set_a_secret(group)
        if may_hold_one or redactor.is_in_bytes(group.inline) or any(map(is_in_blob, group.blobs)):
            return group.without_pickle()
        return group

    blobs = [name for name in trace.output_blobs if not (has_read_one or is_in_blob(name))]
    trace = replace(trace, groups=list(map(public, trace.groups)), output_blobs=blobs)
    if not trace.shows_a_secret(redactor):
        return trace
    trace = replace(
        trace,
        # With a mask for an output, it must not stand in for running the cell.
        key=trace.key if trace.failure else digest(trace.key, "masked"),
        outputs_json=to_json(redactor.outputs(trace.outputs)),
        failure=trace.failure and trace.failure.masked(redactor),
        notes=redactor.data(trace.notes),
    )
    return None if trace.shows_a_secret(redactor) else trace


def _may_set_a_secret(group: AliasGroup) -> bool:
    """Whether it is a change to `os.environ`, as a `.env` file makes, that may include one."""
    if ProcessState("environ") not in group.hashes:
        return False
    text = group.inline.decode("latin-1")
    return bool(group.blobs or is_secret_name(text) or "PASS" in text or passwords_in(text))
