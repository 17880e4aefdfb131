"""What a crash, a bad disk or a careless hand does to the files in .strata/."""

import os

_PATTERNS = {
    "blobs": "artifacts/blobs/*",
    "index": "artifacts/*.sqlite*",
    "runtime.json": "runtime.json",
}


def stored_files(notebook, kind):
    """Not SQLite's shared memory: cutting that short crashes any program that has it open."""
    found = (notebook / ".strata").glob(_PATTERNS[kind])
    return sorted(path for path in found if not path.name.endswith("-shm"))


def _truncate(path, chance):
    os.truncate(path, chance.randrange(path.stat().st_size or 1))


def _corrupt(path, chance):
    with path.open("r+b") as file:
        for _ in range(20):
            file.seek(chance.randrange(path.stat().st_size or 1))
            file.write(chance.randbytes(8))


DAMAGE = {"truncate": _truncate, "corrupt": _corrupt, "delete": lambda path, _: path.unlink()}
