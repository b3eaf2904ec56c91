"""The page of one baseline run."""

from reflectrl.runs.blocks import Chart, Figures, Section, Series, show
from reflectrl.runs.stored import StoredRun


def sections(run: StoredRun) -> list[Section]:
    summary = run.summary or {}
    blocks = [entry["data"] for entry in run.entries("iteration")]
    figures = {"Held-out return": show(summary.get("heldout_return")), "Episodes": show(summary.get("episodes"))}
    curve = Series("training", [block["episodes"] for block in blocks], [block["reward"] for block in blocks])
    return [Section("Result", [Figures(figures), Chart("Training episodes", "episodes", "mean return", [curve])])]
