"""An episode's signals over time: thinned for a report's chart, or complete as the rows of a CSV file."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from reflectrl.base.csv_files import inert
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.limits import Limits, Signal
from reflectrl.tasks.task import Task

MAX_POINTS = 400  # the most points that a trace keeps of one signal
MAX_OBSERVATIONS, MAX_ACTIONS = 12, 6  # the most that are traced, besides those that a limit names

Trace = dict[str, Any]


def trace_of(task: Task, limits: Limits, seed: int, path: Trajectory) -> Trace:
    """Return one episode's signals as plain data, with the names, units and limits that a chart needs.

    Step t runs from time t - 1 to time t.
    """
    facts, thresholds = task.facts, limits.thresholds()
    shown: list[Signal] = [("obs", place) for place in range(min(task.observation.size, MAX_OBSERVATIONS))]
    shown += [("action", place) for place in range(min(task.action.size, MAX_ACTIONS))]
    shown += [signal for signal, _ in thresholds] + [("info", key) for key in path.info]
    signals = []
    for role, key in dict.fromkeys(shown):
        if isinstance(key, str):
            name, unit, values, first = f"info.{key}", "", path.info[key], 1
        else:
            layout, units, table = {
                "obs": (task.observation, facts.observation_units, path.observations),
                "action": (task.action, facts.action_units, path.actions),
            }[role]
            name, unit, values, first = layout.names[key], "".join(units[key : key + 1]), table[:, key], 0
        levels = [level for signal, level in thresholds if signal == (role, key) and np.isfinite(level)]
        signals.append({"role": role, "name": name, "unit": unit, "limits": levels, **_thinned(values, first)})
    signals.append({"role": "reward", "name": "reward", "unit": "", "limits": [], **_thinned(path.rewards, 1)})
    return {"seed": seed, "step_seconds": facts.step_seconds, "signals": signals}


def _thinned(values: np.ndarray, first_step: int) -> dict[str, Sequence[float]]:
    """Return about `MAX_POINTS` points at most. Each stretch keeps its lowest and highest, so that no peak is lost."""
    places = np.flatnonzero(np.isfinite(values))
    if len(places) > MAX_POINTS:
        stretches = np.array_split(places, MAX_POINTS // 2)
        peaks = [stretch[pick(values[stretch])] for stretch in stretches for pick in (np.argmin, np.argmax)]
        places = np.unique([places[0], *peaks, places[-1]])
    return {"steps": (places + first_step).tolist(), "values": [float(f"{value:.6g}") for value in values[places]]}


class StepTable:
    """The CSV file of `eval --trace`. Each row is a step, with its observation, action, reward and next observation."""

    def __init__(self, task: Task, limits: Limits) -> None:
        self._limits, self._text = limits, io.StringIO()
        self._writer = csv.writer(self._text)
        seen = task.observation.names
        header = ["scenario", "episode", "seed", "t", *seen, *task.action.names, "reward"]
        header += [*(f"next_{name}" for name in seen), *(f"info.{key}" for key in limits.info_keys), "terminated"]
        self._writer.writerow(map(inert, [*header, *(f"margin: {text}" for text in limits.texts)]))
        self._episodes = 0

    def add(self, scenario: str, seed: int, path: Trajectory) -> None:
        """Append the steps of one episode."""
        steps = len(path.rewards)
        if steps:
            ended = (np.arange(1, steps + 1) == steps) & path.terminated
            info = [path.info[key] for key in self._limits.info_keys]
            margins = self._limits.margins(path.observations, path.actions, path.info)
            columns = [path.observations[:-1], path.actions, path.rewards, path.observations[1:], *info, ended, margins]
            for step, row in enumerate(np.column_stack(columns).tolist(), 1):
                self._writer.writerow([inert(scenario), self._episodes, seed, step, *row])
        self._episodes += 1

    def text(self) -> str:
        """Return the file's text."""
        return self._text.getvalue()
