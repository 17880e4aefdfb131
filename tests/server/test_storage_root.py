"""What a server says of a path that is not in its folder."""

import pytest

from strata.notebook.errors import InvalidEdit
from strata.server.context import StorageRoot


def test_a_refusal_names_a_link_only_if_the_path_itself_is_inside(tmp_path):
    (folder := tmp_path / "served").mkdir()
    (folder / "n.ipynb").symlink_to(tmp_path / "n.ipynb")
    root = StorageRoot(folder, holds=None)
    with pytest.raises(InvalidEdit, match=r"served, and n\.ipynb leads out by a link$"):
        root.resolve("n.ipynb")
    with pytest.raises(InvalidEdit, match=r"must be inside .*served$"):
        root.resolve(str(tmp_path / "n.ipynb"))
