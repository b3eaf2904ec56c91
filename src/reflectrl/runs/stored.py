"""Keeps a run on disk: its folder, finished or not, and its journal, an append-only file with one JSON entry a line.

Only one process works in a folder at a time, and a new run never overwrites files that are already there. A journal's
half-written last line, as a crash leaves, is ignored and then overwritten. Damage anywhere else is an error.
"""

import json
import os
import platform
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reflectrl.base.errors import InputError, command
from reflectrl.base.files import read_text, write_json

Entry = dict[str, Any]

# A write survives the death of the process at once. Syncing guards against power loss too, and this
# pause is shorter than any paid call, so only cheap work is ever unsynced.
SYNC_SECONDS = 0.1


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield the complete entries one at a time. Safe while another process is appending."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                entry = json.loads(line)
                entry["kind"], entry["data"]
            except (ValueError, KeyError, TypeError):
                if not file.read(1):
                    return
                raise InputError(
                    f"Line {number} of {path} is damaged. Restore the file from a backup, or delete "
                    "that line and all after it to go on from there."
                ) from None
            yield entry


class Journal:
    """A journal that is open for a run. It first hands back the stored entries in order, then appends new ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.length = 0
        self._stored = read_entries(path)
        self.upcoming: Entry | None = next(self._stored, None)
        self._descriptor: int | None = None
        self._synced_at = time.monotonic()

    def take(self) -> Entry:
        """Return the upcoming stored entry and move past it."""
        entry = self.upcoming
        assert entry is not None
        self.upcoming = next(self._stored, None)
        self.length += 1
        return entry

    def append(self, entry: Entry) -> Entry:
        """Store `entry` and return it as a resumed run will read it."""
        line = json.dumps(entry, allow_nan=False, separators=(",", ":"))
        if self._descriptor is None:
            self._descriptor = self._open_after_last_entry()
        unwritten = memoryview(f"{line}\n".encode())
        while unwritten:
            unwritten = unwritten[os.write(self._descriptor, unwritten) :]
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            os.fsync(self._descriptor)
            self._synced_at = time.monotonic()
        self.length += 1
        stored: Entry = json.loads(line)
        return stored

    def _open_after_last_entry(self) -> int:
        """Cut off a half-written last line, and open the file for appending."""
        with self.path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(file.readline()) for _ in range(self.length)))
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


FORMAT_VERSION = 3
RECORD, JOURNAL, SUMMARY = "run.json", "journal.jsonl", "summary.json"
MAX_JSON_BYTES = 100_000_000


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that reflectrl wrote, and refuse one from a newer release."""
    text = read_text(path, MAX_JSON_BYTES)
    try:
        content: dict[str, Any] = json.loads(text)
        newer = content.get("format", FORMAT_VERSION) > FORMAT_VERSION
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or was not written by reflectrl. Restore it from a backup.") from None
    if newer:
        raise InputError(f"{path} was written by a newer release. Upgrade reflectrl to open it.")
    return content


class StoredRun:
    """Read-only access to a run. It takes no lock, so it also works on a run in progress."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        if not (self.folder / RECORD).is_file():
            raise InputError(f"{self.folder} holds no run: {RECORD} is missing. Give the folder that --out named.")
        self.record = read_json(self.folder / RECORD)
        if not {"job", "settings"} <= self.record.keys():
            raise InputError(f"{self.folder / RECORD} is not a reflectrl run. Give the folder that --out named.")
        self.job: str = self.record["job"]
        self.settings: dict[str, Any] = self.record["settings"]

    @property
    def summary(self) -> dict[str, Any] | None:
        """The final summary, or None while the run is unfinished."""
        path = self.folder / SUMMARY
        return read_json(path) if path.exists() else None

    def entries(self, *kinds: str) -> Iterator[Entry]:
        """Yield the journal's entries of these kinds, or all if none is given. Each has `kind` and `data`."""
        return (entry for entry in read_entries(self.folder / JOURNAL) if not kinds or entry["kind"] in kinds)

    def data(self, kind: str) -> list[dict[str, Any]]:
        """Return the data of each entry of this kind."""
        return [entry["data"] for entry in self.entries(kind)]


LOCK = ".lock"
RECORDED_LIBRARIES = (
    "reflectrl", "gymnasium", "numpy", "scipy", "numba", "cmaes", "mujoco", "openai", "torch", "transformers",
    "llguidance", "peft", "minigrid", "stable-baselines3",
)  # fmt: skip


def fresh_folder(job: str) -> Path:
    """Create a new folder under ./runs, named by job and time."""
    stem = f"{job}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder and lock it against other processes. The system drops the lock when the process dies."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is working in {folder}. Wait for it, or stop it and resume.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def write_record(folder: Path, job: str, settings: dict[str, Any], outputs: Iterable[str]) -> None:
    """Write run.json into a locked folder, unless one of the run's `outputs` would overwrite a file there."""
    if (folder / RECORD).exists():
        raise InputError(
            f"{folder} already holds a run. Go on with `{command('resume', folder)}`, or choose another --out."
        )
    for name in (JOURNAL, SUMMARY, *outputs):
        if (folder / name).exists():
            raise InputError(f"The run would overwrite {folder / name}. Move it, or choose another --out.")
    record = {"format": FORMAT_VERSION, "job": job, "settings": settings, "versions": _library_versions()}
    write_json(folder / RECORD, record)


def update_record(folder: Path, **changes: Any) -> None:
    """Change keys of run.json, and mark it as being of this release's format."""
    write_json(folder / RECORD, read_json(folder / RECORD) | changes | {"format": FORMAT_VERSION})


def discard_unused(folder: Path) -> None:
    """Undo `write_record` after bad input, so that the corrected command can use the same folder."""
    (folder / JOURNAL).unlink(missing_ok=True)
    (folder / RECORD).unlink(missing_ok=True)
    with suppress(OSError):
        (folder / LOCK).unlink(missing_ok=True)
        folder.rmdir()


_cached_version = cache(version)  # a library that this process has imported does not change


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = _cached_version(library)
    return versions
