"""A score's figures in words, for the terminal and the report. It imports nothing heavy."""

from logging import getLogger
from typing import Any

from reflectrl.runs.numbers import show

MAX_NAMED_SEEDS = 5
EARLY_SHARE = 0.25  # of episodes: fewer early endings than this are accidents, not a strategy

Figures = dict[str, Any]


def warnings(score: Figures, references: dict[str, Figures]) -> list[str]:
    """What a reader must know before trusting `Scorecard.figures`, gravest first."""
    found = []
    if score["violation_rate"]:
        broken = [text for text, margin in score["violations"]["margins"].items() if margin is not None and margin < 0]
        found.append(
            f"The limits were not kept: {_count(score['violations'])} broke {' and '.join(map(_quoted, broken))}."
        )
    if score["failures"]:
        found.append(f"The simulator failed in {failures(score['failures'])}.")
    if idle := references.get("doing_nothing"):
        if _ends_early(score, idle):
            found.append(
                f"The policy avoids costs by ending {score['terminated_rate']:.0%} of episodes early (mean length "
                f"{show(score['length'])}; {show(idle['length'])} doing nothing). Unless that is the goal, add a limit."
            )
        if not _is_safer(score, idle) and _gain_range(idle)[0] <= 0:
            found.append(f"The result is no better than doing nothing: it gains {gain(idle)}.")
    if (start := references.get("start")) and not _is_safer(score, start) and _gain_range(start)[1] < 0:
        found.append(f"The result is worse than the start: it gains {gain(start)}. Keep the start, or search longer.")
    return found


def announced(warnings: list[str]) -> list[str]:
    """Log the warnings for a caller in Python. The command prints them with the summary instead."""
    for warning in warnings:
        getLogger(__name__).warning(warning, extra={"in_summary": True})
    return warnings


def comparison_table(comparison: Figures) -> tuple[list[str], list[list[Any]]]:
    """A header, and a row for all episodes, for each scenario and for the worst case."""
    tallies = [comparison[side]["violations"] for side in "ab"]
    header = ["", "A", "B", "A less B", "95% interval", "wins", "losses", *(["A broke", "B broke"] * bool(tallies[0]))]
    overall = comparison | {side: comparison[side]["return"] for side in "ab"}
    lines = [("all episodes", overall, [tally["count"] for tally in tallies if tally])]
    for name, pair in (comparison["by_scenario"] or {}).items():
        lines.append((name, pair, [tally["by_scenario"][name] for tally in tallies if tally]))
    if comparison["worst_case"]:
        lines.append(("worst of each", comparison["worst_case"], [None for tally in tallies if tally]))
    return header, [
        [name, pair["a"], pair["b"], pair["difference"], ends(pair["ci"]), pair["wins"], pair["losses"], *broken]
        for name, pair, broken in lines
    ]


def verdict(a: Figures, b: Figures, lead: Figures) -> str:
    """One sentence on two named scores and the first's paired lead. Keeping the limits counts before the return."""
    low, high = lead["ci"] or (-float("inf"), float("inf"))
    ahead, sign = (a, 1) if lead["difference"] >= 0 else (b, -1)
    amount = interval(sign * lead["difference"], lead["ci"] and sorted([sign * low, sign * high]))
    is_clear = low > 0 or high < 0
    on_return = f"{ahead['name']} earns more, by {amount}"
    if not is_clear:
        on_return = f"the returns show no clear difference: {interval(lead['difference'], lead['ci'])}"
    breaking = [one for one in (a, b) if one["violation_rate"]]
    if len(breaking) == 1:
        keeper = b if breaking[0] is a else a
        sentence = (
            f"{keeper['name']} is better: it keeps the limits, which {breaking[0]['name']} breaks in "
            f"{_count(breaking[0]['violations'])}; {on_return}"
        )
    elif breaking:
        counts = f"{a['name']} breaks them in {_count(a['violations'])}, {b['name']} in {b['violations']['count']:,}"
        sentence = f"Neither keeps the limits: {counts}; {on_return}"
    else:
        sentence = f"{ahead['name']} is better, by {amount}" if is_clear else on_return.capitalize()
    failed = [
        f"; the simulator failed in {_count(one['failures'])} of {one['name']}" for one in (a, b) if one["failures"]
    ]
    return f"{sentence}{''.join(failed)}."


def ends(ci: list[float] | None) -> str:
    return " to ".join(map(show, ci)) if ci else show(None)


def interval(mean: float, ci: list[float] | None) -> str:
    return f"{show(mean)} (95% interval {ends(ci)})" if ci else show(mean)


def gain(reference: Figures) -> str:
    where = " in the worst scenario" if reference["gain_over"] == "worst" else ""
    return interval(reference["gain"], reference["gain_ci"]) + where


def reference(figures: Figures) -> str:
    broken = f", and breaks a limit in {figures['violation_rate']:.0%} of episodes" if figures["violation_rate"] else ""
    return f"earns {show(figures['return'])}{broken}; the result gains {gain(figures)}"


def violations(tally: Figures) -> str:
    margins = ", ".join(f"{show(margin)} on {_quoted(text)}" for text, margin in tally["margins"].items())
    bound = f"at most {show(round(100 * tally['upper_bound'], 2))}%, with 95% confidence"
    return f"{_count(tally)} ({bound}); least margin {margins}{_where(tally)}"


def failures(tally: Figures) -> str:
    treatment = "left out of the score (see --failure-return)"
    if tally["earn"] is not None:
        treatment = f"counted as {show(tally['earn'])}"
    return f"{_count(tally)}, {treatment}{_where(tally)}; first cause: {tally['cause'] or 'a return was not finite'}"


def _quoted(limit: str) -> str:
    return f'"{limit}"'


def _count(tally: Figures) -> str:
    return f"{tally['count']:,} of {tally['episodes']:,} episodes"


def _where(tally: Figures) -> str:
    scenarios = ", ".join(f"{count:,} in {name}" for name, count in tally.get("by_scenario", {}).items() if count)
    seeds = ", ".join(map(str, tally["seeds"][:MAX_NAMED_SEEDS])) + " and more" * (
        len(tally["seeds"]) > MAX_NAMED_SEEDS
    )
    return (f"; {scenarios}" if scenarios else "") + (f"; seeds {seeds}" if seeds else "")


def _gain_range(reference: Figures) -> list[float]:
    return reference["gain_ci"] or [reference["gain"]] * 2


def _is_safer(score: Figures, reference: Figures) -> bool:
    """Where both break the limits as often, the search has gone by the size of the violations."""
    return bool(reference["violation_rate"]) and (score["violation_rate"] or 0) <= reference["violation_rate"]


def _ends_early(score: Figures, idle: Figures) -> bool:
    share = score["terminated_rate"] or 0
    # The last test tells an early ending from an environment that calls its horizon a termination.
    return share >= EARLY_SHARE and score["return"] < 0 and score["length"] < (1 - EARLY_SHARE / 2) * idle["length"]
