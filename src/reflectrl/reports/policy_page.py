"""The parts of a report that show a policy: its score, signals over time, text, lineage and sensitivity.

Where a function takes `cards`, those are scorecards by label, with that of the policy under test first.
"""

import difflib
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reflectrl.evaluation import stress_wording, wording
from reflectrl.evaluation.scorer import Scorecard, Scorer
from reflectrl.evaluation.traces import Trace
from reflectrl.evaluation.wording import REFERENCES
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.table import TableForm
from reflectrl.reports.progress import proposer_name, shorten
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.rollouts.scoring import animation
from reflectrl.runs.blocks import (
    Alert,
    Block,
    Chart,
    Code,
    Columns,
    Figures,
    Fold,
    Paragraph,
    Picture,
    Series,
    Stack,
    Table,
    show,
)
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.set_points import find_set_points
from reflectrl.tasks.task import Task

MAX_QUANTILES = 500
MAX_FOLDED_SCENARIOS = 12
SET_POINT_COLOUR, LIMIT_COLOUR = 7, 8
TIME_UNITS = (("days", 86400.0), ("hours", 3600.0), ("minutes", 60.0), ("seconds", 1.0), ("milliseconds", 0.001))
MAX_ANIMATION_BYTES = 4_000_000
MAX_TEXT_BYTES = 100_000
MAX_TABLE_ROWS = 1000
MAX_ANCESTORS, MAX_STEP_BYTES = 40, 8000
SENSITIVITY_STEP = 0.2  # the share of its value by which a constant is moved
MAX_CONSTANTS, MAX_SEEDS = 24, 20
SENSITIVITY_SECONDS = 20  # the most time that a report may spend on replaying moved constants
DIRECTIONS = {f"{SENSITIVITY_STEP:.0%} smaller": -1, f"{SENSITIVITY_STEP:.0%} larger": 1}

Summary = dict[str, Any]
Signal = dict[str, Any]  # one observation, action or reward of a trace
Candidate = dict[str, Any]  # a journal entry's data, with its policy loaded


def headline(summary: Summary, label: str) -> list[Block]:
    """Return the warnings, and the score with its interval beside those of the start and of doing nothing."""
    figures = {label: show(summary["heldout_return"]), "95% interval": wording.ends(summary["heldout_ci"])}
    figures |= {name: show(summary[role]["return"]) for role, name in REFERENCES.items() if summary.get(role)}
    if tally := summary.get("heldout_violations"):
        figures["Broke a limit"] = f"{tally['count']:,} of {tally['episodes']:,}"
    if tally := summary.get("heldout_failures"):
        figures["Failed"] = f"{tally['count']:,} of {tally['episodes']:,}"
    if stress := summary.get("stress"):
        figures |= stress_wording.margins(stress)
    return [*map(Alert, summary.get("warnings", ())), Figures(figures)]


def episode_details(summary: Summary, cards: Mapping[str, Scorecard]) -> list[Block]:
    """Return what the mean leaves out: the references, broken limits, episode lengths, scenarios and the spread."""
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
        blocks.append(_scenario_table(summary, next(iter(cards.values()))))
    return [*blocks, *return_spread(cards)]


def return_spread(cards: Mapping[str, Scorecard]) -> list[Block]:
    """Return a chart of every return in order, which shows the tail, and one of each action's time on a bound."""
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
    """Return the percentage of steps that each action spent on one of its bounds."""
    counts = [played.saturated for played in card.played.values() if played.saturated]
    return {name: 100 * sum(each[name] for each in counts) / card.steps for name in counts[0]} if counts else {}


def _scenario_table(summary: Summary, card: Scorecard) -> Table:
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


