"""`reflectrl report`: one HTML file for a run, a controller file, several of those, or a study.

It is here, and not in `reports`, because it is the only call that needs both their pages and a study's.
"""

from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError
from reflectrl.base.files import refresh_outputs
from reflectrl.evaluation.loading import is_controller_file
from reflectrl.reports.html import Page, render
from reflectrl.reports.run_page import comparison_page, controller_page, run_page
from reflectrl.runs.stored import StoredRun
from reflectrl.studies.outcomes import MANIFEST, Manifest, read_outcomes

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
    from reflectrl.studies.study_page import study_page  # SciPy's statistics are slow to import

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
