"""A study's tables, for the page and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median, stdev
from typing import Any

import numpy as np

from reflectrl.base.csv_tables import inert
from reflectrl.base.statistics import holm, interquartile_mean, welch
from reflectrl.evaluation.ranking import Rank, rank
from reflectrl.reports.html import numeric_columns
from reflectrl.runs.blocks import MISSING, Block, Chart, Fold, Section, Series, Table, show, show_alike
from reflectrl.studies.outcomes import FAILURE_RATE, Outcome

# Tables as CSV, Markdown and LaTeX. In each, text stays text.

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # after \\ they would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", MISSING: "--"}
)


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows for column in row}))
    writer.writeheader()
    writer.writerows({column: inert(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def to_markdown(sections: Sequence[Section]) -> str:
    def escaped(cell: Any) -> str:
        return re.sub(r"[\\`*_|&$~]|<(?! )|\](?=[(:])", r"\\\g<0>", _one_line(cell))

    lines = []
    for section in sections:
        tables = list(_tables(section.blocks))
        lines += [f"## {section.title}", ""] if tables else []
        for table in tables:
            numeric = numeric_columns(table)
            rule = ["--:" if place in numeric else "---" for place in range(len(table.header))]
            lines += [escaped(table.caption), ""]
            lines += [f"| {' | '.join(map(escaped, row))} |" for row in (table.header, rule, *table.rows)] + [""]
    return "\n".join(lines)


def to_latex(sections: Sequence[Section]) -> str:
    def escaped(cell: Any) -> str:
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", _one_line(cell).translate(_LATEX))

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in _tables([block for section in sections for block in section.blocks]):
        numeric = numeric_columns(table)
        columns = "".join("r" if place in numeric else "l" for place in range(len(table.header)))
        header, *rows = [" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows)]
        lines += ["", r"\begin{table}", r"\centering\small", rf"\caption{{{escaped(table.caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _tables(blocks: Sequence[Block]) -> Iterator[Table]:
    for block in blocks:
        if isinstance(block, Table):
            yield block
        elif isinstance(block, Fold):
            yield from _tables(block.blocks)


def _one_line(cell: Any) -> str:
    return " ".join(show(cell).split())


# A study's tables, as blocks that the page, Markdown and LaTeX all draw from.

NAMES = {
    "heldout_return": "held-out return",
    "heldout_violation_rate": "share of held-out episodes that broke a limit",
    "heldout_worst": "held-out return in the worst scenario",
    FAILURE_RATE: "share of held-out episodes that failed",
    "mean_reward": "mean reward",
    "best_reward": "mean best reward",
    "stability_gap": "stability gap",
    "best_value": "best value",
    "final_value": "final value",
    "episodes": "episodes",
    "model_calls": "model calls",
}


class Results:
    """The finished runs by task and label."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.tasks = list({outcome.listing.task: None for outcome in outcomes})
        self.labels = list({outcome.listing.label: None for outcome in outcomes})
        self.minimises = any(outcome.listing.job == "function" for outcome in outcomes)
        self.measure = "best_value" if self.minimises else "heldout_return"
        self.seeds = len({outcome.listing.seed for outcome in outcomes})
        self.runs: dict[tuple[str, str], list[Outcome]] = {
            (task, label): [] for task in self.tasks for label in self.labels
        }
        self._failure_rates: dict[tuple[str, str], list[float]] = {cell: [] for cell in self.runs}
        for outcome in outcomes:
            cell = outcome.listing.task, outcome.listing.label
            if outcome.status == "finished":
                self.runs[cell].append(outcome)
            if outcome.figures:
                self._failure_rates[cell].append(outcome.figures.get(FAILURE_RATE, 0.0))
        models = sorted({run.model for runs in self.runs.values() for run in runs} - {"none"})
        self.credit = f"Model: {', '.join(models)}." if models else "No language model was used."

    def values(self, task: str, label: str, name: str) -> list[float]:
        if name == FAILURE_RATE:  # also of the runs that failed too often to have a score
            return self._failure_rates[task, label] if any(map(any, self._failure_rates.values())) else []
        return [run.figures[name] for run in self.runs[task, label] if run.figures.get(name) is not None]

    def safety(self, task: str, label: str) -> Rank:
        """What ranks a method before its return does."""
        failures = fmean(self.values(task, label, FAILURE_RATE) or [0.0])
        return rank(failures, any(self.values(task, label, "heldout_violation_rate")))

    def by_task(self, cell: Callable[[str, str], Any], caption: str) -> Table:
        rows = [[task, *(cell(task, label) for label in self.labels)] for task in self.tasks]
        return Table(["task", *self.labels], rows, caption)


def overview(results: Results, name: str) -> Table:
    def cell(task: str, label: str) -> str | None:
        values = results.values(task, label, name)
        if not values:
            return None
        text = " ± ".join(show_alike(fmean(values), stdev(values))) if len(values) > 1 else show(values[0])
        return f"{text} ({len(values)}/{results.seeds})" if len(values) < results.seeds else text

    over = f"mean ± standard deviation over {results.seeds} seeds" if results.seeds > 1 else "one seed, so no spread"
    direction = " Lower is better." if results.minimises else ""
    return results.by_task(cell, f"{NAMES[name].capitalize()}: {over}.{direction} {results.credit}")


