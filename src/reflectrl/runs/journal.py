"""The journal of a run: an append-only file with one JSON entry on each line.

A half-written last line, as a crash leaves, is ignored and then overwritten. Damage anywhere else is an error.
"""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError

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
