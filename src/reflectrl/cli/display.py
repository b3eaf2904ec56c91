"""What a person sees: progress and notices on stderr, the summary on stdout."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, Self

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from reflectrl.base.errors import command
from reflectrl.evaluation import wording
from reflectrl.jobs import Result
from reflectrl.runs.blocks import show
from reflectrl.runs.run import Callback, Event

LOG_LINE_SECONDS = 5
MAX_LISTED_VALUES = 24
SENTENCES = {
    "violations": wording.violations,
    "failures": wording.failures,
    "sample": wording.sample,
    "start": wording.reference,
    "doing_nothing": wording.reference,
}
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Drop control characters, with which a reply or a file could steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)


def say(text: str) -> None:
    _console.print(printable(text))


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "in_summary"):
            say(f"Note: {record.getMessage()}")


class ProgressDisplay:
    """A callback that draws a bar per stage on a terminal, and writes a line now and then to a log."""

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
        shown = [f"{key.replace('_', ' ')} {_text(value)}" for key, value in figures.items() if value is not None]
        status = printable("  ".join([count, *shown]))
        is_new = stage not in self._stages
        if is_new:
            self._stages[stage] = self._bars.add_task(printable(stage), status=status, total=total)
        self._bars.update(self._stages[stage], completed=done, total=total, status=status)
        if not _console.is_terminal and (is_new or time.monotonic() - self._logged_at > LOG_LINE_SECONDS):
            self._logged_at = time.monotonic()
            say(f"{stage}: {status}")


def run_and_print(job: Callable[[Callback], Result], as_json: bool) -> None:
    """Run a job under the progress display and print its summary."""
    display = ProgressDisplay()
    try:
        # Whatever the user's environment prints must not land in the JSON.
        with redirect_stdout(sys.stderr), display:
            result = job(display)
    except KeyboardInterrupt:
        say(f"Interrupted. Go on with `{command('resume', display.folder)}`." if display.folder else "Interrupted.")
        raise typer.Exit(130) from None
    print_result(result.summary, as_json)
    if not as_json:
        print(f"\nSaved in {result.folder}. See what happened: {command('report', result.folder)}")
    if result.summary.get("heldout_failure"):
        raise typer.Exit(1)


def print_result(summary: dict[str, Any], as_json: bool) -> None:
    """A summary that opens with its warnings, and closes with its program."""
    warnings = summary.get("warnings") or []
    if as_json:
        for warning in warnings:
            say(f"Note: {warning}")
        print_summary(summary, as_json)
        return
    if warnings:
        print(printable("\n".join(warnings)), end="\n\n")
    program = summary.get("program")
    repeated = {"warnings", "heldout_failure", *(("program", "params", "constants") if program else ())}
    print_summary({key: _in_words(key, value) for key, value in summary.items() if key not in repeated}, as_json)
    if program:
        print(f"\n{printable(program).rstrip()}")


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary))
        return
    shown = {key.replace("_", " "): _text(value) for key, value in summary.items() if value not in (None, {}, [])}
    width = max(map(len, shown))
    for label, value in shown.items():
        print(printable(f"{label:<{width}}  {value}"))


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    lines = [[printable(show(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _in_words(key: str, value: Any) -> Any:
    if key == "params" and len(value) <= MAX_LISTED_VALUES:
        return json.dumps(value)  # every digit: rounded, it would be another policy than the one scored
    if not isinstance(value, dict):
        return value
    if key.endswith("by_scenario"):
        return ", ".join(f"{name} {_text(mean)}" for name, mean in value.items())
    describe = next((words for ending, words in SENTENCES.items() if key.endswith(ending)), None)
    return describe(value) if describe else value


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]" if len(value) <= MAX_LISTED_VALUES else f"{len(value)} values"
    return str(value)
