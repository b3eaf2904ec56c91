"""Work out from the probes, the names and the units what a controller needs to know about the plant.

That is: which observations the commands move, which errors the reward penalises, the signs and dead times of the loops,
and any clocks or periodic disturbances.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reflectrl.policy_search.designs.plant_model import Dynamics, find_driven, fit, select
from reflectrl.policy_search.designs.signals import Actuator, Cycle, Error, Reading, Signal
from reflectrl.policy_search.designs.structure import Structure
from reflectrl.policy_search.designs.writer import rounded
from reflectrl.rollouts.check import history_helps
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.set_points import find_set_points
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task

LEAST_SHARE = 0.3  # the least share of a series' variance that a sine must explain
LEAST_TURNS, LEAST_PERIOD = 1.8, 4


def clock(episodes: Sequence[Trajectory], index: int) -> tuple[float, Cycle | None] | None:
    """Return the tick of an observation that counts time, and its cycle if it wraps. None if it is not a clock."""
    changes = np.concatenate([np.diff(each.observations[:, index]) for each in episodes])
    tick = np.median(changes)
    is_tick = abs(changes - tick) <= 0.01 * abs(tick)
    if not tick or is_tick.mean() < 0.7:
        return None
    wraps = changes[~is_tick & (changes * tick < 0)]
    if not len(wraps):
        return (float(tick), None) if is_tick.mean() > 0.95 else None
    period = abs(np.median(wraps) - tick)
    return (float(tick), Cycle(index, float(f"{period:.5g}"))) if np.ptp(wraps) <= 0.02 * period else None


def find_period(series: Sequence[np.ndarray]) -> float | None:
    """Return the period, in steps, of a sinusoid that explains much of the detrended series, or None.

    The phase may differ between the series.
    """
    longest = max(map(len, series))
    if longest < 2 * LEAST_TURNS * LEAST_PERIOD:
        return None
    values = np.column_stack([each for each in series if len(each) == longest])
    steps = np.arange(longest)
    trend = np.linalg.qr(np.vander(steps / longest, 3))[0]
    values = values - trend @ (trend.T @ values)
    periods = 1 / np.linspace(LEAST_TURNS / longest, 1 / LEAST_PERIOD, 6 * longest)
    angles = 2 * np.pi * steps / periods[:, None]
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    waves = np.linalg.qr(waves - trend @ (trend.T @ waves))[0]
    shares = ((waves.transpose(0, 2, 1) @ values) ** 2).sum(axis=(1, 2)) / ((values**2).sum() + 1e-300)
    best = int(np.argmax(shares))
    if best == 0 or shares[best] < LEAST_SHARE:  # the slowest sine fits any drift, so it shows no period
        return None
    period = float(periods[best])
    return float(round(period)) if abs(period - round(period)) < 0.1 * period**2 / longest else round(period, 2)


MAX_STEPS = 1_500  # the most steps on which the rewards are regressed
TARGETS = 17  # the number of target values that are tried for each observation


def named_pairs(observation: Layout, units: Sequence[str]) -> list[Error]:
    """Return the tracking errors that names and units suggest. Among equals, a set point's own bounds decide."""
    bounds = list(zip(observation.low, observation.high, strict=True))
    pairs = []
    for set_point, followers in find_set_points(observation.names, units).items():
        alike = [index for index in followers if bounds[index] == bounds[set_point]]
        pairs += [Error((index,), reference=set_point) for index in alike or followers]
    return pairs


