"""A mirror over listings that are shaped as adlfs shapes them."""

import pytest
from fsspec.implementations.local import LocalFileSystem

from strata_kernel.mounts import BucketMirror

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
