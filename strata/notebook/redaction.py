"""Finding secrets in text and outputs, and masking them. Every way out of a session uses this."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, BinaryIO
from urllib.parse import quote, quote_plus

from strata.notebook.secrets import MASK
from strata_kernel.common import packed
from strata_kernel.common.variables import SHORTEST_SECRET

Span = tuple[int, int]
Edit = tuple[int, int, str]  # A span, and what takes its place.

# What a highlighter may put in the middle of a secret: a terminal's colours, or HTML's.
_HIGHLIGHTING = re.compile(r"(\x1b\[[0-?]*+[ -/]*+[@-~]|</?span\b[^<>]*+>)")
_ELLIPSIS = re.compile(r"\s?\[?(?:\.\.\.|…)")
_SHORTEST_START = 12  # Of a secret that was cut short, as in a data frame's column.
_WORD = re.compile(r"[A-Za-z_]+")
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9]+")
_TOKEN = re.compile(r"[A-Za-z0-9]+|\\+|.", re.DOTALL)
_BACKSLASHES = r"\\{0,8}+"  # Each round of quoting doubles them.
_ESCAPE_LETTERS = {"\n": "n", "\r": "r", "\t": "t"}
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
# A short secret may be in these by chance.
_BASE64 = (
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
    "application/pdf",
    packed.PACKED_MIME,
)
_PIECE_BYTES = 2**19
_OVERLAP_BYTES = 2**17  # More than a secret takes, however it is escaped and highlighted.
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def is_word(secret: str) -> bool:
    """Whether it is a value such as `postgres` or `customer_id`, which code has by chance."""
    return _WORD.fullmatch(secret) is not None


class Redactor:
    """A masker of secrets, also where they are escaped, highlighted, in pieces or cut short."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        values = {secret.strip() for secret in secrets}
        self.secrets = sorted(v for v in values if len(v) >= SHORTEST_SECRET and v not in MASK)
        self._finders = [_SecretFinder(secret) for secret in self.secrets]

    def __bool__(self) -> bool:
        return bool(self.secrets)

    def text(self, text: str) -> str:
        return self._across([text])[0] if self.secrets else text

    def code(self, source: str) -> str:
        """Source or a name, in which a secret that is a plain word stays."""
        return self._without_words.text(source)

    def data(self, value: Any) -> Any:
        """A copy of plain data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict) and self.secrets:
            keys = (self.code(key) if isinstance(key, str) else key for key in value)
            return dict(zip(keys, map(self.data, value.values()), strict=True))
        if isinstance(value, list | tuple) and self.secrets:
            return (list if isinstance(value, list) else tuple)(map(self.data, value))
        return value

    def settings(self, value: Any) -> Any:
        """A copy of a manifest's data or of metadata, in which a plain word stays as in code."""
        return self._without_words.data(value)

    def outputs(self, outputs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """A copy of a cell's outputs. A secret may be spread over several writes to a stream."""
        masked = [dict(output) for output in outputs]
        for stream in ("stdout", "stderr"):
            writes = [each for each in masked if each.get("name") == stream]
            for each, text in zip(writes, self._across([w["text"] for w in writes]), strict=True):
                each["text"] = text
        for each in masked:
            for part in each.keys() & {"metadata", "ename", "evalue", "traceback"}:
                each[part] = self.data(each[part])
            if "data" in each:
                each["data"] = self._bundle(each["data"])
        return masked

    def is_in_outputs(self, outputs: Sequence[Mapping[str, Any]]) -> bool:
        """It parses no packed item, and lets other threads run while it searches one."""
        bundles = (each["data"] for each in outputs if "data" in each)
        if any(map(self._may_be_packed_in, bundles)):
            return True
        rest = [
            {**o, "data": packed.without_packed(o["data"])} if "data" in o else o for o in outputs
        ]
        return self.outputs(rest) != rest

    def is_in_bytes(self, content: bytes) -> bool:
        """For stored values, which can be left out but not masked."""
        return any(needle in content for needle in self._needles)

    def is_in_file(self, file: BinaryIO) -> bool:
        tail, overlap = b"", max(map(len, self._needles), default=0)
        while overlap and (piece := file.read(_PIECE_BYTES)):
            if self.is_in_bytes(content := tail + piece):
                return True
            tail = content[-overlap:]
        return False

    def _bundle(self, bundle: Mapping[str, Any]) -> dict[str, Any]:
        """Packed items stay packed unless they hold a secret."""
        if self._may_be_packed_in(bundle):
            whole = packed.unpack(bundle)
            if (masked := self._bundle(whole)) != whole:
                return masked
        return {m: item if m in _BASE64 else self.data(item) for m, item in bundle.items()}

    def _may_be_packed_in(self, bundle: Mapping[str, Any]) -> bool:
        for mime, item in packed.packed_items(bundle).items() if self.secrets else ():
            raw = packed.content_of(*item)
            for start in range(0, len(raw), _PIECE_BYTES):
                text = raw[start : start + _PIECE_BYTES + _OVERLAP_BYTES].decode(errors="replace")
                if mime not in packed.MARKUP and "\\" in text:
                    text = _JSON_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
                if self.text(text) != text:
                    return True
        return False

    @cached_property
    def _needles(self) -> set[bytes]:
        needles = set()
        for secret in self.secrets:
            raw = _encoded(secret)
            spellings = json.dumps(secret)[1:-1], quote(raw, safe=""), quote_plus(raw)
            needles |= {raw, *map(str.encode, spellings)}
        return needles

    @cached_property
    def _without_words(self) -> Redactor:
        return Redactor(secret for secret in self.secrets if not is_word(secret))

    def _across(self, pieces: list[str]) -> list[str]:
        """Mask the text that `pieces` make together. Highlighting stays, so that it still ends."""
        text = "".join(pieces)
        if spans := self._spans(text):
            text = "".join(pieces := _replaced(pieces, [(*span, MASK) for span in spans]))
        if "\x1b" not in text and "<span" not in text:
            return pieces
        parts = _HIGHLIGHTING.split(text)
        if not (spans := self._spans("".join(parts[::2]))):
            return pieces
        return _replaced(pieces, _edits_around_highlighting(spans, parts))

    def _spans(self, text: str) -> list[Span]:
        """In order, with those that overlap joined."""
        spans: list[Span] = []
        if len(text) >= SHORTEST_SECRET:
            for start, end in sorted(span for each in self._finders for span in each.find(text)):
                if spans and start < spans[-1][1]:
                    spans[-1] = spans[-1][0], max(end, spans[-1][1])
                else:
                    spans.append((start, end))
        return spans


class _SecretFinder:
    """A search for one secret, however it is escaped for Python, JSON, a URL or HTML."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        # Every spelling has this, and most text is ruled out quickly by looking for it.
        self._anchor = max(_NEVER_ESCAPED.findall(secret), key=len, default="")
        self._start = secret[:_SHORTEST_START] if len(secret) > _SHORTEST_START else ""

    def find(self, text: str) -> Iterator[Span]:
        if self._anchor in text:
            yield from (match.span() for match in self._pattern.finditer(text))
        start = text.find(self._start) if self._start else -1
        while start >= 0:
            pairs = zip(self._secret, text[start : start + len(self._secret)], strict=False)
            shown = "".join(own for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            end = start + len(shown.rstrip("."))
            if _ELLIPSIS.match(text, end):
                yield start, end
            start = text.find(self._start, start + len(shown))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("".join(map(_spellings, _TOKEN.findall(self._secret))))


def _spellings(token: str) -> str:
    """A pattern for a run of letters and digits, a run of backslashes, or one other character."""
    if _NEVER_ESCAPED.fullmatch(token):
        return token
    if token[0] == "\\":
        return rf"(?:\\|%(?:25)?5[Cc]){{1,{8 * len(token)}}}+"
    number, raw, units = ord(token), _encoded(token), token.encode("utf-16-be", "surrogatepass")
    entities = filter(None, (f"#0*{number}", f"#x0*{number:x}", _ENTITIES.get(token)))
    escapes = [
        f"&(?:amp;)?(?:{'|'.join(entities)});",
        "".join(f"%(?:25)?{byte:02x}" for byte in raw),
        "".join(f"{_BACKSLASHES}u{units[i : i + 2].hex()}" for i in range(0, len(units), 2)),
        "".join(f"{_BACKSLASHES}x{byte:02x}" for byte in raw),
    ]
    plain = re.escape(token)
    if token in _ESCAPE_LETTERS:
        plain += f"|{_ESCAPE_LETTERS[token]}"
    plain += {" ": r"|\+", "\n": r"|\r\n"}.get(token, "")
    return f"{_BACKSLASHES}(?:(?i:{'|'.join(escapes)})|{plain})"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _edits_around_highlighting(spans: list[Span], parts: list[str]) -> list[Edit]:
    """`parts` are text and highlighting in turn, and `spans` count only the text."""
    plain_starts = [0, *accumulate(map(len, parts[::2]))]
    starts = [0, *accumulate(map(len, parts))][::2]
    found = []
    for start, end in spans:
        index, position = bisect_right(plain_starts, start) - 1, start
        while position < end:
            stop, shift = min(end, plain_starts[index + 1]), starts[index] - plain_starts[index]
            if stop > position:
                found.append((position + shift, stop + shift, MASK if position == start else ""))
            index, position = index + 1, stop
    return found


def _replaced(pieces: list[str], edits: Iterable[Edit]) -> list[str]:
    """Edit the text that `pieces` make. A replacement goes in the piece where its span starts."""
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    kept: list[list[str]] = [[] for _ in pieces]
    position = 0
    for start, end, replacement in (*edits, (len(text), len(text), "")):
        while position < start:
            index = bisect_right(ends, position)
            kept[index].append(text[position : (stop := min(start, ends[index]))])
            position = stop
        if replacement:
            kept[bisect_right(ends, start)].append(replacement)
        position = end
    return list(map("".join, kept))
