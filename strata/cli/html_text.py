"""The text of some HTML, with its tables in columns."""

from __future__ import annotations

from html.parser import HTMLParser
from itertools import groupby

from strata.cli.outcome import columns

_HIDDEN = ("script", "style", "svg", "noscript")
_BLOCKS = {"br", "div", "li", "p", "table", "tr", *(f"h{level}" for level in range(1, 7))}


def text_of_html(html: str) -> str:
    reader = _RowReader()
    reader.feed(html)
    reader.close()
    rows = ([" ".join(field.split()) for field in row] for row in reader.rows)
    tables = groupby(filter(any, rows), len)
    return "\n".join(line for _, table in tables for line in columns(table))


class _RowReader(HTMLParser):
    """A parser that collects text as rows of fields. Outside a table, a row has one field."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[str]] = [[]]
        self._hidden_by: str | None = None
        self._is_in_field = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in _HIDDEN:
            self._hidden_by = self._hidden_by or tag
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._is_in_field = True
        else:
            self._break_at(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag == self._hidden_by:
            self._hidden_by = None
        self._break_at(tag)

    def handle_data(self, data: str) -> None:
        row = self.rows[-1]
        if not self._hidden_by and (row or data.strip()):
            row[-1:] = ["".join(row[-1:]) + data]

    def _break_at(self, tag: str) -> None:
        self._is_in_field &= tag not in ("tr", "table")
        if tag in _BLOCKS and self._is_in_field:
            self.handle_data(" ")
        elif tag in _BLOCKS:
            self.rows.append([])
