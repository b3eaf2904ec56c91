"""The salience section of a study."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from reflectrl.base.statistics import mcnemar, wilson_interval
from reflectrl.runs.blocks import Block, Chart, Columns, Series, Table
from reflectrl.studies.outcomes import Outcome
from reflectrl.studies.salience.measures import Revision, regressed

MODES = {"median": "median rollout", "mean": "mean rollout", "three": "worst, median, best"}
REVISIONS_CAPTION = (
    "A regression is a revision whose mean is below its proposal's. The salience share is the part of the regressions "
    'in which the worst rollout was below the median and the critic wrote "worst". Edits are means over revisions; '
    "their size is the mean absolute change of an edited parameter."
)
PAIRS_CAPTION = (
    "The same proposals, revised twice from prompts that differ only in whether the worst rollout is shown. "
    "The columns count regressions; p is from McNemar's exact test, pooled over runs."
)


def salience_blocks(outcomes: Sequence[Outcome]) -> list[Block]:
    by_cell: dict[tuple[str, str, str], list[Revision]] = defaultdict(list)
    by_mode: dict[str, list[Revision]] = defaultdict(list)
    pairs: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for outcome in outcomes:
        cell = outcome.listing.task, outcome.listing.label
        for revision in outcome.revisions:
            mode = MODES[revision.evidence_mode]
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
        charts.append(_shares("By evidence, with 95% intervals", list(by_mode), flags))
        header = ["task", "method", "evidence", "revisions", "regressions", "salience share", "edits", "edit size"]
        tables.append(Table(header, [[*cell, *_measures(group)] for cell, group in by_cell.items()], REVISIONS_CAPTION))
    if pairs:
        flags = {f"worst {arm}": [_regressions(group, arm) for group in pairs.values()] for arm in ("shown", "hidden")}
        charts.append(_shares("Regressions on the same proposals", [", ".join(cell) for cell in pairs], flags))
        header = ["task", "method", "proposals", "worst shown", "worst hidden", "p"]
        tables.append(Table(header, [[*cell, *_paired(group)] for cell, group in pairs.items()], PAIRS_CAPTION))
    return [Columns(charts), *tables] if charts else []


def _measures(revisions: list[Revision]) -> list[Any]:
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


def _paired(pairs: list[dict[str, Any]]) -> list[Any]:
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


def _shares(title: str, names: list[str], flags: dict[str, list[list[bool]]]) -> Chart:
    series = []
    for label, groups in flags.items():
        intervals = [wilson_interval(sum(group), len(group)) for group in groups]
        band = [100 * low for low, _ in intervals], [100 * high for _, high in intervals]
        series.append(Series(label, names, [round(100 * fmean(group), 1) for group in groups], "bars", band))
    return Chart(title, "", "% of revisions", series)
