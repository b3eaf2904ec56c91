"""Builds the tables that compare a study's methods, and writes them as CSV, Markdown and LaTeX.

The HTML page is made from the same tables. Cells are escaped, so that no name becomes a formula or markup.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean, median, stdev
from typing import Any

import numpy as np

from reflectrl.base.csv_files import inert
from reflectrl.base.statistics import holm, interquartile_mean, mcnemar, welch, wilson_interval
from reflectrl.evaluation.ranking import Rank, rank
from reflectrl.reports.html import numeric_columns
from reflectrl.runs.blocks import MISSING, Block, Chart, Columns, Fold, Section, Series, Table, show, show_alike
from reflectrl.studies.kinds import kind_of
from reflectrl.studies.outcomes import FAILURE_RATE, Outcome
from reflectrl.studies.salience import Revision, regressed

SAFETY_MEASURES = {
    FAILURE_RATE: "share of held-out episodes that failed",
    "heldout_violation_rate": "share of held-out episodes that broke a limit",
    "heldout_worst": "held-out return in the worst scenario",
}
EVIDENCE_NAMES = {"median": "median rollout", "mean": "mean rollout", "three": "worst, median, best"}
REVISIONS_CAPTION = (
    "A regression is a revision whose mean is below its proposal's. The salience share is the part of the regressions "
    'in which the worst rollout was below the median and the critic wrote "worst". Edits are means over revisions; '
    "their size is the mean absolute change of an edited parameter."
)
PAIRS_CAPTION = (
    "The same proposals, revised twice from prompts that differ only in whether the worst rollout is shown. "
    "The columns count regressions; p is from McNemar's exact test, pooled over runs."
)


class Results:
    """A study's finished runs, grouped by task and by the method's label."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.tasks = list({outcome.listing.task: None for outcome in outcomes})
        self.labels = list({outcome.listing.label: None for outcome in outcomes})
        self.kind = kind_of(outcomes[0].listing.job)
        self.minimises = self.kind.minimises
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
        finished = [run for runs in self.runs.values() for run in runs]
        models = {name for run in finished for name in (run.model, run.figures.get("reflector", "none"))} - {"none"}
        self.credit = f"Model: {', '.join(sorted(models))}." if models else "No language model was used."
        self._found = {name: None for run in finished for name, value in run.figures.items() if value is not None}
        self.scores = self.present(self.kind.scores) or list(self.kind.measures)[:1]
        self.measure = self.scores[0]

    def present(self, measures: Iterable[str]) -> list[str]:
        """Return the measures that some run has. One that is a table in the summary gives each of its items."""
        return [
            name
            for measure in measures
            for name in self._found
            if name == measure or (name.startswith(f"{measure}:") and measure not in self._found)
        ]

    def words(self, name: str) -> str:
        """Return what the tables call a measure."""
        known, (measure, _, item) = self.kind.measures | SAFETY_MEASURES, name.partition(":")
        return known.get(name) or f"{known[measure]} {item}"

    def values(self, task: str, label: str, name: str) -> list[float]:
        """Return one measure of each of a method's runs on a task, leaving out the runs that lack it."""
        if name == FAILURE_RATE:  # this includes the runs that failed too often to have a score
            return self._failure_rates[task, label] if any(map(any, self._failure_rates.values())) else []
        return [run.figures[name] for run in self.runs[task, label] if run.figures.get(name) is not None]

    def safety(self, task: str, label: str) -> Rank:
        """Return the method's rank by failed episodes and broken limits, which decide before its return does."""
        failures = fmean(self.values(task, label, FAILURE_RATE) or [0.0])
        return rank(failures, any(self.values(task, label, "heldout_violation_rate")))

    def by_task(self, cell: Callable[[str, str], Any], caption: str) -> Table:
        """Return a table with a row for each task and a column for each method, filled by `cell(task, label)`."""
        rows = [[task, *(cell(task, label) for label in self.labels)] for task in self.tasks]
        return Table(["task", *self.labels], rows, caption)