def find_goals(
    episodes: Sequence[Trajectory], driven: Sequence[int], others: Sequence[int], named: Sequence[Error], most: int
) -> dict[Signal, float]:
    """Return the errors that the reward penalises, each with its share of the explained cost.

    The reward is regressed on several cost shapes of each candidate error. `driven` are the observations that the
    commands move, `others` are possible references, and the `named` errors win near ties.
    """
    # The last reward of a failed episode is a penalty for something else.
    kept = [(each, len(each.rewards) - each.terminated) for each in episodes]
    rewards = np.concatenate([each.rewards[:steps] for each, steps in kept])
    if len(rewards) < 10 or not driven or np.ptp(rewards) == 0:
        return {}
    rows = np.unique(np.linspace(0, len(rewards) - 1, MAX_STEPS).astype(int))
    observations = np.vstack([each.observations[1 : steps + 1] for each, steps in kept])[rows]
    effort = np.vstack([_effort(each.actions)[:steps] for each, steps in kept])[rows]

    near = observations[rewards[rows] >= np.quantile(rewards[rows], 0.75)]
    signals = [signal for index in driven for signal in _errors(index, near[:, index], driven, others)]
    errors = np.column_stack([signal.series(observations) for signal in signals])
    sizes = abs(errors)
    # Candidate shapes of the cost: growing faster than the error, in step with it, more slowly, or on one side.
    shapes = [
        sizes**2,
        sizes,
        np.log(sizes + 0.05 * sizes.mean(axis=0) + 1e-300),
        sizes + 0.7 * errors,
        sizes - 0.7 * errors,
    ]
    columns, signals = np.hstack(shapes), signals * len(shapes)
    favour = np.array([1.3 if signal in named else 1.0 if _has_target(signal) else 1.1 for signal in signals])
    groups = [signal.index for signal in signals]
    chosen = select(columns, rewards[rows], effort, groups, most=most, favour=favour, sign=-1)

    costs = columns[:, chosen]
    coefficients = fit(np.column_stack([costs, effort, np.ones(len(rows))]), rewards[rows])[0]
    shares = np.maximum(-coefficients[: len(chosen)] * costs.std(axis=0), 0)
    return {signals[place]: float(share / shares.sum()) for place, share in zip(chosen, shares, strict=True) if share}


def _effort(actions: np.ndarray) -> np.ndarray:
    """Return columns for the usual costs of commands, so that these are not attributed to an observation."""
    centred, changes = actions - actions.mean(axis=0), np.diff(actions, axis=0, prepend=actions[:1])
    return np.hstack([centred, centred**2, abs(actions), abs(changes), changes**2])


def _errors(index: int, values: np.ndarray, driven: Sequence[int], others: Sequence[int]) -> list[Signal]:
    """Return an observation's candidate errors: from each other observation, from zero, and from fixed targets."""
    spread = values.std() or 1.0
    targets = np.quantile(values, np.linspace(0, 1, TARGETS))
    return [
        *(Error((index,), reference=other) for other in [*others, *(each for each in driven if each > index)]),
        *([Reading(index)] if targets[0] - spread <= 0 <= targets[-1] + spread else []),
        *(Error((index,), target=rounded(target, spread), leeway=spread) for target in targets),
    ]


def _has_target(signal: Signal) -> bool:
    return isinstance(signal, Error) and signal.reference is None


MAX_SIGNALS = 24  # later entries of a longer observation are left to the search without memory
MAX_MODELLED_ACTUATORS = 8
LEAST_STEPS = 12  # the fewest probed steps from which anything is measured
MAX_UNORDERED = 8  # more choices than this are taken to be in order already


