import io
import json
import stat
import zipfile
from contextlib import closing

import pytest

from strata.cache.store import Shown, Store
from strata.cache.trace import AliasGroup, Trace
from strata.interchange.exporting import export
from strata.interchange.masking import masked_trace
from strata.interchange.snapshot import import_snapshot
from strata.notebook.document import load_notebook
from strata.notebook.errors import InvalidEdit, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.redaction import Redactor
from tests.support.folders import write_folder
from tests.support.runners import drivers

SECRETS = """owner = "ann"
env = {API_KEY = "hunter1", STAGE = "dev"}  # kept
mounts = [{name = "m", uri = "s3://b", options = {secret = "hunter2"}, credential = "named"}]
workers = [{name = "w", config = {token = "hunter3", token_env = "FROM_HERE"}}]
kernel = "http://127.0.0.1:1/api/kernels/k?token=hunter6"
[connections.db]
driver = "postgresql"
uri = "postgresql://me:hunter4@db/x"
auth = {user = "${DB_USER}", pass = "hunter5"}
options = {dsn = "host=db password=hunter7"}
"""


@pytest.fixture
def members(tmp_path):
    """A snapshot's files, by name."""
    folder = write_folder(tmp_path / "nb", {"a": "x = 1"}, SECRETS)
    for name in ("cells/a.test.py", "cells/stray.py", ".env", "pyproject.toml"):
        (folder / name).write_text("# text")
    with closing(Store(folder)) as store:
        group = AliasGroup("g", {"x": "h"}, {"pickle": store.blobs.put(b"value")})
        trace = Trace("id", "key", "a", "source", {}, {}, groups=[group])
        store.commit([trace], {"a": Shown(trace, trace)}, {})
    out = io.BytesIO()
    export(load_notebook(folder), {}, "snapshot", out)
    with zipfile.ZipFile(out) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out


def test_an_archive_holds_the_notebook_and_no_secret(members):
    assert {name for name in members if not name.startswith("artifacts/")} == {
        *("notebook.toml", "pyproject.toml", "cells/a.py", "cells/a.test.py"),
        *("provenance.json", "artifacts.json", "outputs/a/outputs.json"),
    }
    manifest = members["notebook.toml"].decode()
    assert "hunter" not in manifest
    assert all(kept in manifest for kept in ("# kept", "named", "FROM_HERE", "${DB_USER}", "me@db"))


def test_a_snapshot_comes_back_under_a_free_id(members, tmp_path):
    report = import_snapshot(zipped(members), tmp_path / "new", name="New", taken_ids={"test"})
    assert (report.imported_artifacts, report.replaced_notebook_id) == (1, "test")
    manifest = load_notebook(tmp_path / "new").manifest
    assert (manifest.name, manifest.owner, manifest.notebook_id != "test") == ("New", None, True)
    with closing(Store(tmp_path / "new")) as store:
        (blob,) = store.shown()["a"].last.blobs
        assert store.blobs.read(blob) == b"value"


def test_only_a_notebooks_own_files_are_unpacked_and_never_as_links(members, tmp_path):
    link = zipfile.ZipInfo("cells/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    extras = {link: "/etc", ".venv/bin/python": "x", ".strata/runtime.json": "{}", "os.py": "x"}
    import_snapshot(zipped(members | extras), tmp_path / "new")
    assert not (tmp_path / "new/cells/link").is_symlink()
    assert not any((tmp_path / "new" / name).exists() for name in extras if name is not link)


def test_another_programs_results_are_left_to_be_made_again(members, tmp_path):
    report = import_snapshot(zipped(members | {"artifacts.json": "[]"}), tmp_path / "new")
    assert (report.imported_artifacts, report.by_reference_cells) == (0, ["a"])


def with_trace(members, **fields):
    catalogue = json.loads(members["artifacts.json"])
    catalogue["cells"]["a"]["trace"].update(fields)
    return members | {"artifacts.json": json.dumps(catalogue)}


@pytest.mark.parametrize(
    "damage",
    [
        lambda m: m | {"../escaped": "x"},
        lambda m: m | {"cells/../../escaped": "x"},
        lambda m: m | {"/escaped": "x"},
        lambda m: m | {"cells/a.py/inside": "x"},
        lambda m: m | {"cells/big.py": bytes(MAX_FILE_BYTES + 1)},
        lambda m: m | {"notebook.toml": "["},
        lambda m: m | {"artifacts.json": "{"},
        lambda m: m | {"outputs/a/outputs.json": '[{"output_type": "stream"}]'},
        lambda m: m | {name: "other" for name in m if name.startswith("artifacts/")},
        lambda m: {name: m[name] for name in m if name != "cells/a.py"},
        lambda m: {"words.txt": "x"},
        lambda m: with_trace(m, reads=3),
        lambda m: with_trace(m, groups=[{}]),
        lambda m: with_trace(m, failure={"no": "message"}),
    ],
    ids=range(14),
)
def test_a_damaged_snapshot_leaves_nothing_behind(members, tmp_path, damage):
    with pytest.raises((InvalidEdit, TooLarge)):
        import_snapshot(zipped(damage(members)), tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["nb"]


def test_a_snapshot_drops_the_copy_of_shared_values_that_hold_a_secret(tmp_path):
    make = "import numpy as np\nx = bytearray(b'hunter2hunter2')\nview = np.frombuffer(x, 'u1')"
    with drivers(tmp_path) as drive:
        notebook = drive({"make": make})
        notebook.run()
        trace, store = notebook.runner.stored_runs.last_success("make"), notebook.runner.store
        assert {"x", "view"} <= trace.stored_variables.keys()
        masked = masked_trace(trace, Redactor(["hunter2hunter2"]), store)
        assert masked.stored_variables.keys() == {"np"}
