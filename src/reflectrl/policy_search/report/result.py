"""The head of a page: the score, what stands beside it, and what is wrong with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reflectrl.policy_search.signoff import wording
from reflectrl.policy_search.signoff.scorecard import Scorecard
from reflectrl.policy_search.signoff.wording import REFERENCES
from reflectrl.runs.blocks import Alert, Block, Chart, Columns, Figures, Paragraph, Series, Table
from reflectrl.runs.numbers import show

MAX_QUANTILES = 500

Summary = dict[str, Any]


def headline(summary: Summary, label: str) -> list[Block]:
    figures = {label: show(summary["heldout_return"]), "95% interval": wording.ends(summary["heldout_ci"])}
    figures |= {name: show(summary[role]["return"]) for role, name in REFERENCES.items() if summary.get(role)}
    if tally := summary.get("heldout_violations"):
        figures["Broke a limit"] = f"{tally['count']:,} of {tally['episodes']:,}"
    if tally := summary.get("heldout_failures"):
        figures["Failed"] = f"{tally['count']:,} of {tally['episodes']:,}"
    return [*map(Alert, summary.get("warnings", ())), Figures(figures)]


def details(summary: Summary, cards: Mapping[str, Scorecard]) -> list[Block]:
    """`cards` are by label, the policy under test first."""
    lines = [f"{name} {wording.reference(summary[role])}." for role, name in REFERENCES.items() if summary.get(role)]
    if tally := summary.get("heldout_violations"):
        lines.append(f"A limit was broken in {wording.violations(tally)}.")
    if summary.get("heldout_sample"):
        lines.append(f"{wording.sample(summary['heldout_sample'])}.")
    if summary.get("heldout_terminated_rate") is not None:
        lines.append(
            f"Episodes lasted {show(summary['heldout_length'])} steps on average. The environment ended "
            f"{summary['heldout_terminated_rate']:.0%} of them, and the time limit the rest."
        )
    blocks: list[Block] = [*map(Paragraph, lines)]
    if summary.get("heldout_by_scenario"):
        blocks.append(_scenarios(summary, next(iter(cards.values()))))
    return [*blocks, *spread(cards)]


def spread(cards: Mapping[str, Scorecard]) -> list[Block]:
    """Every return in order, which shows the tail that a mean hides; and the time that each action spent on a bound."""
    returns, saturation = [], []
    for label, card in cards.items():
        earned = card.returns.ravel()
        shares = np.linspace(0, 100, min(len(earned), MAX_QUANTILES))
        returns.append(Series(label, shares.tolist(), np.percentile(earned, shares).tolist()))
        if shares_on_bound := _saturation(card):
            saturation.append(Series(label, list(shares_on_bound), list(shares_on_bound.values()), "bars"))
    charts = [Chart("Spread of returns", "% of episodes, worst first", "return", returns)]
    if saturation:
        charts.append(
            Chart("Time in saturation", "", "% of steps with the action on a bound", saturation, span=(0, 100))
        )
    return [Columns(charts)]


def _saturation(card: Scorecard) -> dict[str, float]:
    counts = [played.saturated for played in card.played.values() if played.saturated]
    return {name: 100 * sum(each[name] for each in counts) / card.steps for name in counts[0]} if counts else {}


def _scenarios(summary: Summary, card: Scorecard) -> Table:
    roles = [role for role in REFERENCES if summary.get(role)]
    tallies = {"broke a limit": summary["heldout_violations"], "failed": summary["heldout_failures"]}
    tallies = {label: tally for label, tally in tallies.items() if tally}
    rows = [
        [
            name,
            mean,
            wording.ends(card.only(name).figures()["ci"]),
            *(tally["by_scenario"][name] for tally in tallies.values()),
            *(summary[role]["by_scenario"][name] for role in roles),
        ]
        for name, mean in summary["heldout_by_scenario"].items()
    ]
    header = ["scenario", "return", "95% interval", *tallies, *(REFERENCES[role].lower() for role in roles)]
    return Table(header, rows, f"{len(card.seeds):,} episodes in each scenario, on the same seeds.")
