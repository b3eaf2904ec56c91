"""An FMU's files on disk, for as long as the process that loaded its binary lives."""

import atexit
import shutil
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

from filelock import BaseFileLock, FileLock

from reflectrl.tasks.fmu.archive import Model

PREFIX = "reflectrl-fmu-"


@cache
def unpacked(model: Model) -> Path:
    """A temporary folder. If an FMU crashes this process, the next one to unpack any removes it."""
    temporary = Path(tempfile.gettempdir())
    for other in temporary.glob(PREFIX + "[0-9a-f]" * 32):
        with suppress(OSError):  # in use, or another user's
            _remove(other, _locked(other))
    folder = temporary / f"{PREFIX}{uuid4().hex}"
    atexit.register(_remove, folder, _locked(folder))
    folder.mkdir(mode=0o700)
    with zipfile.ZipFile(model.path) as archive:
        archive.extractall(folder)
    return folder


def _locked(folder: Path) -> BaseFileLock:
    lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire(timeout=0)
    return lock


def _remove(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)