def mean_table(results: Results, name: str) -> Table:
    """Return the table of one measure: its mean and standard deviation over seeds, for each task and method."""

    def cell(task: str, label: str) -> str | None:
        values = results.values(task, label, name)
        if not values:
            return None
        text = " ± ".join(show_alike(fmean(values), stdev(values))) if len(values) > 1 else show(values[0])
        return f"{text} ({len(values)}/{results.seeds})" if len(values) < results.seeds else text

    over = f"mean ± standard deviation over {results.seeds} seeds" if results.seeds > 1 else "one seed, so no spread"
    direction = " Lower is better." if results.minimises else ""
    return results.by_task(cell, f"{_capitalised(results.words(name))}: {over}.{direction} {results.credit}")


def safety_tables(results: Results) -> list[Block]:
    """Return the tables of failed episodes, broken limits and the worst scenario, where there are such figures."""
    found = [name for name in SAFETY_MEASURES if any(results.values(*cell, name) for cell in results.runs)]
    return [mean_table(results, name) for name in found]


def all_measures(results: Results) -> Table:
    """Return one table with the mean of every measure, for each method on each task."""
    names = results.present(results.kind.measures)
    rows: list[list[Any]] = []
    for (task, label), runs in results.runs.items():
        if runs:
            columns = [results.values(task, label, name) for name in names]
            rows.append([task, label, *(fmean(values) if values else None for values in columns)])
    return Table(["task", "method", *map(results.words, names)], rows, f"Means over runs. {results.kind.measures_note}")


def threshold_table(results: Results) -> list[Block]:
    """Return the table of episodes that each method took to reach the threshold, or nothing if no task has one."""

    def cell(task: str, label: str) -> str | None:
        runs, reached = results.values(task, label, "threshold"), results.values(task, label, "episodes_to_threshold")
        return f"{show(median(reached))} ({len(reached)}/{len(runs)})" if reached else "never" if runs else None

    thresholds = {task: one for task, label in results.runs for one in results.values(task, label, "threshold")}
    caption = (
        f"Episodes until a run's {results.kind.curve_name} reached the threshold for good, where the final held-out "
        "score confirms it: the median of the runs that did, and how many did. "
        f"Thresholds: {', '.join(f'{task} {show(one)}' for task, one in thresholds.items())}."
    )
    return [results.by_task(cell, caption)] if thresholds else []


def significance(results: Results, reference: str, name: str) -> list[Block]:
    """Return the table that tests one measure of the reference method against each other method's, task by task."""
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
        f"{_capitalised(results.words(name))} of {reference} minus each other method's. Welch's t-test over runs, with "
        "Holm's correction across tasks. Where neither side varies, the test is an exact permutation test."
    )
    if name == "heldout_return":
        caption += " Failed episodes, and then broken limits, decide before the test does."
    return (
        [Table(["against", "task", "difference", "p", "corrected p", "at the 5% level"], rows, caption)] if rows else []
    )


def _safer(results: Results, task: str, *labels: str) -> str | None:
    """Return the finding that one method fails less often or keeps the limits, or None if the two are equal in that."""
    (worse, _), (better, label) = sorted((results.safety(task, label), label) for label in labels)
    if worse == better:
        return None
    return f"{label} is better: it {'fails less often' if better.finishing > worse.finishing else 'keeps the limits'}"


def interquartile_means(results: Results) -> list[Block]:
    """Return the table of interquartile means for each task and, with several tasks, the comparison across them."""

    def cell(task: str, label: str) -> str | None:
        values = results.values(task, label, results.measure)
        if not values:
            return None
        middle, interval = interquartile_mean(values)
        if interval and results.kind.scores_success:
            interval = max(interval[0], 0), min(interval[1], 1)
        return "{} [{}, {}]".format(*show_alike(middle, *interval)) if interval else show(middle)

    caption = (
        f"Interquartile mean of the {results.words(results.measure)}, with its 95% bootstrap interval from two runs up."
    )
    return [results.by_task(cell, caption), *(_across_tasks(results) if len(results.tasks) > 1 else [])]


def _across_tasks(results: Results) -> list[Block]:
    """Return a chart and a table of each method's interquartile mean, with every task's scores scaled to 0 to 1."""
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


def _capitalised(words: str) -> str:
    return words[0].upper() + words[1:]  # `str.capitalize` would change the case of a user's name


