"""The page of one run, or of several side by side."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError, command
from reflectrl.jobs import JOBS
from reflectrl.runs.blocks import Block, Fold, Section, Table
from reflectrl.runs.stored import StoredRun
from reflectrl.studies.page.render import Page


def run_page(run: StoredRun) -> Page:
    known = run.settings | (run.summary or {})
    facts = {name: str(known[name]) for name in ("method", "model", "seed") if known.get(name) is not None}
    title = Path(str(known.get("task") or known.get("data") or run.folder.resolve())).name
    unfinished = f"This run is unfinished. If it has stopped, go on with: {command('resume', run.folder)}"
    return Page(run.job, title, facts, _sections(run), "" if run.summary else unfinished)


def comparison_page(runs: Sequence[StoredRun]) -> Page:
    summaries = [run.summary or {"stop_reason": "unfinished"} for run in runs]
    names = {
        name: None for summary in summaries for name, value in summary.items() if isinstance(value, str | int | float)
    }
    heldout_first = sorted(names, key=lambda name: not name.startswith("heldout"))
    rows = [[name.replace("_", " "), *(summary.get(name) for summary in summaries)] for name in heldout_first]
    sections = [Section("Side by side", [Table(["", *(str(run.folder) for run in runs)], rows)])]
    sections += [Section(str(run.folder), [Fold(one.title, one.blocks) for one in _sections(run)]) for run in runs]
    return Page("comparison", f"{len(runs)} runs", {}, sections)


def _record(record: dict[str, Any]) -> list[Block]:
    given = {name: value for name, value in record["settings"].items() if value not in (None, [], {})}
    rows = [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in given.items()]
    return [
        Fold("Settings", [Table(["setting", "value"], rows)]),
        Fold("Library versions", [Table(["library", "version"], list(record.get("versions", {}).items()))]),
    ]


def _sections(run: StoredRun) -> list[Section]:
    if run.job not in JOBS:
        raise InputError(f"{run.folder} holds a '{run.job}' run, which this release does not know. Upgrade reflectrl.")
    own: list[Section] = JOBS[run.job].load("sections", "sections")(run)
    return [*own, *_spending(run), Section("Record", _record(run.record))]


def _spending(run: StoredRun) -> list[Section]:
    by_role: dict[str, list[float]] = defaultdict(lambda: [0] * 4)
    for entry in run.entries("call"):
        call = entry["data"]
        spent = (1, call["prompt_tokens"], call["completion_tokens"], call.get("cost") or 0)
        for role in (call["role"], "total"):
            by_role[role] = [so_far + more for so_far, more in zip(by_role[role], spent, strict=True)]
    if not by_role:
        return []
    priced = any(run.settings.get(price) is not None for price in ("prompt_price", "completion_price"))
    roles = sorted(by_role, key=lambda role: role == "total")
    rows: list[list[Any]] = [[role, *by_role[role][:3], by_role[role][3] if priced else None] for role in roles]
    caption = "Cost is at the prices given." if priced else "For the cost, give --prompt-price and --completion-price."
    return [
        Section(
            "Tokens and cost", [Table(["role", "calls", "prompt tokens", "completion tokens", "cost"], rows, caption)]
        )
    ]
