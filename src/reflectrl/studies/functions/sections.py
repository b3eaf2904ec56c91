"""The page of one run on a test function."""

from reflectrl.runs.blocks import Chart, Figures, Section, Series, show
from reflectrl.runs.stored import StoredRun


def sections(run: StoredRun) -> list[Section]:
    steps = [entry["data"] for entry in run.entries("step")]
    numbers, values, best = ([step[key] for step in steps] for key in ("step", "value", "best"))
    figures = {"Best value": show(min(best, default=None)), "Steps": show(len(steps))}
    series = [Series("value", numbers, values, "points"), Series("best so far", numbers, best, "steps")]
    return [Section("Result", [Figures(figures), Chart("Lower is better", "step", "value", series)])]
