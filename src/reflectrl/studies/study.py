"""`reflectrl study`: plan the runs, do those that are missing, and write the tables."""

from contextlib import chdir
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, RunError
from reflectrl.base.files import read_toml, refresh_outputs
from reflectrl.jobs import Result
from reflectrl.reports.html import render
from reflectrl.runs.credentials import refuse_keys_in_task_file
from reflectrl.runs.run import Callback, Event
from reflectrl.runs.settings import nearest
from reflectrl.runs.stored import RECORD, StoredRun, locked
from reflectrl.studies.allowance import CAP_REACHED, Allowance
from reflectrl.studies.dispatch import Dispatcher
from reflectrl.studies.grid import StudySettings, read_grid
from reflectrl.studies.outcomes import MANIFEST, Manifest, Outcome, read_outcomes
from reflectrl.studies.plan import RUNS, Assignment, Plan, make_plan
from reflectrl.studies.report import REPORT
from reflectrl.studies.study_page import study_page
from reflectrl.studies.tables import to_csv, to_latex, to_markdown

RESULTS, MARKDOWN, LATEX = "results.csv", "tables.md", "tables.tex"
_log = getLogger(__name__)


def study(
    file: str | Path,
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    callback: Callback | None = None,
    **keys: Any,
) -> Result:
    """Run a study file, or go on with it if `out` holds some of its runs. `keys` replace those of the file.

    A failed run raises nothing: the summary counts the runs that are `finished`, `failed` and `unfinished`.
    """
    file = Path(file).expanduser()
    folder = Path("runs", file.stem) if out is None else Path(out).expanduser()
    tell = callback or (lambda event: None)
    settings, plan, manifest = _prepare(file, keys, folder.absolute())
    _check_folder(folder, manifest)
    missing = [one for one in plan.assignments if not one.is_finished(folder)]
    planned = {"episodes": sum(one.episodes for one in missing), "calls": sum(one.calls for one in missing)}
    tell(Event("plan", {"text": _announcement(plan, len(missing), settings, **planned), **planned}))
    summary: dict[str, Any] = {"study": manifest.name, "runs": len(manifest.runs)}
    if dry_run:
        return Result(folder, summary | {f"planned_{name}": count for name, count in planned.items()})

    with locked(folder):
        tell(Event("opened", {"folder": str(folder)}))
        try:
            manifest.save(folder)
            (folder / RUNS).mkdir(exist_ok=True)
            allowance = _spent_so_far(settings, plan, folder)
            _run_missing(settings, plan, manifest, folder, allowance, tell)
            outcomes = read_outcomes(folder, manifest)
            _write_results(folder, manifest, outcomes)
        except OSError as error:
            raise RunError(f"The system refused the study: {error}. Check disk space, then run it again.") from error
    statuses = [outcome.status for outcome in outcomes]
    summary |= {status: statuses.count(status) for status in ("finished", "failed", "unfinished")}
    summary |= {"model_calls": allowance.calls, "tokens": allowance.tokens, "cost": round(allowance.cost, 9) or None}
    tell(Event("finished", summary))
    return Result(folder, summary)


def _prepare(file: Path, keys: dict[str, Any], out: Path) -> tuple[StudySettings, Plan, Manifest]:
    table = read_toml(file) | {key: value for key, value in keys.items() if value is not None}
    try:
        settings, cells = read_grid(table)
        with chdir(file.parent):  # paths in the file are relative to it
            for task in {cell.values["task"] for cell in cells if isinstance(cell.values["task"], str)}:
                refuse_keys_in_task_file(task)
            plan = make_plan(settings, cells, out)
        labels = list({one.listing.label: None for one in plan.assignments})
        if settings.reference not in (None, *labels):
            raise InputError(
                f"The reference '{settings.reference}' is no method here. {nearest(str(settings.reference), labels)}"
            )
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    listings = [one.listing for one in plan.assignments]
    return settings, plan, Manifest(file.stem, settings.reference or labels[0], listings, plan.skipped)


def _check_folder(folder: Path, manifest: Manifest) -> None:
    if (folder / MANIFEST).exists():
        dropped = {run.folder for run in Manifest.load(folder).runs} - {run.folder for run in manifest.runs}
        if count := sum((folder / name).exists() for name in dropped):
            _log.warning(f"{count:,} runs in {folder} no longer match the study. They stay on disk, out of the tables.")
        return
    for name in (RESULTS, MARKDOWN, LATEX, REPORT, RECORD):
        if (folder / name).exists():
            raise InputError(f"{folder / name} does not belong to a study. Move it, or choose another --out.")


def _announcement(plan: Plan, missing: int, settings: StudySettings, episodes: int, calls: int) -> str:
    total = len(plan.assignments)
    runs = f"{total:,} runs" if missing == total else f"{missing:,} runs left of {total:,}"
    models = ", ".join(sorted({one.listing.model for one in plan.assignments} - {"none"}))
    spending = f"{runs}: at most {episodes:,} episodes, held-out ones aside, and {calls:,} model calls"
    lines = [spending + (f" ({models}), retries aside." if calls else ".")]
    limits = settings.model_dump(include={"max_calls", "max_tokens", "max_cost", "calls_per_minute"}, exclude_none=True)
    if limits:
        lines.append(f"Shared by all runs: {', '.join(f'{name} = {value:,.10g}' for name, value in limits.items())}.")
    return "\n".join(lines + plan.skipped)


def _spent_so_far(settings: StudySettings, plan: Plan, folder: Path) -> Allowance:
    allowance = Allowance(settings)
    for assignment in plan.assignments:
        if assignment.calls and (folder / assignment.listing.folder / RECORD).exists():
            for entry in StoredRun(folder / assignment.listing.folder).entries("call"):
                allowance.charge(entry["data"], assignment.settings, calls=1)
    return allowance


def _run_missing(
    settings: StudySettings, plan: Plan, manifest: Manifest, folder: Path, allowance: Allowance, tell: Callback
) -> None:
    # Seed by seed, so that a study that is cut short still compares every method.
    by_seed = sorted(plan.chains, key=lambda chain: settings.seeds.index(chain[0].listing.seed))
    chains = [left for chain in by_seed if (left := [one for one in chain if not one.is_finished(folder)])]
    ended = len(manifest.runs) - sum(map(len, chains))

    def observe(assignment: Assignment | None, error: str | None) -> None:
        nonlocal ended
        ended += assignment is not None
        if assignment and error:
            run = assignment.listing
            manifest.errors[run.folder] = error
            if not error.startswith(CAP_REACHED):
                _log.warning(f"{run.label} on {run.task}, seed {run.seed}, failed: {error}")
                manifest.save(folder)
        figures = {"model_calls": allowance.calls or None, "stopped": len(manifest.errors) or None}
        tell(Event("progress", {"stage": "runs", "done": ended, "total": len(manifest.runs), "figures": figures}))

    if chains:
        Dispatcher(settings, folder, allowance).run(chains, observe)
    manifest.save(folder)
    if allowance.refusal() in manifest.errors.values():
        _log.warning(allowance.refusal())


def _write_results(folder: Path, manifest: Manifest, outcomes: list[Outcome]) -> None:
    page = study_page(manifest, outcomes)
    refresh_outputs(
        {
            folder / RESULTS: to_csv([one.row() for one in outcomes if one.listing.job != "salience"]),
            folder / MARKDOWN: to_markdown(page.sections),
            folder / LATEX: to_latex(page.sections),
            folder / REPORT: render(page),
        }
    )
