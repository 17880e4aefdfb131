"""The process that keeps local copies of mounted buckets. Each job and reply is a line of JSON.

It runs in the server's Python, which has the cloud libraries, but with a kernel's sandbox and
variables. So it can reach nothing that the notebook's cells could not.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
import sys
import tempfile
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TextIO

from strata_kernel.common import disk
from strata_kernel.common.variables import UnsetVariable, fill_in_variables, redact
from strata_kernel.fallback_packages import install_advice

_PARALLEL_TRANSFERS = 16
_LONGEST_NAME = 255
_SAVE_EVERY_SECONDS = 2
_VERSION_KEYS = ("ETag", "etag", "generation")
_TIME_KEYS = ("LastModified", "last_modified", "updated", "mtime")
# s3fs retries only broken connections and throttling, and botocore also server errors. Their
# counts multiply, so with the defaults a silent store would take many minutes to fail.
_S3FS_ATTEMPTS = 2
_S3_CONFIG = {
    "retries": {"mode": "standard", "total_max_attempts": 3},
    "signature_version": "s3v4",  # Else URLs are signed in a way that newer buckets refuse.
}

Entry = list[Any]  # An object's version, and the signature of its copy.
Progress = Callable[[int, int, int, int], None]  # Files done and in all, then bytes likewise.
_PACKAGES = {"s3": ("s3fs", "s3"), "gcs": ("gcsfs", "gcs"), "abfs": ("adlfs", "azure")}
_PROTOCOLS = {"gs": "gcs", "az": "abfs", "azure": "abfs"}
_REPORT_EVERY_SECONDS = 0.1
_NOT_SECRET = ("endpoint_url", "profile", "region_name", "account_name", "project")

_locks: dict[str, TextIO] = {}


class MirrorError(Exception):
    """An error in syncing a mount, whose message is for the user."""


class BucketMirror:
    """The copy at `root` of the objects under `prefix`, with an index of their versions.

    If the prefix is a single object, `root` is a file, and that object's name is "".
    """

    def __init__(self, filesystem: Any, prefix: str, root: Path, progress: Progress) -> None:
        # As listings spell it: adlfs leaves out the account in `container@account`.
        self._remote, self._prefix = filesystem, filesystem._strip_protocol(prefix).rstrip("/")
        self._root, self._progress = root, progress
        self._home = root.parent.parent
        self._index_file = self._home / "index.json"
        try:
            saved = json.loads(self._index_file.read_bytes())
        except (OSError, ValueError):
            saved = {}
        self._index: dict[str, Entry] = saved.get("files", {})
        self._complete: bool = saved.get("complete", False)

    def is_current(self) -> bool:
        """Whether `fetch` would change nothing."""
        local = dict(self._scan())
        objects, _ = self._list()
        now = {name: [_version(info), local.get(name)] for name, info in objects.items()}
        return (
            self._complete and self._root.exists() and self._index == now and len(local) == len(now)
        )

    def fetch(self, pinned: bool) -> list[str]:
        """Make the copy equal to the objects. Returns the names that no file can have."""
        local = dict(self._scan())
        intact = {name for name, entry in self._index.items() if local.get(name) == entry[1]}
        if pinned and self._complete and self._root.exists() and intact == self._index.keys():
            self._remove(local.keys() - intact)
            return []
        objects, skipped = self._list()
        current = {n for n in intact if n in objects and self._index[n][0] == _version(objects[n])}
        if self._complete and current == objects.keys() == local.keys() and self._root.exists():
            return skipped
        self._index, self._complete = {name: self._index[name] for name in current}, False
        self._remove(local.keys() - current)
        if "" not in objects:
            self._root.mkdir(parents=True, exist_ok=True)
        drafts = self._home / "drafts"
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir(parents=True)
        sizes = {name: info["size"] or 0 for name, info in objects.items() if name not in current}
        self._transfer(sizes, lambda name: self._download(name, objects[name], drafts))
        self._check_names(objects)
        self._complete = True
        self._save()
        return skipped

    def upload(self) -> None:
        """Send what has changed in the copy since `fetch`, deletions last."""
        if not self._complete or not self._root.exists():
            raise MirrorError("its local copy was deleted meanwhile, so nothing was uploaded")
        local = dict(self._scan())
        if special := [name for name, signature in local.items() if not signature]:
            raise MirrorError(f"{special[0]} is not a plain file, so nothing was uploaded")
        known = {name: entry[1] for name, entry in self._index.items()}
        changed = {name: now[0] for name, now in local.items() if now != known.get(name)}
        self._transfer(changed, lambda name: self._send(name, local[name]))
        self._transfer(dict.fromkeys(known.keys() - local.keys(), 0), self._delete)

    def _check_names(self, objects: Collection[str]) -> None:
        """A disk may take two names for one. An upload would then delete or overwrite an object."""
        on_disk = dict(self._scan())
        if lost := min((name for name in objects if name not in on_disk), default=None):
            twins = (name for name in on_disk if _folded(name) == _folded(lost))
            raise MirrorError(
                f"this disk cannot tell {lost!r} from {next(twins, 'another name')!r}. Rename one "
                "in the bucket, mount a narrower prefix, or use a disk that tells case apart"
            )

    def _list(self) -> tuple[dict[str, Any], list[str]]:
        self._remote.invalidate_cache()
        found = self._remote.find(self._prefix, detail=True)
        if isinstance(found, list):  # For a single blob, adlfs ignores `detail`.
            found = {key: self._remote.info(key) for key in found}
        # Make a missing bucket raise. s3fs already has, and S3 credentials may not allow `ls`.
        if not found and "s3" not in self._remote.protocol:
            self._remote.ls(self._prefix.partition("/")[0])
        files = {key: info for key, info in found.items() if info["type"] == "file"}
        if list(files) == [self._prefix]:
            return {"": files[self._prefix]}, []
        inside = self._prefix + "/"
        objects = {
            key.removeprefix(inside): info
            for key, info in files.items()
            if key.startswith(inside) and not key.endswith("/")
        }
        usable = set(filter(_is_a_file_name, objects))
        folders = {str(parent) for name in usable for parent in Path(name).parents}
        usable -= folders
        skipped = [
            n for n in objects if n not in usable and (n not in folders or objects[n]["size"])
        ]
        return {name: objects[name] for name in usable}, sorted(skipped)

    def _scan(self, name: str = "") -> Iterator[tuple[str, list[int]]]:
        """Each file with its signature, which is empty for a link. Links are not followed."""
        path = self._root / name
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return
        if stat.S_ISDIR(status.st_mode):
            for child in os.listdir(path):
                yield from self._scan(f"{name}/{child}" if name else child)
        else:
            yield name, _signature(path) if stat.S_ISREG(status.st_mode) else []

    def _remove(self, names: set[str]) -> None:
        for name in names:
            (self._root / name).unlink()
        for folder, _, _ in os.walk(self._root, topdown=False):
            if folder != str(self._root) and not os.listdir(folder):
                os.rmdir(folder)

    def _transfer(self, sizes: Mapping[str, int], move: Callable[[str], Entry | None]) -> None:
        if not sizes:
            return
        moved, total, saved_at = 0, sum(sizes.values()), time.monotonic()
        self._progress(0, len(sizes), 0, total)
        pool = ThreadPoolExecutor(_PARALLEL_TRANSFERS)
        try:
            names = {pool.submit(move, name): name for name in sizes}
            for count, done in enumerate(as_completed(names), 1):
                if entry := done.result():
                    self._index[names[done]] = entry
                else:
                    del self._index[names[done]]
                moved += sizes[names[done]]
                self._progress(count, len(sizes), moved, total)
                if time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:  # In case we are killed.
                    self._save()
                    saved_at = time.monotonic()
        finally:
            pool.shutdown(cancel_futures=True)
            self._save()

    def _download(self, name: str, info: Mapping[str, Any], drafts: Path) -> Entry:
        descriptor, draft = tempfile.mkstemp(dir=drafts)
        os.close(descriptor)
        self._remote.get_file(self._key(name), draft)
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            target.rmdir()
        os.replace(draft, target)
        return [_version(info), _signature(target)]

    def _send(self, name: str, signature: list[int]) -> Entry:
        self._remote.put_file(str(self._root / name), self._key(name))
        return [_version(self._remote.info(self._key(name))), signature]

    def _delete(self, name: str) -> None:
        self._remote.rm_file(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if name else self._prefix

    def _save(self) -> None:
        draft = self._index_file.with_suffix(".draft")
        draft.write_text(json.dumps({"files": self._index, "complete": self._complete}))
        draft.replace(self._index_file)


def open_filesystem(protocol: str, /, **options: Any) -> Any:
    """For mounts and the server's buckets. `options` and fsspec's configuration beat ours."""
    import fsspec

    if protocol != "s3":
        return fsspec.filesystem(protocol, **options)
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    options["config_kwargs"] = _S3_CONFIG | configured | options.get("config_kwargs", {})
    filesystem = fsspec.filesystem("s3", **options)
    filesystem.retries = _S3FS_ATTEMPTS
    return filesystem


def _is_a_file_name(name: str) -> bool:
    """Whether an object's name is a valid path that stays below the root."""
    return "\0" not in name and all(
        part not in ("", ".", "..") and len(os.fsencode(part)) <= _LONGEST_NAME
        for part in name.split("/")
    )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _version(info: Mapping[str, Any]) -> str:
    mark = next((info[key] for key in (*_VERSION_KEYS, *_TIME_KEYS) if info.get(key)), None)
    return f"{info['size']} {mark or os.urandom(8).hex()}"


