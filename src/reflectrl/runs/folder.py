"""Claiming a run folder: one process at a time, and never on top of somebody's files."""

import platform
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reflectrl.errors import InputError, command
from reflectrl.files import write_json
from reflectrl.runs.stored import FORMAT_VERSION, JOURNAL, RECORD, SUMMARY, read_json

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
    """Create the folder and hold it. The system drops the lock when the process dies."""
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
    """Mark a locked folder as this run's, unless the run would overwrite something in it."""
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
    write_json(folder / RECORD, read_json(folder / RECORD) | changes | {"format": FORMAT_VERSION})


def discard_unused(folder: Path) -> None:
    """Undo `write_record` after bad input, so that the corrected command can use the same folder."""
    (folder / JOURNAL).unlink(missing_ok=True)
    (folder / RECORD).unlink(missing_ok=True)
    with suppress(OSError):
        (folder / LOCK).unlink(missing_ok=True)
        folder.rmdir()


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