def _p_text(p: float | None) -> str | None:
    return None if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"


def salience_blocks(outcomes: Sequence[Outcome]) -> list[Block]:
    """Return the charts and tables of salience bias, or nothing if no run had a critic."""
    by_cell: dict[tuple[str, str, str], list[Revision]] = defaultdict(list)
    by_mode: dict[str, list[Revision]] = defaultdict(list)
    pairs: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for outcome in outcomes:
        cell = outcome.listing.task, outcome.listing.label
        for revision in outcome.revisions:
            mode = EVIDENCE_NAMES[revision.evidence_mode]
            by_cell[(*cell, mode)].append(revision)
            by_mode[mode].append(revision)
        if outcome.pairs:
            pairs[cell] += outcome.pairs
    charts: list[Block] = []
    tables: list[Block] = []
    if by_cell:
        flags = {
            "regressions": [[one.regressed for one in group] for group in by_mode.values()],
            "salience regressions": [[one.salient for one in group] for group in by_mode.values()],
        }
        charts.append(_share_chart("By evidence, with 95% intervals", list(by_mode), flags))
        header = ["task", "method", "evidence", "revisions", "regressions", "salience share", "edits", "edit size"]
        tables.append(
            Table(header, [[*cell, *_revision_cells(group)] for cell, group in by_cell.items()], REVISIONS_CAPTION)
        )
    if pairs:
        flags = {f"worst {arm}": [_regressions(group, arm) for group in pairs.values()] for arm in ("shown", "hidden")}
        charts.append(_share_chart("Regressions on the same proposals", [", ".join(cell) for cell in pairs], flags))
        header = ["task", "method", "proposals", "worst shown", "worst hidden", "p"]
        tables.append(Table(header, [[*cell, *_paired_cells(group)] for cell, group in pairs.items()], PAIRS_CAPTION))
    return [Columns(charts), *tables] if charts else []


def _revision_cells(revisions: list[Revision]) -> list[Any]:
    regressions = [one for one in revisions if one.regressed]
    changes = [change for one in revisions for change in one.changes]
    return [
        len(revisions),
        _percent([one.regressed for one in revisions]),
        _percent([one.salient for one in regressions]),
        len(changes) / len(revisions),
        fmean(changes) if changes else None,
    ]


def _regressions(pairs: list[dict[str, Any]], arm: str) -> list[bool]:
    return [regressed(pair["proposal"], pair[arm]) for pair in pairs]


def _paired_cells(pairs: list[dict[str, Any]]) -> list[Any]:
    shown, hidden = _regressions(pairs, "shown"), _regressions(pairs, "hidden")
    both = list(zip(shown, hidden, strict=True))
    return [
        len(pairs),
        _percent(shown),
        _percent(hidden),
        mcnemar(both.count((True, False)), both.count((False, True))),
    ]


def _percent(flags: list[bool]) -> str | None:
    return f"{sum(flags):,} ({fmean(flags):.1%})" if flags else None


def _share_chart(title: str, names: list[str], flags: dict[str, list[list[bool]]]) -> Chart:
    """Return a bar chart of the share of true flags in each group, with Wilson intervals."""
    series = []
    for label, groups in flags.items():
        intervals = [wilson_interval(sum(group), len(group)) for group in groups]
        band = [100 * low for low, _ in intervals], [100 * high for _, high in intervals]
        series.append(Series(label, names, [round(100 * fmean(group), 1) for group in groups], "bars", band))
    return Chart(title, "", "% of revisions", series)


_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # after \\ they would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", MISSING: "--"}
)


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Return the rows as CSV, with a column for every key that any of them has."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows for column in row}))
    writer.writeheader()
    writer.writerows({column: inert(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def to_markdown(sections: Sequence[Section]) -> str:
    """Return the sections' tables as Markdown, each under its caption."""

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
    """Return the sections' tables as LaTeX, in the style of booktabs."""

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
    """Yield the tables among the blocks, including those inside folds."""
    for block in blocks:
        if isinstance(block, Table):
            yield block
        elif isinstance(block, Fold):
            yield from _tables(block.blocks)


def _one_line(cell: Any) -> str:
    return " ".join(show(cell).split())
