"""The comparison of two results as one HTML file, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from strata.cli import results_text as text
from strata.interchange.html_writer import style_sheet
from strata.interchange.markup import PICTURES, picture_url
from strata.notebook.protocol.result_history import (
    ComparisonReply,
    PictureBundle,
    RowDifference,
    TableDifference,
    ValueDifference,
)
from strata.wording import plural

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LINES = {"+": "ins", "-": "del", "@": "small"}
_STYLE = """
main { max-width: 76rem; }
.sides { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; }
figure { margin: 0; min-width: 0; }
figcaption, small, .muted { color: var(--muted); }
pre > * { display: block; font: inherit; }
ins, del { text-decoration: none; }
ins, .added { background: #2da44e33; }
del, .removed { background: #f8514933; }
.rows { overflow-x: auto; }
"""


def page(reply: ComparisonReply) -> str:
    title = escape(text.title_of(reply))
    captions = [
        escape(" · ".join(filter(None, text.facts(each)))) for each in (reply.before, reply.after)
    ]
    parts = [
        '<!doctype html>\n<html>\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>",
        f"<style>\n{style_sheet('page')}{style_sheet('tables')}{_STYLE}</style>",
        f"</head>\n<body>\n<main>\n<h1>{title}</h1>",
        f"<p>Before: {captions[0]}<br>After: {captions[1]}</p>",
        *(["<h2>Why</h2>"] if reply.causes else []),
        *(f"<p>{escape(each.message)}</p>{_diff(each.diff)}" for each in reply.causes),
        "<h2>What differs</h2>" if reply.differences else "<p>Nothing differs.</p>",
        *(part for each in reply.differences for part in _difference(each, captions)),
        *(f'<p class="muted">{escape(n)}</p>' for n in (text.unchanged_line(reply), *reply.notes)),
        "</main>\n</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _difference(difference: ValueDifference, captions: Sequence[str]) -> Iterator[str]:
    yield f"<h3>{escape(difference.name)}</h3>\n<p>{escape(difference.summary)}</p>"
    pictures = list(map(_picture, (difference.picture_before, difference.picture_after)))
    if any(pictures):
        yield '<div class="sides">'
        for caption, picture in zip(captions, pictures, strict=True):
            yield f"<figure><figcaption>{caption}</figcaption>{picture or 'None'}</figure>"
        yield "</div>"
    else:
        yield _diff(difference.diff)
    if difference.table:
        yield from _table(difference.table)


def _picture(bundle: PictureBundle | None) -> str:
    for mime in PICTURES:
        if bundle and isinstance(content := bundle.data.get(mime), str):
            return f'<img class="figure" alt="A picture" src="{picture_url(mime, content)}">'
    return ""


def _diff(lines: Sequence[str]) -> str:
    tagged = ((_LINES.get(line[:1], "span"), escape(line)) for line in lines)
    content = "".join(f"<{tag}>{line}</{tag}>" for tag, line in tagged)
    return content and f'<pre class="source">{content}</pre>'


def _table(table: TableDifference) -> Iterator[str]:
    yield f'<p class="muted">{"<br>".join(map(escape, text.table_facts(table)))}</p>'
    if table.rows:
        headings = ("", ", ".join(table.key) or "row", *table.shown_columns)
        yield '<div class="rows"><table><tr>'
        yield "".join(f"<th>{escape(each)}</th>" for each in headings) + "</tr>"
        for row in table.rows:
            values = "".join(f"<td>{_value(row, at)}</td>" for at in range(len(headings) - 2))
            label = f"<th>{text.SIGNS[row.kind]}</th><th>{escape(row.label)}</th>"
            yield f'<tr class="{row.kind}">{label}{values}</tr>'
        yield "</table></div>"
    if extra := text.rows_left_out(table):
        yield f'<p class="muted">And {plural(extra, "more row")}.</p>'


def _value(row: RowDifference, place: int) -> str:
    sides = [each for each in (row.before, row.after) if each is not None]
    texts = [escape(text.value_text(each[place])) for each in sides]
    return f"<del>{texts[0]}</del> <ins>{texts[1]}</ins>" if place in row.changed else texts[-1]
