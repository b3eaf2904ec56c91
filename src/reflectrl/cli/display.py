"""Progress and notices, which go to stderr so that stdout holds only the result."""

import logging
import re
import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from reflectrl.runs.run import Event

LOG_LINE_SECONDS = 5
MAX_LISTED_VALUES = 24
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Return the text without control characters, with which a reply or a file could steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)


def say(text: str) -> None:
    """Print a line on stderr, above any progress bars."""
    _console.print(printable(text))


class NoticeHandler(logging.Handler):
    """Prints the library's log records as notes, except those that the summary will show."""

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "in_summary"):
            say(f"Note: {record.getMessage()}")


class ProgressDisplay:
    """A callback that draws a bar for each stage on a terminal. Elsewhere it prints a line every few seconds."""

    def __init__(self) -> None:
        self.folder: str | None = None
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=_console,
            disable=not _console.is_terminal,
            refresh_per_second=4,
        )
        self._stages: dict[str, TaskID] = {}
        self._logged_at = 0.0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if _console.is_terminal:
            self._bars.stop()

    def __call__(self, event: Event) -> None:
        if event.kind == "opened":
            self.folder = event.data["folder"]
        elif event.kind == "plan":
            say(event.data["text"])
        elif event.kind == "progress":
            self._show(**event.data)

    def _show(self, stage: str, done: float, total: float | None, figures: dict[str, Any]) -> None:
        count = f"{done:,.0f}" if total is None else f"{done:,.0f}/{total:,.0f}"
        shown = [
            f"{key.replace('_', ' ')} {format_value(value)}" for key, value in figures.items() if value is not None
        ]
        status = printable("  ".join([count, *shown]))
        is_new = stage not in self._stages
        if is_new:
            self._stages[stage] = self._bars.add_task(printable(stage), status=status, total=total)
        self._bars.update(self._stages[stage], completed=done, total=total, status=status)
        if not _console.is_terminal and (is_new or time.monotonic() - self._logged_at > LOG_LINE_SECONDS):
            self._logged_at = time.monotonic()
            say(f"{stage}: {status}")


def format_value(value: Any) -> str:
    """Format a JSON value for one line of the terminal."""
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]" if len(value) <= MAX_LISTED_VALUES else f"{len(value)} values"
    return str(value)
