"""Files in a notebook's working folder that its outputs show, load or link to."""

from __future__ import annotations

import hmac
import mimetypes
import os
import re
import secrets
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

from strata import system
from strata.notebook import files
from strata.notebook.errors import NotebookError, NotFound
from strata.notebook.redaction import Redactor
from strata.session.errors import Forbidden
from strata.session.session import Session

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


class LocalFiles:
    """The rules for reading those files, and the tokens by which sandboxed frames do so.

    A frame has no origin and so no credentials: its address holds a token instead, which is good
    for nothing else. A caller who may run code could read any file anyway. The others get only
    pictures, and files that an output or a page that it shows has named.
    """

    def __init__(self, session: Session) -> None:
        self._document, self._runner, self._notes = session.document, session.runner, session.notes
        self.tokens = {may_execute: secrets.token_hex(16) for may_execute in (False, True)}
        self._pages: set[Path] = set()  # Those that frames without the execute scope have loaded.

    def scope_of(self, token: str) -> bool | None:
        """Whether a token is that of callers who may run code. None if it is not this session's."""
        given = token.encode(errors="replace")
        return next(
            (s for s, own in self.tokens.items() if hmac.compare_digest(own.encode(), given)), None
        )

    def request(self, name: str, may_execute: bool, for_frame: bool) -> FileRequest:
        """All that `FileRequest.open` needs from the session, so that it can run in a thread."""
        self._document.check_confined()  # The working folder may have become a link.
        if for_frame and self._is_strange():
            raise Forbidden("outputs can load files beside this notebook once a cell has run here")
        results = () if may_execute else (state.result for state in self._runner.states())
        bundles = [each["data"] for result in results if result for each in result.displays]
        return FileRequest(
            self._document.notebook.working_dir,
            name,
            for_frame,
            Redactor([*self._runner.redactor.secrets, *_PRIVATE_KEY]),
            None if may_execute else bundles,
            self._pages,
        )

    def _is_strange(self) -> bool:
        """Whether its results may be from a snapshot, whose manifest points at a folder of ours."""
        notebook = self._document.notebook
        is_outside = notebook.path.is_dir() and not notebook.working_dir.is_relative_to(
            notebook.path
        )
        return is_outside and not self._notes.table("provenance")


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
        self._redactor, self._bundles, self._pages = redactor, bundles, pages

    def open(self) -> tuple[IO[bytes], str]:
        """The file and its media type. Raises `NotFound` or `Forbidden`."""
        try:
            path = files.inside(self._folder, self._name)
            media_type = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
            self._check(path, media_type)
            descriptor = os.open(path, system.READ | system.NO_FOLLOW)
        except (OSError, ValueError, NotebookError):
            raise NotFound(_NO_FILE) from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise NotFound(_NO_FILE)
        file = os.fdopen(descriptor, "rb")
        if self._redactor.is_in_file(file):
            file.close()
            raise Forbidden("this file holds a secret, so it is not served")
        file.seek(0)
        if self._bundles is not None and path.suffix.lower() in _PAGES:
            self._pages.add(path)
        return file, media_type

    def _check(self, path: Path, media_type: str) -> None:
        """`path` is real, so a link cannot pass one file off as another."""
        relative, suffix = path.relative_to(self._folder), path.suffix.lower()
        if any(part.startswith(".") for part in relative.parts):
            raise NotFound(_NO_FILE)
        if path.name.lower() == files.MANIFEST:
            raise NotFound(_NO_FILE)
        is_picture = media_type.startswith("image/")
        if self._for_frame and not (is_picture or media_type.startswith(("audio/", "video/"))):
            if suffix not in _PAGES | _DATA | _FONTS:
                raise Forbidden("an output can load only web pages, media, fonts and text data")
            if suffix in _DATA and _SECRET_NAME.search(str(relative)):
                raise Forbidden("this file's name says that it holds a secret, so it is not served")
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
