"""A run folder as it lies on disk, finished or not."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError
from reflectrl.files import read_text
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
        """The journal's entries of these kinds (all, if none is given), each with `kind` and `data`."""
        return (entry for entry in read_entries(self.folder / JOURNAL) if not kinds or entry["kind"] in kinds)
