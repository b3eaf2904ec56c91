"""`reflectrl study`: plan the runs, do those that are missing, and write the tables."""

from contextlib import chdir
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, RunError
from reflectrl.base.files import read_toml, refresh_outputs
from reflectrl.jobs import Result
from reflectrl.models.costs import Estimate
from reflectrl.reports.html import render
from reflectrl.runs.credentials import refuse_keys_in_task_file
from reflectrl.runs.run import Callback, Event
from reflectrl.runs.settings import nearest
from reflectrl.runs.stored import RECORD, StoredRun, locked
from reflectrl.studies.dispatch import Dispatcher, SharedBudget
from reflectrl.studies.grid import StudySettings, read_grid
from reflectrl.studies.outcomes import CAP_REACHED, MANIFEST, Manifest, Outcome, read_outcomes
from reflectrl.studies.plan import RUNS, Plan, PlannedRun, make_plan
from reflectrl.studies.report import REPORT, study_page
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
    """Check the study file, carry out the runs that `out` lacks, and write the tables. See `reflectrl.api.study`."""
    file = Path(file).expanduser()
    folder = Path("runs", file.stem) if out is None else Path(out).expanduser()
    emit = callback or (lambda event: None)
    settings, plan, manifest = _prepare(file, keys, folder.absolute())
    _check_folder(folder, manifest)
    missing = [one for one in plan.runs if not one.is_finished(folder)]
    planned = {"episodes": sum(one.episodes for one in missing), "calls": sum(one.calls for one in missing)}
    estimate = Estimate.of(each for one in missing for each in one.workloads)
    emit(Event("plan", {"text": _announcement(plan, len(missing), settings, estimate, **planned), **planned}))
    summary: dict[str, Any] = {"study": manifest.name, "runs": len(manifest.runs)}
    if dry_run:
        summary |= {f"planned_{name}": count for name, count in planned.items()}
        return Result(
            folder,
            summary
            | ({"estimated_tokens": estimate.tokens, "estimated_cost": estimate.cost} if estimate.calls else {}),
        )

    with locked(folder):
        emit(Event("opened", {"folder": str(folder)}))
        try:
            manifest.save(folder)
            (folder / RUNS).mkdir(exist_ok=True)
            budget = _spent_so_far(settings, plan, folder)
            _run_missing(settings, plan, manifest, folder, budget, emit)
            outcomes = read_outcomes(folder, manifest)
            _write_results(folder, manifest, outcomes)
        except OSError as error:
            raise RunError(f"The system refused the study: {error}. Check disk space, then run it again.") from error
    statuses = [outcome.status for outcome in outcomes]
    summary |= {status: statuses.count(status) for status in ("finished", "failed", "unfinished")}
    summary |= {"model_calls": budget.calls, "tokens": budget.tokens, "cost": round(budget.cost, 9) or None}
    emit(Event("finished", summary))
    return Result(folder, summary)


def _prepare(file: Path, keys: dict[str, Any], out: Path) -> tuple[StudySettings, Plan, Manifest]:
    """Read and check the study file, and return its settings, its plan and the manifest of its runs."""
    table = read_toml(file) | {key: value for key, value in keys.items() if value is not None}
    try:
        settings, cells = read_grid(table)
        with chdir(file.parent):  # paths in the file are relative to it
            named = (cell.values.get(key) for cell in cells for key in ("task", "env"))
            for task in {each for each in named if isinstance(each, str)}:
                refuse_keys_in_task_file(task)
            plan = make_plan(settings, cells, out)
        labels = list({one.listing.label: None for one in plan.runs})
        if settings.reference not in (None, *labels):
            raise InputError(
                f"The reference '{settings.reference}' is no method here. {nearest(str(settings.reference), labels)}"
            )
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    listings = [one.listing for one in plan.runs]
    return settings, plan, Manifest(file.stem, settings.reference or labels[0], listings, plan.skipped)


def _check_folder(folder: Path, manifest: Manifest) -> None:
    """Refuse a folder whose files would be overwritten, and warn of earlier runs that the study no longer has."""
    if (folder / MANIFEST).exists():
        dropped = {run.folder for run in Manifest.load(folder).runs} - {run.folder for run in manifest.runs}
        if count := sum((folder / name).exists() for name in dropped):
            _log.warning(f"{count:,} runs in {folder} no longer match the study. They stay on disk, out of the tables.")
        return
    for name in (RESULTS, MARKDOWN, LATEX, REPORT, RECORD):
        if (folder / name).exists():
            raise InputError(f"{folder / name} does not belong to a study. Move it, or choose another --out.")


def _announcement(
    plan: Plan, missing: int, settings: StudySettings, estimate: Estimate, episodes: int, calls: int
) -> str:
    """Return the text that says, before anything starts, the most that the missing runs will spend."""
    total = len(plan.runs)
    runs = f"{total:,} runs" if missing == total else f"{missing:,} runs left of {total:,}"
    models = ", ".join(sorted({one.listing.model for one in plan.runs} - {"none"}))
    played = f"{episodes:,} episodes, held-out ones aside, and " if episodes else ""
    spending = f"{runs}: at most {played}{calls:,} model calls"
    lines = [spending + (f" ({models}), retries aside." if calls else ".")]
    lines += [str(estimate)] if estimate.calls else []
    limits = settings.model_dump(include={"max_calls", "max_tokens", "max_cost", "calls_per_minute"}, exclude_none=True)
    if limits:
        lines.append(f"Shared by all runs: {', '.join(f'{name} = {value:,.10g}' for name, value in limits.items())}.")
    return "\n".join(lines + plan.skipped)


def _spent_so_far(settings: StudySettings, plan: Plan, folder: Path) -> SharedBudget:
    """Return the shared budget, charged with the calls that the study's runs have already made."""
    budget = SharedBudget(settings)
    for planned in plan.runs:
        if planned.calls and (folder / planned.listing.folder / RECORD).exists():
            for entry in StoredRun(folder / planned.listing.folder).entries("call"):
                budget.charge(entry["data"], planned.settings, calls=1)
    return budget


def _run_missing(
    settings: StudySettings, plan: Plan, manifest: Manifest, folder: Path, budget: SharedBudget, emit: Callback
) -> None:
    """Carry out the runs that are not finished, and note in the manifest what stopped any of them."""
    # Seed by seed, so that a study that is cut short still compares every method.
    by_seed = sorted(plan.chains, key=lambda chain: settings.seeds.index(chain[0].listing.seed))
    chains = [left for chain in by_seed if (left := [one for one in chain if not one.is_finished(folder)])]
    ended = len(manifest.runs) - sum(map(len, chains))

    def observe(planned: PlannedRun | None, error: str | None) -> None:
        nonlocal ended
        ended += planned is not None
        if planned and error:
            run = planned.listing
            manifest.errors[run.folder] = error
            if not error.startswith(CAP_REACHED):
                _log.warning(f"{run.label} on {run.task}, seed {run.seed}, failed: {error}")
                manifest.save(folder)
        figures = {"model_calls": budget.calls or None, "stopped": len(manifest.errors) or None}
        emit(Event("progress", {"stage": "runs", "done": ended, "total": len(manifest.runs), "figures": figures}))

    if chains:
        Dispatcher(settings, folder, budget).run(chains, observe)
    manifest.save(folder)
    if budget.refusal() in manifest.errors.values():
        _log.warning(budget.refusal())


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
