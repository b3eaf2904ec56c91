"""An episode as a model can read it: few steps, chosen where something happens, with a name on every number."""

import math
from collections.abc import Callable

import numpy as np

from reflectrl.models.tokens import estimate_tokens
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task

MAX_ROWS = 45
FIRST_ROWS = 3  # in a row, so that what one step does can be seen
NEGLIGIBLE = 0.01  # of a signal's range


def telling_steps(signals: np.ndarray, room: int, events: list[int]) -> list[int]:
    """The events and the ends, then each time the step that straight lines through those so far miss the most."""
    length = len(signals)
    spans = np.ptp(signals, axis=0)
    scaled = signals / np.where(spans > 0, spans, 1.0)
    kept = sorted([*dict.fromkeys([length - 1, *events, *range(min(FIRST_ROWS, length))])][:room])
    while len(kept) < min(room, length):
        lines = np.column_stack([np.interp(np.arange(length), kept, column[kept]) for column in scaled.T])
        missed = np.linalg.norm(scaled - lines, axis=1)
        if missed.max() < NEGLIGIBLE:
            break
        # Weighing by the gap keeps a stretch that chatters from taking every row.
        gaps = np.diff([-1, *kept])[np.searchsorted(kept, np.arange(length))]
        kept = sorted([*kept, int((missed * np.sqrt(gaps)).argmax())])
    return kept


def describe_trace(label: str, path: Trajectory, task: Task, limits: Limits, tokens: int) -> str:
    length = len(path.rewards)
    observations, last = _named(task.observation, path.observations), length - 1
    actions, earned = _named(task.action, path.actions), np.cumsum(path.rewards)
    info = [(f"info.{key}", _formatter(values), values) for key, values in path.info.items()]
    reward, total = _formatter(path.rewards), _formatter(earned)
    broken = limits.margins(path.observations, path.actions, path.info) < 0
    breaches = [(text, np.flatnonzero(steps)) for text, steps in zip(limits.texts, broken.T, strict=True)]
    notes = [
        f"It broke `{text}` in {len(steps)} steps, first with the action of t={steps[0] + 1}."
        for text, steps in breaches
        if len(steps)
    ]
    events = [min(int(steps[0]) + later, last) for _, steps in breaches if len(steps) for later in (0, 1, 2)]
    events += range(max(last - FIRST_ROWS, 0), last) if path.terminated else []

    def row(step: int) -> str:
        told = "".join(f" {name}={text(values[step])}" for name, text, values in info)
        outcome = f"reward={reward(path.rewards[step])} return={total(earned[step])}{told}"
        return f"t={step + 1}: {observations(step)} -> {actions(step)} | {outcome}"

    cause = "the environment terminated it" if path.terminated else "it reached the time limit"
    ending = [f"After {length} steps {cause}, at {observations(length)}.", *notes]
    room = (tokens - estimate_tokens(" ".join(ending)) - 20) // (estimate_tokens(row(last)) + 2)
    signals = np.column_stack([path.observations[:-1], path.actions, path.rewards])
    steps = telling_steps(signals, min(max(room, 1), MAX_ROWS), events)
    sample = f"; {len(steps)} of its steps, where most changes" if len(steps) < length else ""
    return "\n".join([f"{label} episode (return {earned[-1]:.5g}{sample})", *map(row, steps), *ending])


def _named(layout: Layout, rows: np.ndarray) -> Callable[[int], str]:
    if layout.choice_names:
        return lambda step: layout.choice_names[int(rows[step, 0] - layout.low[0])]
    columns = [(name, _formatter(column), column) for name, column in zip(layout.names, rows.T, strict=True)]
    return lambda step: " ".join(f"{name}={text(column[step])}" for name, text, column in columns)


def _formatter(values: np.ndarray) -> Callable[[float], str]:
    """To a thousandth of the signal's range: 326.07 keeps its digits, and a settled 1e-11 reads as 0."""
    values = values[np.isfinite(values)]
    span = float(np.ptp(values) or np.abs(values).max()) if len(values) else 0.0
    decimals = 3 - math.floor(math.log10(span)) if 0 < span < math.inf else 0
    return lambda value: f"{round(float(value), max(decimals, 0)) + 0.0:.10g}"
