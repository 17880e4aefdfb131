"""New texts for many cells, as one change."""

CELLS = {"a": "x = 1", "b": "y = x", "c": "z = 3"}


def sources(nb):
    return [cell["source"] for cell in nb.get("/cells")["cells"]]


def edits(nb, **texts):
    return [
        {"cell_id": cell, "source": text, "base_hash": nb.cell(cell)["source_hash"]}
        for cell, text in texts.items()
    ]


def test_a_rewrite_is_kept_in_the_history_and_undone_in_one_step(notebook):
    nb = notebook(CELLS)
    nb.put("/cells/a", source="x = 12")
    undo = nb.post("/rewrite", edits=edits(nb, a="w = 12\r\n", b="y = w"))["undo"]
    assert sources(nb) == ["w = 12\n", "y = w", "z = 3"]
    newest = nb.get("/history", cell_id="a", grouped=True)["versions"][0]
    assert (newest["source"], newest["reason"]) == ("x = 12", "rewrite")
    nb.put("/cells/b", source="y = w + 1")
    assert nb.request("POST", "/undo", undo).status_code == 400
    nb.put("/cells/b", source="y = w")
    nb.post("/undo", **undo)
    assert sources(nb) == ["x = 12", "y = x", "z = 3"]


def test_a_rewrite_is_refused_whole(notebook, gate):
    nb = notebook(CELLS | {"c": gate.source})

    def refusal(changes):
        before, response = sources(nb), nb.request("POST", "/rewrite", {"edits": changes})
        assert sources(nb) == before
        return response.status_code, response.json()["detail"]

    stale = edits(nb, a="w = 1", b="y = w")
    nb.put("/cells/b", source="y = x + 1")
    assert refusal(stale)[1]["code"] == "cell_conflict"
    assert refusal(edits(nb, a="w = 1", b="<<<<<<< a\n=======\n>>>>>>> b\n"))[0] == 400
    assert refusal(edits(nb, a="w = 1") * 2)[0] == refusal([])[0] == 400
    nb.connect().send("cell_execute", cell_id="c")
    gate.await_entry()
    assert refusal(edits(nb, a="w = 1", c="pass"))[1]["code"] == "cell_busy"
