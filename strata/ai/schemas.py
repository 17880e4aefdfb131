"""Checks JSON against a schema, in a process of its own: a schema's patterns can run for ever."""

from __future__ import annotations

import asyncio
import itertools
import json
import sys
from contextlib import suppress
from typing import Any

_MAX_VIOLATIONS = 10
_MAX_CHARACTERS = 300
_TIMEOUT_SECONDS = 20


class InvalidSchema(Exception):
    """A schema that is malformed, or too slow to check against."""


async def violations(schema: Any, *values: Any) -> list[str]:
    """How `values` violate the schema. Raises `InvalidSchema`, even when there are no values."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", __file__, stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            found, error = await process.communicate(json.dumps([schema, values]).encode())
    except TimeoutError:
        raise InvalidSchema(f"checking a reply against it took over {_TIMEOUT_SECONDS} s") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        raise InvalidSchema(
            error.decode(errors="replace").strip().rpartition("\n")[2][:_MAX_CHARACTERS]
        )
    return json.loads(found)


def _check(schema: Any, values: list[Any]) -> list[str]:
    # jsonschema takes a second to import this, and uses it only for formats, which are not checked.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    import jsonschema
    from referencing import Registry

    validator_class = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except jsonschema.SchemaError as error:
        sys.exit(f"{error.json_path}: {error.message}")
    validator = validator_class(schema, registry=Registry())  # Empty, so no `$ref` is fetched.
    errors = (error for value in values for error in validator.iter_errors(value))
    found = itertools.islice(errors, _MAX_VIOLATIONS)
    return [f"{error.json_path}: {error.message}"[:_MAX_CHARACTERS] for error in found]


if __name__ == "__main__":
    import signal

    signal.alarm(2 * _TIMEOUT_SECONDS)  # In case the server has died and cannot kill this process.
    json.dump(_check(*json.load(sys.stdin)), sys.stdout)
