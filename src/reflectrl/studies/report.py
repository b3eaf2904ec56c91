"""`reflectrl report`: one HTML file for a study, finished or not, or for runs and controller files.

A study's page is laid out here. The pages of the others come from `reports`, which knows nothing of studies.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.base.files import refresh_outputs
from reflectrl.evaluation.loading import is_controller_file
from reflectrl.reports.html import Page, render
from reflectrl.reports.run_page import comparison_page, controller_page, run_page
from reflectrl.runs.blocks import Block, Chart, Columns, Fold, Paragraph, Section, Series, Table
from reflectrl.runs.stored import StoredRun
from reflectrl.studies import tables
from reflectrl.studies.outcomes import MANIFEST, Manifest, Outcome, read_outcomes
from reflectrl.studies.tables import Results

CURVE_POINTS = 200


def study_page(manifest: Manifest, outcomes: Sequence[Outcome]) -> Page:
    """Return the page. Runs that failed or are unfinished are listed, and left out of the figures."""
    results = Results([outcome for outcome in outcomes if outcome.listing.job != "salience"])
    missing = [outcome for outcome in outcomes if outcome.status != "finished"]
    tests = [table for name in results.scores for table in tables.significance(results, manifest.reference, name)]
    sections: dict[str, Sequence[Block]] = {
        "Result": [
            *(tables.mean_table(results, name) for name in results.scores),
            *tables.safety_tables(results),
            *map(Paragraph, manifest.skipped),
        ],
        "Missing runs": _missing_runs(missing),
        "Learning curves": _learning_curves(results),
        results.kind.measures_title: _other_measures(results, manifest.reference),
        "Episodes to threshold": tables.threshold_table(results),
        "Significance": tests,
        "Interquartile means": tables.interquartile_means(results),
        "Salience": tables.salience_blocks(outcomes),
    }
    facts = {"tasks": len(results.tasks), "methods": len(results.labels), "seeds": results.seeds}
    warning = f"{len(missing):,} of {len(outcomes):,} runs failed or are unfinished, and are left out of the figures."
    return Page(
        "study",
        manifest.name,
        {name: str(count) for name, count in facts.items()},
        [Section(title, blocks) for title, blocks in sections.items() if blocks],
        warning if missing else "",
    )


def _missing_runs(outcomes: Sequence[Outcome]) -> list[Block]:
    rows = [[one.listing.folder, one.listing.label, one.status, one.error] for one in outcomes]
    caption = "Running the study again, with the same folder, tries these again."
    return [Table(["run", "method", "status", "cause"], rows, caption)] if rows else []


def _other_measures(results: Results, reference: str) -> list[Block]:
    if results.minimises:
        return [tables.mean_table(results, "final_value")]
    blocks: list[Block] = [tables.all_measures(results)]
    if any(results.values(*cell, "mean_reward") for cell in results.runs):
        as_published = [tables.mean_table(results, name) for name in ("mean_reward", "best_reward")]
        blocks.append(
            Fold("In the papers' layout", [*as_published, *tables.significance(results, reference, "mean_reward")])
        )
    return blocks


def _learning_curves(results: Results) -> list[Block]:
    kind, charts = results.kind, []
    axes = {axis: None for runs in results.runs.values() for run in runs for axis, own in run.curves.items() if own}
    for task, axis in product(results.tasks, axes):
        curves = {
            label: [np.array(run.curves[axis]) for run in results.runs[task, label] if run.curves[axis]]
            for label in results.labels
        }
        end = max((curve[-1, 0] for group in curves.values() for curve in group), default=0)
        series = [_mean_curve(label, group, end, kind.scores_success) for label, group in curves.items()]
        charts.append(Chart(task, axis, kind.curve_name, series))
    words = "Lines are means over seeds, and bands one standard error. A run that stopped early keeps its last value."
    rows = [Columns(charts[start : start + 2]) for start in range(0, len(charts), 2)]
    return [Paragraph(f"{words} {kind.curve_note}".strip()), *rows] if rows else []


def _mean_curve(label: str, curves: list[np.ndarray], end: float, is_sampled: bool) -> Series:
    """Return the mean of the runs' curves up to `end`, with a band of one standard error.

    A sampled score changes between its points, so they are joined. A best so far stays level until the next one.
    """
    if not curves:
        return Series(label, [], [])
    grid = np.unique(np.linspace(max(curve[0, 0] for curve in curves), end, CURVE_POINTS).round())
    if is_sampled:
        heights = np.array([np.interp(grid, *curve.T) for curve in curves])
    else:
        heights = np.array([curve[np.searchsorted(curve[:, 0], grid, side="right") - 1, 1] for curve in curves])
    mean, band = heights.mean(axis=0), None
    if len(curves) > 1:
        error = heights.std(axis=0, ddof=1) / np.sqrt(len(curves))
        band = (mean - error).tolist(), (mean + error).tolist()
    return Series(label, grid.tolist(), mean.tolist(), "line" if is_sampled else "steps", band)


REPORT = "report.html"
_SIGNATURE = b'<meta name="generator" content="reflectrl'


def report(*folders: str | Path, out: str | Path | None = None, **plant: Any) -> Path:
    """Write the page of what the paths hold, and return its path. See `reflectrl.api.report`."""
    paths = [Path(folder).expanduser() for folder in folders]
    if not paths:
        raise InputError("There is nothing to report on. Give the folder of a run or a study.")
    target = Path(out).expanduser() if out else (paths[0] if len(paths) == 1 and paths[0].is_dir() else Path()) / REPORT
    if target.is_dir():
        target /= REPORT
    _refuse_to_overwrite(target)
    refresh_outputs({target: render(_page(paths, plant))})
    return target


def _page(paths: list[Path], plant: dict[str, Any]) -> Page:
    """Return the kind of page that the paths call for."""
    if not any((path / MANIFEST).exists() for path in paths):
        if len(paths) > 1:
            return comparison_page(paths, plant)
        return (
            controller_page(paths[0], plant) if is_controller_file(paths[0]) else run_page(StoredRun(paths[0]), plant)
        )
    if len(paths) > 1 or plant:
        raise InputError("A study has a page of its own. Give its folder alone.")
    manifest = Manifest.load(paths[0])
    return study_page(manifest, read_outcomes(paths[0], manifest))


def _refuse_to_overwrite(target: Path) -> None:
    """Raise `InputError` if the target exists and is not an earlier report."""
    try:
        if not target.exists():
            return
        if target.is_file():
            with target.open("rb") as file:
                if not (start := file.read(300)) or _SIGNATURE in start:
                    return
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose another --out.") from None
    raise InputError(f"{target} exists and is not a reflectrl report. Move it, or choose another --out.")
