"""Request bodies, taken in as they arrive."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING, Any

from pydantic import BaseModel

from strata.server.errors import HttpError

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

_MAX_PARTS = 16
_MAX_FIELD_BYTES = 2**16


class JsonBody:
    def __init__(self) -> None:
        self._content = bytearray()

    def write(self, chunk: bytes) -> None:
        self._content += chunk

    def __bytes__(self) -> bytes:
        return bytes(self._content)

    def parse(self, model: type[BaseModel]) -> BaseModel:
        return model.model_validate_json(self._content.strip() or b"{}")

    def close(self) -> None:
        self._content.clear()


class MultipartBody:
    """Files go to temporary files, so that a large upload takes no memory."""

    def __init__(self, content_type: str) -> None:
        from python_multipart import create_form_parser

        self._values: dict[str, Any] = {}
        self._files: list[File] = []
        headers = {"Content-Type": content_type.encode("latin-1", "replace")}
        try:
            self._parser = create_form_parser(headers, self._on_field, self._on_file)
        except ValueError:
            raise HttpError(400, "the body must be multipart/form-data") from None

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except ValueError:
            raise HttpError(400, "the form is malformed") from None

    def parse(self, model: type[BaseModel]) -> BaseModel:
        self._parser.finalize()
        return model.model_validate(self._values)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _on_field(self, field: Field) -> None:
        if len(field.value or b"") > _MAX_FIELD_BYTES:
            raise HttpError(413, "a form field is too long; send the file with a file name")
        if field.value:
            self._keep(field.field_name, field.value.decode())

    def _on_file(self, file: File) -> None:
        self._files.append(file)
        content: IO[bytes] = file.file_object
        content.seek(0)
        name = (file.file_name or b"").decode(errors="replace")
        self._keep(file.field_name, {"filename": name, "content": content})

    def _keep(self, name: bytes | None, value: object) -> None:
        if max(len(self._values), len(self._files)) > _MAX_PARTS:
            raise HttpError(400, "the form has too many parts")
        self._values[(name or b"").decode()] = value