def _signature(path: Path) -> list[int]:
    """Size and times, without the inode: stored indexes have none, and traces hold their hashes."""
    return list(disk.signature(str(path)) or ())[:3]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Keep what libraries print out of the replies.
    for job in map(json.loads, sys.stdin):
        if job["action"] != "release":
            print(json.dumps(_run_job(job, replies)), file=replies)
        if not job.get("hold") and (lock := _locks.pop(job["root"], None)):
            lock.close()


def _lock(root: str) -> None:
    """Wait for other runs of the notebook. A writable mirror stays locked until it is released."""
    from strata_kernel import system  # Not at the top, since the server imports this module too.

    if root not in _locks:
        home = Path(root).parent.parent
        home.mkdir(parents=True, exist_ok=True)
        _locks[root] = open(home / "lock", "w")  # noqa: SIM115
        system.lock_exclusively(_locks[root])


def _run_job(job: dict[str, Any], replies: TextIO) -> dict[str, Any]:
    scheme, _, prefix = job["uri"].partition("://")
    protocol = _PROTOCOLS.get(scheme.lower(), scheme.lower())
    reported = 0.0

    def progress(*counts: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_EVERY_SECONDS:
            reported = time.monotonic()
            print(json.dumps({"progress": counts}), file=replies)

    options: dict[str, Any] = {}
    try:
        options = fill_in_variables(job["options"])
        if protocol not in _PACKAGES:
            raise MirrorError("a uri starts with file://, s3://, gs:// or az://")
        _lock(job["root"])
        mirror = BucketMirror(
            open_filesystem(protocol, **options), prefix, Path(job["root"]), progress
        )
        if job["action"] == "check":
            return {"same": mirror.is_current()}
        if job["action"] == "upload":
            mirror.upload()
            return {}
        return {"skipped": mirror.fetch(job["pinned"])[:5]}
    except UnsetVariable as unset:
        return {"error": f"its options need {unset}"}
    except MirrorError as error:
        return {"error": f"{error}."}
    except ImportError:
        package, extra = _PACKAGES[protocol]
        return {"error": f"{package} is not installed. {install_advice(package, extra)}"}
    except Exception as error:
        cause = f"{str(error).strip().rstrip('.')} ({type(error).__name__}). {_advice(error)}"
        return {"error": redact(cause, _secrets(options))}


def _advice(error: Exception) -> str:
    if isinstance(error, PermissionError) or "credential" in repr(error).lower():
        return "Check its credentials, or set anon = true in its options if it is public."
    if isinstance(error, FileNotFoundError):
        return "Check the name of the bucket in its uri."
    return "Check its uri and options, and the network."


def _secrets(value: Any, key: str = "") -> list[str]:
    if isinstance(value, dict):
        return [secret for name, item in value.items() for secret in _secrets(item, name)]
    if isinstance(value, list):
        return [secret for item in value for secret in _secrets(item, key)]
    return [value] if isinstance(value, str) and key not in _NOT_SECRET else []


if __name__ == "__main__":
    main()
