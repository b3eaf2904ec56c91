"""The learning curve of a search."""

from statistics import fmean

import numpy as np

from reflectrl.runs.blocks import Block, Chart, Paragraph, Series
from reflectrl.runs.numbers import show
from reflectrl.runs.stored import StoredRun

# By stored name: how a page calls a proposer, and its colour on every page.
PROPOSERS = {
    "search": ("model, searching", 0),
    "critic": ("model, as critic", 1),
    "cma": ("CMA-ES", 2),
    "ars": ("ARS", 3),
    "planner": ("model-based planning", 4),
    "warm-up": ("warm-up", 5),
    "idle": ("doing nothing", 5),
    "random": ("random", 6),
    "nes": ("NES", 9),
    "evidence": ("replayed for the critic", 8),
    "start": ("the start", 8),
    "blocks": ("building blocks", 4),
    "tuner": ("tuner", 2),
    "clearance": ("move to clear the limits", 6),
    "simplifier": ("simplifier", 3),
}
OTHER_COLOUR, BEST_COLOUR = 5, 7
DEPTH = 4  # the axis reaches this many times as far below the top as the median evaluation lies


def proposer_name(stored: str) -> str:
    return PROPOSERS.get(stored, (stored,))[0]


def learning_curve(run: StoredRun) -> list[Block]:
    points: dict[str, list[tuple[int, float]]] = {proposer: [] for proposer in PROPOSERS}
    best: list[tuple[int, float]] = []
    episodes = 0
    for entry in run.entries("evaluation", "iteration"):
        data = entry["data"]
        if entry["kind"] == "iteration":
            episodes = data["episodes"]  # also counts the episodes of failed policies, which have no returns
            best += [] if data["best"] is None else [(episodes, data["best"])]
            continue
        for proposer, result in zip(data["proposers"], data["results"], strict=True):
            episodes += len(result["returns"])
            if earned := [each for each in result["returns"] if each is not None]:
                points.setdefault(proposer, []).append((episodes, fmean(earned)))
    heights = np.array([height for pairs in points.values() for _, height in pairs])
    floor = _floor(heights, [height for _, height in best[-1:]])

    def drawn(pairs: list[tuple[int, float]]) -> tuple[list[int], list[float]]:
        return [x for x, _ in pairs], [max(y, floor) for _, y in pairs]

    series = [
        Series(proposer_name(name), *drawn(pairs), "points", colour=PROPOSERS.get(name, ("", OTHER_COLOUR))[1])
        for name, pairs in points.items()
    ]
    series.append(Series("best so far", *drawn(best), "steps", colour=BEST_COLOUR))
    blocks: list[Block] = [Chart("Each evaluation, by who proposed the policy", "episodes", "mean return", series)]
    if below := int((heights < floor).sum()):
        blocks.append(Paragraph(f"{below:,} evaluations, down to {show(heights.min())}, are drawn at {show(floor)}."))
    return blocks


def _floor(heights: np.ndarray, final: list[float]) -> float:
    """Where to cut the axis, so that a few disasters do not flatten the part that matters."""
    lower = heights[heights < heights.max()] if heights.size else heights
    if not lower.size:
        return -np.inf
    return float(heights.max() - DEPTH * (heights.max() - min([np.median(lower), *final])))
