"""A run in progress, and the events that it sends to a callback.

A run is resumed by executing the job again from its start, while the journal supplies the results of finished work.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from reflectrl.base.errors import InputError
from reflectrl.runs.stored import JOURNAL, Entry, Journal

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """What a `callback` receives: each entry of the run's journal, and news that is not stored, such as progress.

    Attributes:
        kind: The kind of event. A run begins with `opened` and ends with `finished`. In between come `plan`,
            `progress`, and the kinds of the journal, such as `call` and `iteration`.
        data: The event's fields. For `finished`, they are the summary.
        replayed: Whether a resumed run read the event back from its journal.

    Examples:
        >>> events = []
        >>> _ = reflectrl.search("Nim", model="none", episodes=20, heldout_episodes=5, callback=events.append)
        >>> events[0].kind, events[-1].kind
        ('opened', 'finished')
    """

    kind: str
    data: dict[str, Any]
    replayed: bool = False


Callback = Callable[[Event], None]


def derive_seed(*parts: object) -> int:
    """Return a 31-bit seed that depends only on `parts`, such as (run seed, "critic", call number)."""
    return int(fingerprint(parts), 16) % 2**31


def fingerprint(request: object) -> str:
    """Return a short, stable hash of a JSON value."""
    return hashlib.blake2b(json.dumps(request).encode(), digest_size=8).hexdigest()


class Run:
    """A job's handle on its folder, journal and callback.

    Whatever is costly or not repeatable goes through `recall`, so that a resumed run does not do it again.
    """

    def __init__(self, folder: Path, callback: Callback | None = None) -> None:
        self.folder = folder
        self.journal = Journal(folder / JOURNAL)
        self.closing = ExitStack()  # clean-up that runs when the job ends, finished or not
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
        """The working time so far, summed over all resumptions."""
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
        """Yield the journal's entries up to number `count` without replaying the work that wrote them."""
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
        """Send an event to the callback without storing it. Unlike `record`, this is allowed inside `compute`."""
        if self._callback:
            self._callback(Event(kind, data, self.replaying))

    def out_of_time(self, limit: float | None) -> bool:
        """Return whether the run has worked for `limit` seconds.

        This is the only decision that may read the clock. It is journalled, so a resumed run stops at the same place.
        """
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
        """Return the next stored entry, after checking that it is the step that the job now asks for."""
        entry = self.journal.take()
        if (entry["kind"], entry.get("key")) != (kind, key):
            raise InputError(
                f"The run no longer follows line {self.journal.length} of {self.journal.path}: its task, data, "
                "prompts or libraries have changed since it started. Restore them (run.json lists the "
                "versions) and resume again. Nothing was overwritten."
            )
        self._started = time.monotonic() - entry["seconds"]
        return entry
