"""Which files of a notebook's working folder an output may show, load or link to."""

from __future__ import annotations

import mimetypes
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

from strata import system
from strata.notebook import files, locations
from strata.notebook.errors import NotebookError, NotFound, Withheld
from strata.notebook.redaction import Redactor

_PAGES = {".html", ".htm", ".js", ".mjs", ".css"}
_DATA = {".json", ".geojson", ".topojson", ".csv", ".tsv", ".txt", ".xml", ".wasm", ".pdf"}
_FONTS = {".woff", ".woff2", ".ttf", ".otf"}
_SECRET_NAME = re.compile(
    r"(?<![a-z])(secrets?|credentials?|token|passwords?|(api|private).?keys?|service.account)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_PRIVATE_KEY = "-----END PRIVATE KEY", "-----END RSA PRIVATE KEY", "-----END OPENSSH PRIVATE KEY"
_NO_FILE = "this notebook has no such file"


class FileRequest:
    """A request for one file. With `bundles`, one of them or of `pages` must name it."""

    def __init__(
        self,
        folder: Path,
        name: str,
        for_frame: bool,
        redactor: Redactor,
        bundles: Sequence[dict[str, object]] | None,
        pages: set[Path],
    ) -> None:
        self._folder, self._name, self._for_frame = folder, name, for_frame
        self._redactor = Redactor([*redactor.secrets, *_PRIVATE_KEY])
        self._bundles, self._pages = bundles, pages

    def open(self) -> tuple[IO[bytes], str]:
        """The file and its media type. Raises `NotFound` or `Withheld`."""
        try:
            path = locations.inside(self._folder, self._name)
            media_type = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
            self._check(path, media_type)
            descriptor = os.open(path, system.READ | system.NO_FOLLOW)
        except Withheld:
            raise
        except (OSError, ValueError, NotebookError):
            raise NotFound(_NO_FILE) from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise NotFound(_NO_FILE)
        file = os.fdopen(descriptor, "rb")
        if self._redactor.is_in_file(file):
            file.close()
            raise Withheld("this file holds a secret, so it is not served")
        file.seek(0)
        if self._bundles is not None and path.suffix.lower() in _PAGES:
            self._pages.add(path)
        return file, media_type

    def _check(self, path: Path, media_type: str) -> None:
        """`path` is real, so a link cannot pass one file off as another."""
        relative, suffix = path.relative_to(self._folder), path.suffix.lower()
        if any(part.startswith(".") for part in relative.parts):
            raise NotFound(_NO_FILE)
        if path.name.lower() == locations.MANIFEST:
            raise NotFound(_NO_FILE)
        is_picture = media_type.startswith("image/")
        if self._for_frame and not (is_picture or media_type.startswith(("audio/", "video/"))):
            if suffix not in _PAGES | _DATA | _FONTS:
                raise Withheld("an output can load only web pages, media, fonts and text data")
            if suffix in _DATA and _SECRET_NAME.search(str(relative)):
                raise Withheld("this file's name says that it holds a secret, so it is not served")
        if self._bundles is not None and not is_picture and not self._is_named():
            raise NotFound(_NO_FILE)

    def _is_named(self) -> bool:
        return any(_names(text, name) for text, name in self._places())

    def _places(self) -> Iterator[tuple[str, str]]:
        """Each text that may name the file, and how it would."""
        for bundle in self._bundles or ():
            for mime, item in bundle.items():
                if mime != "text/plain" and not mime.startswith("image/"):
                    yield str(item), os.path.normpath(self._name)
        for page in list(self._pages):
            try:
                text = files.read_bytes(page, system.NO_FOLLOW).decode(errors="replace")
            except (OSError, NotebookError):
                continue
            yield text, os.path.relpath(self._folder / self._name, page.parent)


def _names(text: str, name: str) -> bool:
    spellings = "|".join(map(re.escape, {name, quote(name), name.replace("&", "&amp;")}))
    return re.search(rf"""["'(=](\./)?({spellings})["')?#\\\s>]""", text) is not None
