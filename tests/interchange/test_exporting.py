import base64
import io
import json
from html.parser import HTMLParser

import nbformat
import pytest

from strata.cache.trace import Failure
from strata.interchange.exporting import ExportOptions, export
from strata.interchange.importing import import_notebook
from strata.notebook.document import load_notebook
from strata.scheduler.statuses import CellResult
from tests.support.folders import write_folder

PIXEL = base64.b64encode(b"\x89PNG not really").decode()
MARKDOWN = 'language = "markdown"\n'


def stream(text):
    return {"output_type": "stream", "name": "stdout", "text": text}


def display(data):
    return {"output_type": "display_data", "data": data, "metadata": {}}


def exported(notebook, fmt, outputs=None, statuses=None, **options):
    results = {
        cell_id: each if isinstance(each, CellResult) else CellResult(cell_id, "ok", each)
        for cell_id, each in (outputs or {}).items()
    }
    out = io.BytesIO()
    export(notebook, results, fmt, out, ExportOptions(**options), statuses)
    return out.getvalue().decode()


@pytest.fixture
def make(tmp_path):
    def make(top="", entries=None, **cells):
        return load_notebook(write_folder(tmp_path / "nb", cells, top, entries))

    return make


def test_ipynb_is_valid_and_comes_back_the_same(make, tmp_path):
    entries = {"intro": MARKDOWN, "query": 'language = "sql"\n'}
    notebook = make("", entries, intro="# Hi", good="1\n", query="SELECT 1", slow="2", old="3")
    value = display({"text/plain": "1", "application/vnd.strata.value+json": {}})
    timed_out = CellResult("slow", "error", [], failure=Failure("too slow", code="timeout"))
    outputs = {
        "good": [stream("a"), stream("b"), value | {"transient": {"display_id": "d"}}],
        "slow": timed_out,
        "old": [stream("outdated")],
    }
    text = exported(notebook, "ipynb", outputs, {"old": "stale"})
    nbformat.validate(json.loads(text))
    _, good, _, slow, old = nbformat.reads(text, 4).cells
    assert good.outputs == [stream("ab"), display({"text/plain": "1"})]
    assert (slow.outputs[0].evalue, old.outputs) == ("too slow", [])
    import_notebook(text.encode(), "back.ipynb", tmp_path / "back")
    again = load_notebook(tmp_path / "back")
    assert [(c.id, c.language, c.source) for c in again.cells] == [
        (c.id, c.language, c.source) for c in notebook.cells
    ]


def test_attachments_survive_import_and_export(tmp_path):
    pictures = {"my plot.png": {"image/png": PIXEL}}
    cell = {"cell_type": "markdown", "source": "See ![it](attachment:my%20plot.png)."}
    document = {"nbformat": 4, "cells": [cell | {"attachments": pictures}]}
    import_notebook(json.dumps(document).encode(), "a.ipynb", tmp_path / "a")
    notebook = load_notebook(tmp_path / "a")
    assert f'src="data:image/png;base64,{PIXEL}"' in exported(notebook, "html")
    (back,) = nbformat.reads(exported(notebook, "ipynb"), 4).cells
    assert (back.source, back.attachments) == (cell["source"], pictures)


HOSTILE = (
    "<script>alert(1)</script><img src=x onerror=alert(1)><a href=' java\tscript:alert(1)'>a</a>"
    "<a href='data:text/html,x'>b</a><iframe src=x></iframe><svg onload=alert(1)></svg>"
    "</pre></template></title><meta http-equiv=refresh content=0><form action=x></form>"
    "\n\n[c](javascript:alert(1)) $\\href{javascript:alert(1)}{d} \\text{<script>e</script>}$"
)


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html.partition("<body>")[2] or html)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def dangerous(self):
        return [
            (tag, attributes)
            for tag, attributes in self.found
            if tag in ("script", "iframe", "svg", "meta", "form")
            or any(name.startswith("on") for name in attributes)
            or ":" in attributes.get("href", "")
        ]


def hostile_outputs():
    error = {"output_type": "error", "ename": "E", "evalue": "", "traceback": [HOSTILE]}
    kinds = ("text/plain", "text/html", "text/markdown", "text/latex", "image/svg+xml", "image/png")
    return [
        *(stream(HOSTILE), error, stream(f"\x1b[31m{HOSTILE}"), stream(f"```\n{HOSTILE}")),
        *(display({mime: HOSTILE, "text/plain": f'">{HOSTILE}'}) for mime in kinds),
        display({"text/html": f"<style>td {{color: red}}</style><table></table>{HOSTILE}"}),
    ]


def test_nothing_in_a_cell_or_output_can_script_the_html(make):
    notebook = make(f"name = {json.dumps(HOSTILE)}\n", {"a": MARKDOWN}, a=HOSTILE, b=HOSTILE)
    html = exported(notebook, "html", {"b": hostile_outputs()})
    assert Elements(html).dangerous() == []
    assert "<script" not in html
    assert "default-src 'none'" in html


def test_outputs_cannot_script_rendered_markdown(make):
    from markdown_it import MarkdownIt

    markdown = exported(make(b=HOSTILE), "markdown", {"b": hostile_outputs()})
    assert Elements(MarkdownIt().render(markdown)).dangerous() == []


def test_html_holds_its_pictures_and_maths(make, tmp_path):
    source = "![in](figure.png) ![out](../private.png) ![toml](notebook.toml)\n\n$x^2$ for $5"
    notebook = make("", {"a": MARKDOWN}, a=source, b="plot()")
    (notebook.path / "figure.png").write_bytes(base64.b64decode(PIXEL))
    (tmp_path / "private.png").write_bytes(b"private")
    chart = display({"text/html": "<div></div><script>draw()</script>", "text/plain": "a chart"})
    html = exported(notebook, "html", {"b": [display({"image/png": PIXEL}), chart]})
    embedded = f"data:image/png;base64,{PIXEL}"
    sources = [attributes["src"] for tag, attributes in Elements(html).found if tag == "img"]
    assert sources == [embedded, "../private.png", "notebook.toml", embedded]
    assert "<msup>" in html
    assert "for $5" in html
    assert "a chart" in html


@pytest.mark.parametrize("fmt", ["html", "markdown"])
def test_options(make, fmt):
    notebook = make(a="# @variant g x\nalpha", b="# @variant g y\nsecond", c="# @app hide\nthird")
    outputs = {"a": [stream("0%\r100%\nprinted" + "." * 500 + "end")], "c": [stream("private")]}
    plain = exported(notebook, fmt, outputs)
    assert [word in plain for word in ("alpha", "second", "printed", "0%\r")] == [1, 0, 1, 0]
    assert "second" in exported(notebook, fmt, outputs, include_inactive_variants=True)
    assert "printed" not in exported(notebook, fmt, outputs, console=False)
    app = exported(notebook, fmt, outputs, app_view=True)
    assert [word in app for word in ("printed", "alpha", "private")] == [True, False, False]
    cut = exported(notebook, fmt, outputs, max_output_bytes=40)
    assert "bytes left out]\n" + "." * 17 + "end" in cut
    assert "Out of date" in exported(notebook, fmt, outputs, {"a": "stale"})
    assert "Out of date" not in plain