def signal_charts(cards: Mapping[str, Scorecard]) -> list[Block]:
    """Return charts of the signals in a median and in the worst episode, overall and in each scenario.

    The first scorecard chooses the episodes, and the others are drawn in on the same seeds.
    """
    card = next(iter(cards.values()))
    traced = {name: played for name, played in card.played.items() if played.traces}
    if not traced:
        return [Paragraph("No steps were stored. `reflectrl eval --trace` writes those of new episodes.")]
    by_mean = sorted(traced, key=lambda name: np.nanmean(card.only(name).returns))
    worst = min(traced, key=lambda name: traced[name].rank(traced[name].traces["worst"]["place"]))
    blocks: list[Block] = [
        Columns([_episode_charts(cards, by_mean[len(by_mean) // 2], "median"), _episode_charts(cards, worst, "worst")])
    ]
    if len(traced) > 1:
        for name in by_mean[:MAX_FOLDED_SCENARIOS]:
            blocks.append(
                Fold(f"In {name}", [Columns([_episode_charts(cards, name, which) for which in ("median", "worst")])])
            )
    return blocks


def _episode_charts(cards: Mapping[str, Scorecard], scenario: str, which: str) -> Stack:
    """Return a chart for each signal of the "median" or the "worst" episode in a scenario."""
    plays = {label: card.played[scenario] for label, card in cards.items()}
    traces = {label: played.traces[which] for label, played in plays.items() if which in played.traces}
    played, trace = next(iter(plays.values())), next(iter(traces.values()))
    earned, violation = played.returns[trace["place"]], -played.rank(trace["place"]).safety
    outcome = "the simulator failed" if earned is None else f"return {show(earned)}"
    outcome += f", violation {show(violation)}" if violation else ""
    title = f"{which.capitalize()} episode" + (f" in {scenario}" if scenario else "")
    return trace_charts(f"{title}: {outcome}", traces)


def trace_charts(title: str, traces: dict[str, Trace]) -> Stack:
    """Return a chart for each signal, with these labelled episodes of one seed drawn together."""
    trace = next(iter(traces.values()))
    followers = _followers(trace["signals"])
    places = [place for place in range(len(trace["signals"])) if place not in followers]
    return Stack(f"{title} (seed {trace['seed']})", [_signal_chart(traces, place, followers) for place in places])


def _signal_chart(traces: dict[str, Trace], place: int, followers: dict[int, int]) -> Chart:
    """Return the chart of the signal at `place`, for each controller, with its set points and limits."""
    trace = next(iter(traces.values()))
    signal = trace["signals"][place]
    end = max((step for each in traces.values() for one in each["signals"] for step in one["steps"][-1:]), default=1)
    unit, scale = _time_axis(trace["step_seconds"], end)

    def drawn(label: str, one: Signal, style: Any, colour: int) -> Series:
        steps, values = one["steps"], one["values"]
        if one["role"] == "action" and steps:  # held until the next step
            steps, values, style = [*steps, steps[-1] + 1], [*values, values[-1]], "steps"
        return Series(label, [step * scale for step in steps], values, style, colour=colour)

    series = [
        drawn(label, each["signals"][place], "line", colour) for colour, (label, each) in enumerate(traces.items())
    ]
    series.reverse()  # the first series is drawn last, on top
    for set_point in (trace["signals"][one] for one, follower in followers.items() if follower == place):
        series.append(drawn(set_point["name"], set_point, "dashes", SET_POINT_COLOUR))
    series += [
        Series("limit", [0, end * scale], [level] * 2, "dashes", colour=LIMIT_COLOUR) for level in signal["limits"]
    ]
    name = signal["name"] + (f" ({signal['unit']})" if signal["unit"] else "")
    return Chart(name, unit, name, series, strip=True, span=(0, end * scale))


def _time_axis(step_seconds: float | None, steps: int) -> tuple[str, float]:
    """Return the largest unit of time of which the episode has a few, and a step's length in that unit."""
    if not step_seconds:
        return "steps", 1
    unit, seconds = next((pair for pair in TIME_UNITS if steps * step_seconds >= 4 * pair[1]), TIME_UNITS[-1])
    return unit, step_seconds / seconds


def _followers(signals: list[Signal]) -> dict[int, int]:
    """Return the signal that follows each set point: by name and unit, and among equals the nearest in value."""
    places = [place for place, one in enumerate(signals) if one["role"] == "obs" and one["values"]]
    observed = [signals[place] for place in places]

    def distance(set_point: Signal, other: Signal) -> float:
        gaps = np.interp(other["steps"], set_point["steps"], set_point["values"]) - other["values"]
        return float(np.abs(gaps).mean())

    found = find_set_points([one["name"] for one in observed], [one["unit"] for one in observed])
    return {
        places[index]: places[min(followers, key=lambda other: distance(observed[index], observed[other]))]
        for index, followers in found.items()
        if not observed[index]["limits"]
    }


def policy_text(policy: Policy) -> Block:
    """Return the policy as it is read: a program's source, a formula with a term on each line, or a table."""
    form = policy.form
    if isinstance(form, ProgramForm):
        title = f"program, {_count_lines(policy)} lines, {form.size:,} constants"
        return Code(shorten(policy.describe(), MAX_TEXT_BYTES), title)
    if not isinstance(form, TableForm):
        term_to_a_line = re.sub(r" (?=[-+] \d)|(?<= =) ", "\n    ", policy.describe())
        return Code(shorten(term_to_a_line, MAX_TEXT_BYTES), f"{form.kind}, {form.size:,} parameters")
    rows = [
        [form.state_name(state), form.action_name(entry)] for state, entry in enumerate(policy.params[:MAX_TABLE_ROWS])
    ]
    rest = f"The first {len(rows):,} of {form.size:,} states; policy.json has all." if len(rows) < form.size else ""
    return Table(["state", "action"], rows, rest)


def animated_episode(task: Task, policy: Policy, seed: int) -> Picture | Paragraph:
    """Play one episode and return its animation, or a sentence that says why there is none."""
    content = animation(task, policy, seed)
    if content is None:
        return Paragraph("There is no animation, because the task gave no frames.")
    if len(content) > MAX_ANIMATION_BYTES:
        return Paragraph("The animation is too large for this page. `reflectrl eval --video` writes it to a file.")
    return Picture(content, f"The episode of seed {seed}.", "image/gif")


def lineage(policy: Policy, candidates: dict[int, Candidate]) -> list[Block]:
    """Return each change since the program's first ancestor, and a chart of all the structures that were tried."""
    if not isinstance(policy.form, ProgramForm):
        return []
    blocks: list[Block] = []
    earlier = None
    for step in _ancestors(policy, candidates)[-MAX_ANCESTORS:]:
        text = step["policy"].describe()
        change = text if earlier is None else _diff(earlier, text)
        reason = [Paragraph(shorten(step["reason"], MAX_STEP_BYTES))] if step["reason"] else []
        title = f"{len(blocks) + 1}. {proposer_name(step['proposer'])}"
        title += "" if step["mean"] is None else f" · mean {show(step['mean'])} over {step['count']:,} episodes"
        blocks.append(Fold(title, [*reason, Code(shorten(change, MAX_STEP_BYTES), diff=earlier is not None)]))
        earlier = text
    return [*blocks, _score_against_size(policy, candidates)]


def _ancestors(policy: Policy, candidates: dict[int, Candidate]) -> list[Candidate]:
    """Return the policy's ancestors, oldest first. Of one proposer's successive retunings, only the last is kept."""
    chain: list[Candidate] = []
    step = next((one for one in candidates.values() if one["policy"].identity == policy.identity), None)
    while step:
        parent = candidates.get(step.get("parent", -1))
        is_retuned = chain and (chain[-1]["proposer"], chain[-1]["policy"].form) == (
            step["proposer"],
            step["policy"].form,
        )
        if not (is_retuned and parent):
            chain.append(step)
        step = parent
    return chain[::-1]


def _diff(before: str, after: str) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))
    return "\n".join(lines[2:]) or "Nothing was changed."


def _score_against_size(policy: Policy, candidates: dict[int, Candidate]) -> Chart:
    scored = [one for one in candidates.values() if one["mean"] is not None]
    # Show each structure's version with the most episodes: the one with the best mean would be the luckiest.
    by_form = {one["policy"].form: one for one in sorted(scored, key=lambda one: one["count"])}
    programs = [one for form, one in by_form.items() if isinstance(form, ProgramForm)]
    groups = {
        "others": [one for one in programs if one["policy"].form != policy.form],
        "the result": [one for one in programs if one["policy"].form == policy.form],
    }
    series = [
        Series(
            label,
            [_count_lines(one["policy"]) for one in group],
            [one["mean"] for one in group],
            "points",
            colour=colour,
        )
        for (label, group), colour in zip(groups.items(), (5, 0), strict=True)
    ]
    return Chart("Score against size, for each structure", "lines", "mean return in the search", series)


def _count_lines(policy: Policy) -> int:
    """Return the number of the program's lines that are neither empty nor comments."""
    return sum(line.strip()[:1] not in ("", "#") for line in policy.describe().splitlines())


def sensitivity(scorer: Scorer, policy: Policy, seeds: Sequence[int]) -> list[Block]:
    """Replay the policy with each constant moved alone, and return a chart of the change in mean return."""
    moved = _with_one_constant_moved(policy)
    if not moved:
        return []
    policies, changes, breaking, fewest = [policy, *moved.values()], [], set(), MAX_SEEDS
    for scenario in scorer.variants:
        with scorer.opened(scenario) as backend:
            count = _affordable_episodes(
                backend(), policy, seeds[0], SENSITIVITY_SECONDS / len(scorer.variants) / len(policies)
            )
            if not count:
                return [Paragraph("The simulator is too slow to measure each constant's sensitivity for this page.")]
            base, *others = backend().evaluate(policies, seeds[:count], bool(scorer.limits))
        fewest = min(fewest, count, len(seeds))
        changes.append([_change_in_return(base, other) for other in others])
        usual = _count_violations(scorer.limits, base)
        breaking |= {
            key for key, other in zip(moved, others, strict=True) if _count_violations(scorer.limits, other) > usual
        }
    change = dict(zip(moved, np.mean(changes, axis=0).tolist(), strict=True))
    names = list(dict.fromkeys(name for name, _ in moved))
    series = [Series(way, names, [change.get((name, way), np.nan) for name in names], "bars") for way in DIRECTIONS]
    words = f"Each constant is moved alone, within its range, on {fewest} seeds. A whole number moves by at least 1."
    for label, keys in (
        ("Breaks a limit more often", breaking),
        ("Fails", {key for key in moved if np.isnan(change[key])}),
    ):
        words += f" {label}: {', '.join(' '.join(key) for key in moved if key in keys)}." if keys else ""
    return [Chart("Sensitivity", "", "change in mean return", series), Paragraph(words)]


def _with_one_constant_moved(policy: Policy) -> dict[tuple[str, str], Policy]:
    """Return a copy of the policy for each constant and direction, by the constant's name and the direction."""
    form, moved = policy.form, {}
    if form.choices is not None or form.size > MAX_CONSTANTS:
        return {}
    for place, value in enumerate(policy.params.tolist()):
        for way, sign in DIRECTIONS.items():
            name, new = (
                form.describe_change(place, value, value).rpartition(":")[0],
                value * (1 + sign * SENSITIVITY_STEP),
            )
            if isinstance(form, ProgramForm):
                constant = form.constants[place]
                if constant.integer:
                    new = value + sign * np.copysign(max(1, round(SENSITIVITY_STEP * abs(value))), value)
                new = np.clip(new, constant.low, constant.high)
            if new != value:
                moved[name, way] = Policy(form, np.where(np.arange(form.size) == place, new, policy.params))
    return moved


def _affordable_episodes(backend: Backend, policy: Policy, seed: int, seconds: float) -> int:
    """Return how many episodes fit in the time. The second episode is timed, since the first pays for the start."""
    backend.evaluate([policy], [seed])
    started = time.perf_counter()
    backend.evaluate([policy], [seed])
    return int(min(MAX_SEEDS, seconds / (time.perf_counter() - started + 1e-9)))


def _change_in_return(base: Episodes, other: Episodes) -> float:
    """Return the mean return of `other` less that of `base`. A failed episode earns the worst return seen."""
    if base.failure or other.failure or np.isnan(returns := np.array([base.returns, other.returns])).all():
        return np.nan
    before, after = np.nan_to_num(returns, nan=np.nanmin(returns)).mean(axis=1)
    return float(after - before)


def _count_violations(limits: Limits, episodes: Episodes) -> int:
    """Return the number of episodes that broke a limit or failed."""
    paths = episodes.without_failures().trajectories
    broken = sum(limits.measure(path.observations, path.actions, path.info)[0] > 0 for path in paths)
    return broken + len(episodes.failures)
