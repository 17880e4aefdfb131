"""A mirror over listings that are shaped as adlfs shapes them, and on a disk that ignores case."""

import os
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

from strata_kernel.mounts import BucketMirror, MirrorError
from tests.support.folders import contents

ACCOUNT = "@account.dfs.core.windows.net"


class LikeAzure(LocalFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace(ACCOUNT, ""))

    def find(self, path, **options):
        return [self._strip_protocol(path)] if self.isfile(path) else super().find(path, **options)


@pytest.mark.parametrize(
    ("prefix", "name"), [("box/data/a.csv", ""), (f"box{ACCOUNT}/data", "a.csv")]
)
def test_a_single_blob_and_an_address_with_its_account(tmp_path, prefix, name):
    (tmp_path / "box/data").mkdir(parents=True)
    (tmp_path / "box/data/a.csv").write_text("1,2")
    root = tmp_path / "mirror/copy/data"
    mirror = BucketMirror(LikeAzure(), f"{tmp_path}/{prefix}", root, lambda *_: None)
    assert mirror.fetch(pinned=False) == []
    assert (root / name).read_text() == "1,2"
    assert mirror.is_current()


@pytest.mark.parametrize("names", [("Data.csv", "data.csv"), ("A/x.csv", "a/y.csv")])
def test_names_that_the_disk_takes_for_one_are_refused(tmp_path, monkeypatch, names):
    bucket, root, replace = tmp_path / "box", tmp_path / "mirror/copy/data", os.replace
    for name in names:
        (bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket / name).write_text(name)

    def ignoring_case(source, target):
        if Path(target).is_relative_to(root):
            target = root / str(Path(target).relative_to(root)).lower()
            target.parent.mkdir(exist_ok=True)
        replace(source, target)

    monkeypatch.setattr(os, "replace", ignoring_case)
    mirror = BucketMirror(LocalFileSystem(), str(bucket), root, lambda *_: None)
    with pytest.raises(MirrorError, match=f"cannot tell '{names[0]}' from '{names[0].lower()}'"):
        mirror.fetch(pinned=False)
    with pytest.raises(MirrorError, match="nothing was uploaded"):
        mirror.upload()
    assert contents(bucket) == {name: name.encode() for name in names}
