"""Run folders on disk: reading one, finished or not, and creating and locking one.

Only one process works in a folder at a time, and a new run never overwrites files that are already there.
"""

import json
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
from reflectrl.runs.journal import Entry, read_entries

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
