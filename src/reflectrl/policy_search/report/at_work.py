"""The controller at work: its signals over time in a median and in the worst episode."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from reflectrl.policy_search.signoff.scorecard import Scorecard
from reflectrl.policy_search.signoff.traces import Trace
from reflectrl.runs.blocks import Block, Chart, Columns, Fold, Paragraph, Series, Stack
from reflectrl.runs.numbers import show

MAX_FOLDED_SCENARIOS = 12
SET_POINT = re.compile(r"(?<![a-z])(set[ _]?point|sp|ref|reference|target|goal|desired)(?![a-z])", re.IGNORECASE)
SET_POINT_COLOUR, LIMIT_COLOUR = 7, 8
TIME_UNITS = (("days", 86400.0), ("hours", 3600.0), ("minutes", 60.0), ("seconds", 1.0), ("milliseconds", 0.001))

Signal = dict[str, Any]


def at_work(cards: Mapping[str, Scorecard]) -> list[Block]:
    """`cards` are by label. The first chooses the episodes, and the others are drawn in on the same seeds."""
    card = next(iter(cards.values()))
    traced = {name: played for name, played in card.played.items() if played.traces}
    if not traced:
        return [Paragraph("No steps were stored. `reflectrl eval --trace` writes those of new episodes.")]
    by_mean = sorted(traced, key=lambda name: np.nanmean(card.only(name).returns))
    worst = min(traced, key=lambda name: traced[name].rank(traced[name].traces["worst"]["place"]))
    blocks: list[Block] = [
        Columns([_episode(cards, by_mean[len(by_mean) // 2], "median"), _episode(cards, worst, "worst")])
    ]
    if len(traced) > 1:
        for name in by_mean[:MAX_FOLDED_SCENARIOS]:
            blocks.append(
                Fold(f"In {name}", [Columns([_episode(cards, name, which) for which in ("median", "worst")])])
            )
    return blocks


def _episode(cards: Mapping[str, Scorecard], scenario: str, which: str) -> Stack:
    plays = {label: card.played[scenario] for label, card in cards.items()}
    traces = {label: played.traces[which] for label, played in plays.items() if which in played.traces}
    played, trace = next(iter(plays.values())), next(iter(traces.values()))
    earned, violation = played.returns[trace["place"]], -played.rank(trace["place"]).safety
    outcome = "the simulator failed" if earned is None else f"return {show(earned)}"
    outcome += f", violation {show(violation)}" if violation else ""
    title = f"{which.capitalize()} episode" + (f" in {scenario}" if scenario else "")
    followers = _followers(trace["signals"])
    places = [place for place in range(len(trace["signals"])) if place not in followers]
    return Stack(f"{title}: {outcome} (seed {trace['seed']})", [_chart(traces, place, followers) for place in places])


def _chart(traces: dict[str, Trace], place: int, followers: dict[int, int]) -> Chart:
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
    series.reverse()  # the first lies on top
    for set_point in (trace["signals"][one] for one, follower in followers.items() if follower == place):
        series.append(drawn(set_point["name"], set_point, "dashes", SET_POINT_COLOUR))
    series += [
        Series("limit", [0, end * scale], [level] * 2, "dashes", colour=LIMIT_COLOUR) for level in signal["limits"]
    ]
    name = signal["name"] + (f" ({signal['unit']})" if signal["unit"] else "")
    return Chart(name, unit, name, series, strip=True, span=(0, end * scale))


def _time_axis(step_seconds: float | None, steps: int) -> tuple[str, float]:
    """The largest unit of which the episode has a few, and a step's length in it."""
    if not step_seconds:
        return "steps", 1
    unit, seconds = next((pair for pair in TIME_UNITS if steps * step_seconds >= 4 * pair[1]), TIME_UNITS[-1])
    return unit, step_seconds / seconds


def _followers(signals: list[Signal]) -> dict[int, int]:
    """For each observation that is named as a set point, the one that should follow it: by name, else the nearest."""
    observed = {place: one for place, one in enumerate(signals) if one["role"] == "obs" and one["values"]}
    measured = [place for place, one in observed.items() if not SET_POINT.search(one["name"])]

    def mismatch(set_point: Signal, other: Signal) -> tuple[bool, bool, float]:
        is_namesake = SET_POINT.sub("", set_point["name"]).strip(" _.").casefold() == other["name"].casefold()
        gaps = np.interp(other["steps"], set_point["steps"], set_point["values"]) - other["values"]
        return not is_namesake, set_point["unit"] != other["unit"], float(np.abs(gaps).mean())

    return {
        place: min(measured, key=lambda other: mismatch(one, signals[other]))
        for place, one in observed.items()
        if measured and place not in measured and not one["limits"]
    }