class Evidence:
    """What is known about the plant, from which designs are built.

    A rig that reports only returns gives no probes. Then `is_measured` is false, and scales come from the spaces'
    bounds.
    """

    dynamics: Dynamics | None
    outside: list[Reading]

    def __init__(
        self, task: Task, actuators: Sequence[Actuator], probes: Sequence[Trajectory], earlier: "Evidence | None" = None
    ) -> None:
        """Analyse the probes. Closed-loop probes confuse cause and effect, so they reuse the analysis `earlier`."""
        self.observation, self.action = task.observation, task.action
        self.is_measured = sum(len(each.rewards) for each in probes) >= LEAST_STEPS
        self.actuators = tuple(
            _ordered(each, probes) if self.is_measured and not earlier else each for each in actuators
        )
        self.episodes = self.in_ranks(probes) if self.is_measured else [_synthetic_episode(task, actuators)]
        self.steps = max(len(each.rewards) for each in self.episodes)
        self._seen = np.vstack([each.observations for each in self.episodes])
        self.hides_state = history_helps(probes)
        named = named_pairs(task.observation, task.facts.observation_units)

        used = self._distinct(first=[index for pair in named for index in (pair.index, pair.reference or 0)])
        self._clocks = {index: found for index in used if (found := clock(self.episodes, index))}
        modelled = [index for index in used if index not in self._clocks]
        references = {pair.reference for pair in named}
        if earlier:
            driven = [i for i in modelled if earlier.dynamics and Reading(i) not in earlier.outside]
        else:
            is_modelled = self.is_measured and len(actuators) <= MAX_MODELLED_ACTUATORS
            driven = find_driven(self.episodes, self.actuators, modelled) if is_modelled else []
        self.dynamics = Dynamics(self.episodes, self.actuators, modelled, driven) if driven else None
        driven = driven or [index for index in modelled if index not in references]
        readings = readings_in(self.episodes, used)
        self.driven = [each for each in readings if each.index in driven]  # what the commands move
        self.outside = [each for each in readings if each.index not in driven]  # references, disturbances, clocks
        self.clocks = [each for each in readings if each.index in self._clocks]

        constants = np.flatnonzero(np.ptp(self._seen, axis=0) == 0)[:MAX_SIGNALS].tolist()
        others = [index for index in modelled if index not in driven] + constants
        self.goals = find_goals(self.episodes, driven, others, named, most=min(len(actuators) + 3, 8))
        self.goals = self.goals or {pair: 1.0 for pair in named if pair.index in driven}
        stocks = {each: self._stock(each, modelled) for each in self.actuators if self.dynamics}
        self.stocks = {actuator: stock for actuator, stock in stocks.items() if stock}

    def blank(self) -> Structure:
        """Return a structure with no terms."""
        return Structure(self.observation, self.action, self.actuators)

    def in_ranks(self, episodes: Sequence[Trajectory]) -> list[Trajectory]:
        """Return the episodes with each discrete action replaced by its rank among the actuator's choices."""
        ranked = [replace(each, actions=each.actions.copy()) for each in episodes]
        for episode in ranked:
            for each in self.actuators:
                if each.choices:
                    taken = episode.actions[:, each.index].astype(int) - min(each.choices)
                    episode.actions[:, each.index] = np.argsort(each.choices)[taken]
        return ranked

    def progress(self, value: float, steps: float) -> float:
        """Return the reward per step of this return, on a scale from the probes' mean reward (0) to their best (1)."""
        rewards = np.concatenate([each.rewards for each in self.episodes])
        return float((value / steps - rewards.mean()) / (rewards.max() - rewards.mean())) if np.ptp(rewards) else 0.0

    def spread(self, signal: Signal) -> float:
        """Return the signal's standard deviation in the probes, or 1 if it is constant."""
        return float(signal.series(self._seen).std()) or 1.0

    def effect(self, actuator: Actuator, signal: Signal) -> float:
        """Return the signal's mean response to a full-size probe step, in standard deviations; 0 if unknown."""
        return float(self._response(actuator, signal).mean()) * actuator.reach / self.spread(signal)

    def lag(self, actuator: Actuator, signal: Signal) -> int:
        """Return the dead time: the steps until the signal's step response reaches half its steepest slope."""
        speed = abs(np.diff(self._response(actuator, signal), prepend=0))
        return int(np.argmax(speed >= speed.max() / 2))

    def cycles(self, episodes: Sequence[Trajectory]) -> list[Cycle]:
        """Return the cycles of clocks that wrap, or else a period found in an outside signal, a goal or the rewards."""
        wrapping = [cycle for _, cycle in self._clocks.values() if cycle]
        if wrapping or not self.is_measured:
            return wrapping
        signals = [*(each for each in self.outside if each not in self.clocks), *self.goals]
        series = [[signal.series(each.observations) for each in episodes] for signal in signals]
        # A periodic price that is not observed still shows in the reward for a command.
        series.append([each.rewards * np.sign(each.actions[:, 0] - self.actuators[0].centre) for each in episodes])
        period = next(filter(None, map(find_period, series)), None)
        index, (tick, _) = next(iter(self._clocks.items()), (None, (1.0, None)))
        return [Cycle(index, float(f"{period * abs(tick):.5g}"))] if period else []

    def _response(self, actuator: Actuator, signal: Signal) -> np.ndarray:
        steps = min(max(self.steps // 2, 2), 60)
        return self.dynamics.step_response(actuator, signal, steps) if self.dynamics else np.zeros(steps)

    def _distinct(self, first: Sequence[int]) -> list[int]:
        """Return the observations that vary and are not copies of others. Those in `first` are preferred."""
        kept: dict[int, np.ndarray] = {}
        for index in dict.fromkeys([*first, *range(self.observation.size)]):
            values = self._seen[:, index]
            if len(kept) < MAX_SIGNALS and np.ptp(values):
                shape = (values - values.mean()) / values.std()
                if all(abs(shape @ other) < 0.99999 * len(shape) for other in kept.values()):
                    kept[index] = shape
        return sorted(kept)

    def _stock(self, actuator: Actuator, modelled: Sequence[int]) -> Error | None:
        """Return the inventory position, if there is one: a sum of observations that grows by what is commanded."""
        indices = np.array(modelled)
        changes = np.vstack([np.diff(each.observations[:, indices], axis=0) for each in self.episodes])
        sent = np.concatenate([each.actions[:, actuator.index] for each in self.episodes])
        columns, rows = np.column_stack([changes, np.ones(len(sent))]), np.ones(len(sent), bool)
        for _ in range(6):  # refit, leaving out the steps at which less was delivered than was asked for
            weights, left = fit(columns[rows], sent[rows])
            shortfalls = sent - columns @ weights
            rows = shortfalls <= np.quantile(shortfalls, 0.7)
        signs = np.where(abs(abs(weights[:-1]) - 1) < 0.35, np.sign(weights[:-1]), 0)
        added, subtracted = indices[signs > 0].tolist(), indices[signs < 0].tolist()
        if len(added) < 2 or left.var() > sent.var() / 4:
            return None
        stock = Error(tuple(added), tuple(subtracted))
        # The intercept is the outflow in one step, and each stage of the supply chain should hold about that much.
        target = weights[-1] * len(added) if weights[-1] > 0.01 * sent.std() else -_typical_value(self.episodes, stock)
        return replace(stock, target=rounded(target, self.spread(stock)), leeway=self.spread(stock))


def readings_in(episodes: Sequence[Trajectory], indices: Sequence[int]) -> list[Reading]:
    """Return these observations as readings, centred on their typical values unless those are near zero."""
    spreads = np.vstack([each.observations for each in episodes]).std(axis=0)
    readings = []
    for index in indices:
        usual, spread = _typical_value(episodes, Reading(index)), spreads[index]
        readings.append(Reading(index, rounded(usual, spread or abs(usual)) if abs(usual) > spread / 2 else 0.0))
    return readings


def _typical_value(episodes: Sequence[Trajectory], signal: Signal) -> float:
    """Return the signal's mean over the better-rewarded half of the steps, which estimates the operating point."""
    rewards = np.concatenate([each.rewards for each in episodes])
    values = np.concatenate([signal.series(each.observations[1:]) for each in episodes])
    return float(values[rewards >= np.median(rewards)].mean())


def _ordered(actuator: Actuator, probes: Sequence[Trajectory]) -> Actuator:
    """Return the actuator with its choices sorted by their effect, if that clearly differs from their numbering."""
    taken = np.concatenate([each.actions[:, actuator.index] for each in probes])
    if not 2 < len(actuator.choices) <= MAX_UNORDERED or len(set(taken)) < len(actuator.choices):
        return actuator
    changes = np.vstack([np.diff(each.observations, axis=0) for each in probes])
    changes = (changes - changes.mean(axis=0)) / (changes.std(axis=0) + 1e-300)
    effects = np.linalg.svd([changes[taken == each].mean(axis=0) for each in actuator.choices], full_matrices=False)
    scores = effects.U[:, 0] * effects.S[0]
    noise = 4 * np.sqrt(len(scores) / len(taken))
    if np.diff(scores).min() > -noise or np.diff(scores).max() < noise:
        return actuator
    return replace(actuator, choices=tuple(actuator.choices[place] for place in np.argsort(scores)))


def _synthetic_episode(task: Task, actuators: Sequence[Actuator]) -> Trajectory:
    """Return a made-up episode with values from across the bounds, which gives each block a scale without probes."""
    steps, random = min(task.max_steps, 200) + 1, np.random.default_rng(0)
    middle, half = _middle_and_half(task.observation)
    draws = random.uniform(-1, 1, (steps + 1, task.observation.size))
    commands = np.column_stack([each.centre + each.reach * random.uniform(-1, 1, steps) for each in actuators])
    return Trajectory(middle + half / 2 * (draws - draws.mean(axis=0)), commands, np.zeros(steps), False)


def _middle_and_half(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    is_bounded = np.isfinite(layout.high - layout.low)
    low, high = np.where(is_bounded, layout.low, -2), np.where(is_bounded, layout.high, 2)
    return (low + high) / 2, (high - low) / 2