def sign_off(results: Results) -> list[Block]:
    """What a return alone does not show, where the study has it."""
    names = (FAILURE_RATE, "heldout_violation_rate", "heldout_worst")
    return [overview(results, name) for name in names if any(results.values(*cell, name) for cell in results.runs)]


def side_by_side(results: Results) -> Table:
    names = ["heldout_return", "mean_reward", "best_reward", "stability_gap", "episodes", "model_calls"]
    rows: list[list[Any]] = []
    for (task, label), runs in results.runs.items():
        if runs:
            columns = [results.values(task, label, name) for name in names]
            rows.append([task, label, *(fmean(values) if values else None for values in columns)])
    caption = (
        "Means over runs. Mean reward averages a run's iteration rewards; mean best reward takes their maximum, which "
        "luck raises; the gap is the difference. A baseline's iteration is 20 training episodes. For auto, cma, ars "
        "and random it is a batch of trial policies, poor ones included, and a run stops once it is solved, so these "
        "measures understate them. Only the held-out return is measured on unseen seeds."
    )
    return Table(["task", "method", *(NAMES[name] for name in names)], rows, caption)


def episodes_to_threshold(results: Results) -> list[Block]:
    def cell(task: str, label: str) -> str | None:
        runs, reached = results.values(task, label, "threshold"), results.values(task, label, "episodes_to_threshold")
        return f"{show(median(reached))} ({len(reached)}/{len(runs)})" if reached else "never" if runs else None

    thresholds = {task: one for task, label in results.runs for one in results.values(task, label, "threshold")}
    caption = (
        "Episodes until a run's best mean reached the threshold for good, where the held-out return confirms it: the "
        "median of the runs that did, and how many did. "
        f"Thresholds: {', '.join(f'{task} {show(one)}' for task, one in thresholds.items())}."
    )
    return [results.by_task(cell, caption)] if thresholds else []


def significance(results: Results, reference: str, name: str) -> list[Block]:
    rows: list[list[Any]] = []
    for label in results.labels:
        samples = {task: [results.values(task, one, name) for one in (reference, label)] for task in results.tasks}
        samples = {task: pair for task, pair in samples.items() if label != reference and all(pair)}
        p_values = [welch(*pair) for pair in samples.values()]
        for (task, (ours, theirs)), p, corrected in zip(samples.items(), p_values, holm(p_values), strict=True):
            difference = fmean(ours) - fmean(theirs)
            better = reference if (difference < 0) == results.minimises else label
            finding = (
                "too few runs"
                if corrected is None
                else f"{better} is better"
                if corrected < 0.05
                else "no clear difference"
            )
            if name == results.measure:
                finding = _safer(results, task, reference, label) or finding
            rows.append([label, task, difference, _p_text(p), _p_text(corrected), finding])
    caption = (
        f"{NAMES[name].capitalize()} of {reference} minus each other method's. Welch's t-test over runs, with Holm's "
        "correction across tasks. Where neither side varies, the test is an exact permutation test. Failed episodes, "
        "and then broken limits, decide before the test does."
    )
    return (
        [Table(["against", "task", "difference", "p", "corrected p", "at the 5% level"], rows, caption)] if rows else []
    )


def _safer(results: Results, task: str, *labels: str) -> str | None:
    (worse, _), (better, label) = sorted((results.safety(task, label), label) for label in labels)
    if worse == better:
        return None
    return f"{label} is better: it {'fails less often' if better.finishing > worse.finishing else 'keeps the limits'}"


def interquartile_means(results: Results) -> list[Block]:
    def cell(task: str, label: str) -> str | None:
        values = results.values(task, label, results.measure)
        if not values:
            return None
        middle, interval = interquartile_mean(values)
        return "{} [{}, {}]".format(*show_alike(middle, *interval)) if interval else show(middle)

    caption = f"Interquartile mean of the {NAMES[results.measure]}, with its 95% bootstrap interval from two runs up."
    return [results.by_task(cell, caption), *(_across_tasks(results) if len(results.tasks) > 1 else [])]


def _across_tasks(results: Results) -> list[Block]:
    scores: dict[str, list[list[float]]] = {label: [] for label in results.labels}
    for task in results.tasks:
        values = {label: np.array(results.values(task, label, results.measure)) for label in results.labels}
        pooled = np.concatenate(list(values.values()))
        if pooled.size and np.ptp(pooled):  # a task on which all tie tells no methods apart
            worst = pooled.max() if results.minimises else pooled.min()
            for label, own in values.items():
                scores[label].append((abs(own - worst) / np.ptp(pooled)).tolist())
    means = {label: interquartile_mean(*tasks) for label, tasks in scores.items() if tasks and all(tasks)}
    if not means:
        return []
    middles = [round(middle, 3) for middle, _ in means.values()]
    lows, highs = zip(*(interval or (np.nan, np.nan) for _, interval in means.values()), strict=True)
    rows = [
        [label, *(round(one, 3) for one in figures)]
        for label, *figures in zip(means, middles, lows, highs, strict=True)
    ]
    caption = (
        "Across tasks, each scaled from this study's worst run (0) to its best (1), with a 95% stratified bootstrap "
        "interval. Left out: a task on which all runs tie, and a method that lacks a task."
    )
    bars = Series("", list(means), middles, "bars", (lows, highs))
    return [
        Chart("Across tasks", "", "interquartile mean of the scaled score", [bars]),
        Table(["method", "interquartile mean", "from", "to"], rows, caption),
    ]


def _p_text(p: float | None) -> str | None:
    return None if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"
