"""A run in progress. Resuming is running again while the journal answers for the work already done."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from reflectrl.base.errors import InputError
from reflectrl.runs.journal import Entry, Journal
from reflectrl.runs.stored import JOURNAL

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """What a callback receives: every journal entry, and passing news such as `progress`."""

    kind: str
    data: dict[str, Any]
    replayed: bool = False  # read back from the journal by a resumed run


Callback = Callable[[Event], None]


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on nothing but `parts`, such as (run seed, "critic", call number)."""
    return int(fingerprint(parts), 16) % 2**31


def fingerprint(request: object) -> str:
    return hashlib.blake2b(json.dumps(request).encode(), digest_size=8).hexdigest()


class Run:
    """A job's only way to spend: whatever is costly or not repeatable goes through `recall`."""

    def __init__(self, folder: Path, callback: Callback | None = None) -> None:
        self.folder = folder
        self.journal = Journal(folder / JOURNAL)
        self.closing = ExitStack()  # what must be told that the run has ended
        self._callback = callback
        self._started = time.monotonic()
        self._clock_checks = 0
        self.last_replayed: int | None = None  # the line that gave the latest entry, unless that was computed

    @property
    def replaying(self) -> bool:
        """Whether the next `recall` will be answered by the journal."""
        return self.journal.upcoming is not None

    @property
    def seconds(self) -> float:
        """Working time so far, summed over all resumptions."""
        return time.monotonic() - self._started

    def recall(self, kind: str, request: object, compute: Callable[[], T]) -> T:
        """Return the stored result of this step, or compute it and store it first.

        `request` is any JSON value that identifies the step; only its hash is kept. `compute` returns a JSON
        object without NaN, and must not itself write to the journal.
        """
        key = fingerprint(request)
        replayed = self.replaying
        self.last_replayed = self.journal.length + 1 if replayed else None
        if replayed:
            entry = self._take(kind, key)
        else:
            data = compute()
            entry = self.journal.append({"kind": kind, "key": key, "seconds": round(self.seconds, 3), "data": data})
        if self._callback:
            self._callback(Event(kind, entry["data"], replayed))
        return cast(T, entry["data"])

    def pass_over(self, count: int) -> Iterator[Entry]:
        """Hand out the journal's first entries as history, where `recall` would have to ask for each again."""
        while self.journal.length < count:
            if not self.replaying:
                raise InputError(f"{self.journal.path} has lost lines that the run needs. Restore it from a backup.")
            self.last_replayed = self.journal.length + 1
            entry = self.journal.take()
            self._started = time.monotonic() - entry["seconds"]
            yield entry

    def record(self, kind: str, /, **data: Any) -> None:
        """Store a fact for reports and callbacks."""
        self.recall(kind, None, lambda: data)

    def progress(self, stage: str, done: float, total: float | None, /, **figures: float | str | None) -> None:
        """Tell the display how far a stage has come."""
        self.emit("progress", stage=stage, done=done, total=total, figures=figures)

    def emit(self, kind: str, /, **data: Any) -> None:
        """Tell the callback only. Allowed anywhere, since nothing is stored."""
        if self._callback:
            self._callback(Event(kind, data, self.replaying))

    def out_of_time(self, limit: float | None) -> bool:
        """The only decision that may read the clock. It is journalled, so a resumed run repeats it."""
        self._clock_checks += 1
        upcoming = self.journal.upcoming
        if upcoming is not None:
            late = upcoming["kind"] == "out_of_time" and upcoming["data"]["check"] == self._clock_checks
        else:
            late = limit is not None and self.seconds >= limit
        if late:
            self.record("out_of_time", check=self._clock_checks)
        return bool(late)

    def _take(self, kind: str, key: str) -> Entry:
        entry = self.journal.take()
        if (entry["kind"], entry.get("key")) != (kind, key):
            raise InputError(
                f"The run no longer follows line {self.journal.length} of {self.journal.path}: its task, data, "
                "prompts or libraries have changed since it started. Restore them (run.json lists the "
                "versions) and resume again. Nothing was overwritten."
            )
        self._started = time.monotonic() - entry["seconds"]
        return entry
