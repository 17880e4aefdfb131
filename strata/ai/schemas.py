"""Checks JSON against a schema, in a process of its own: a schema's patterns can run for ever."""

from __future__ import annotations

import asyncio
import itertools
import json
import sys
from contextlib import suppress
from typing import Any

_MOST_FAULTS = 10
_LONGEST_FAULT = 300
_SECONDS = 20


class BadSchema(Exception):
    pass


async def faults(schema: Any, *values: Any) -> list[str]:
    """Where `values` depart from the schema. Raises `BadSchema`, also when given none."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", __file__, stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        async with asyncio.timeout(_SECONDS):
            found, error = await process.communicate(json.dumps([schema, values]).encode())
    except TimeoutError:
        raise BadSchema(f"checking a reply against it took over {_SECONDS} s") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        raise BadSchema(error.decode(errors="replace").strip().rpartition("\n")[2][:_LONGEST_FAULT])
    return json.loads(found)


def _check(schema: Any, values: list[Any]) -> list[str]:
    # Only for formats, which are not checked; where it is installed, it takes a second to import.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        sys.exit(f"{error.json_path}: {error.message}")
    validator = kind(schema, registry=Registry())  # An empty one, so no `$ref` is fetched.
    errors = (error for value in values for error in validator.iter_errors(value))
    found = itertools.islice(errors, _MOST_FAULTS)
    return [f"{error.json_path}: {error.message}"[:_LONGEST_FAULT] for error in found]


if __name__ == "__main__":
    import signal

    signal.alarm(2 * _SECONDS)  # In case the server is no longer there to end it.
    json.dump(_check(*json.load(sys.stdin)), sys.stdout)
