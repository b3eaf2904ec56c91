"""Work out from the probes, the names and the units what a controller needs to know about the plant.

That is: which observations the commands move and how, what the reward charges for, and any clocks, periodic
disturbances or stocks. Probes come in pairs, which play opposite random commands from one seed. A pair's difference is
the plant's response, free of loads and noise, and its mean is the episode without the random commands.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment

from reflectrl.identification.regression import RIDGE, TINY, fit
from reflectrl.identification.state_space import TOLERANCE, Record, StateSpace, fit_state_space, responds
from reflectrl.policy_search.designs.blocks import Schedule
from reflectrl.policy_search.designs.constants import FEW_ACTUATORS, ITERATIONS, MADE_UP_STEPS, SMALL
from reflectrl.policy_search.designs.cost import CLEAR, Cost, find_goals, named_pairs
from reflectrl.policy_search.designs.signals import Actuator, Cycle, Error, Reading, Signal
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.writer import rounded
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.task import Task

Pair = tuple[Trajectory, Trajectory]

LEAST_SHARE = 0.3  # the least share of a series' variance that a sine must explain (varied)
LEAST_TURNS, LEAST_PERIOD = 1.8, 4  # the fewest periods in an episode, and steps in a period (varied)
PERIODS_PER_STEP = 6  # a limit of precision: the periods that are tried, for each step of an episode
ALIKE = 1e-3  # a limit of precision: the share by which single-precision readings of one quantity may differ


def is_clock(episodes: Sequence[Trajectory], index: int) -> bool:
    """Return whether an observation counts time: it nearly always moves by one tick, unless it wraps."""
    changes = np.concatenate([np.diff(each.observations[:, index]) for each in episodes])
    if not (tick := np.median(changes)):
        return False
    ticks = changes / tick
    return bool((abs(ticks[ticks > -2] - 1) > ALIKE).mean() < SMALL)


def find_period(series: Sequence[np.ndarray]) -> float | None:
    """Return the period, in steps, of a sinusoid that explains much of the detrended series, or None.

    The phase may differ between the series.
    """
    longest = max(map(len, series))
    if longest < 2 * LEAST_TURNS * LEAST_PERIOD:
        return None
    values = np.column_stack([each for each in series if len(each) == longest])
    steps = np.arange(longest)
    trend = np.linalg.qr(np.polynomial.polynomial.polyvander(steps / longest, 2))[0]
    values = values - trend @ (trend.T @ values)
    periods = 1 / np.linspace(LEAST_TURNS / longest, 1 / LEAST_PERIOD, PERIODS_PER_STEP * longest)
    angles = math.tau * steps / periods[:, None]
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    waves = np.linalg.qr(waves - trend @ (trend.T @ waves))[0]
    shares = ((waves.transpose(0, 2, 1) @ values) ** 2).sum(axis=(1, 2)) / ((values**2).sum() + TINY)
    best = int(np.argmax(shares))
    if best == 0 or shares[best] < LEAST_SHARE:  # the slowest sine fits any drift, so it shows no period
        return None
    period = float(periods[best])
    return float(round(period)) if abs(period - round(period)) < SMALL * period**2 / longest else round(period, 2)


MAX_SIGNALS, MAX_MODELLED_ACTUATORS = 48, 12  # limits of size: larger plants are left to the search without memory
MAX_UNORDERED = 8  # a limit of size: more choices than this are taken to be in order already
LEAST_STEPS = 12  # the fewest probed steps from which anything is measured (varied)
EXPLAINED = 0.5  # the share of a variance that a model or a fitted cost must explain (varied)
MAX_GROWTH = 100  # an unstable plant's responses are fitted until they have grown by this factor (varied)
SPARE_GOALS = 3  # the goals that a plant may have beyond one for each command (varied)
DELIVERED = 0.7  # the share of the orders that a supply chain is taken to deliver in full (varied)
NEARLY_ONE = 0.35  # a fitted weight within this of 1 or -1 makes a reading part of a stock (varied)


class Evidence:
    """What is known about the plant, from which designs are built.

    A rig that reports only returns gives no probes. Then `is_measured` is false, and scales come from the spaces'
    bounds.
    """

    driven: list[Reading]  # the observations that the commands move
    outside: list[Reading]  # the others: references, disturbances and clocks
    episodes: list[Trajectory]

    def __init__(
        self,
        task: Task,
        actuators: Sequence[Actuator],
        pairs: Sequence[Pair],
        earlier: "Evidence | None" = None,
        single: Trajectory | None = None,
    ) -> None:
        """Analyse the probes. Closed-loop probes confuse cause and effect, so they reuse the analysis `earlier`."""
        self.observation, self.action, self._task = task.observation, task.action, task
        self.max_steps = task.max_steps
        probes = [each for pair in pairs for each in pair] + ([single] if single else [])
        self.is_measured, self.is_open_loop = sum(len(each.rewards) for each in probes) >= LEAST_STEPS, not earlier
        self.actuators = tuple(
            _ordered(each, probes) if self.is_measured and not earlier else each for each in actuators
        )
        self.episodes = self.in_ranks(probes) if self.is_measured else [_synthetic_episode(task, actuators)]
        self._pairs = [*zip(self.episodes[::2], self.episodes[1::2], strict=False)]
        self.means = [_combined(pair, 1) for pair in self._pairs]
        self.steps = max(len(each.rewards) for each in self.episodes)
        self._seen = np.vstack([each.observations for each in self.episodes])
        named = named_pairs(task.observation, task.facts.observation_units)

        used = self._distinct(first=[index for pair in named for index in (pair.index, pair.reference or 0)])
        modelled = [index for index in used if not is_clock(self.episodes, index)]
        self._differences = [(e.actions, e.observations[:-1]) for e in (_combined(pair, -1) for pair in self._pairs)]
        if earlier:
            moved = [index for index in modelled if earlier.is_modelled and Reading(index) not in earlier.outside]
        else:
            is_small = len(actuators) <= MAX_MODELLED_ACTUATORS and task.observation.size <= MAX_SIGNALS
            moved = [index for index in modelled if is_small and self._pairs and responds(self._differences, index)]
        self.is_modelled: bool = bool(moved and self._pairs)
        driven = moved or [index for index in modelled if index not in {pair.reference for pair in named}]
        readings = readings_in(self.episodes, used)
        self.driven = [each for each in readings if each.index in driven]
        self.outside = [each for each in readings if each.index not in driven]
        self.clocks = [each for each in readings if each.index not in modelled]

        constants = np.flatnonzero(np.ptp(self._seen, axis=0) == 0)[:MAX_SIGNALS].tolist()
        others = [index for index in modelled if index not in driven] + constants
        self._rewarded = self.episodes + (earlier.episodes if earlier and not earlier.is_unstable else [])
        most = min(len(actuators), MAX_MODELLED_ACTUATORS) + SPARE_GOALS
        self.goals = find_goals(self._rewarded, driven, others, named, most)
        self.goals = self.goals or {pair: 1.0 for pair in named if pair.index in driven}
        stocks = {each: self._stock(each, modelled) for each in self.actuators if moved}
        self.stocks = {actuator: stock for actuator, stock in stocks.items() if stock}

    @cached_property
    def responses(self) -> list[Record]:
        """Each pair's difference in the commands and the driven readings, until a goal's reading saturates."""
        indices, watched = [each.index for each in self.driven], [each.index for each in self.goals]
        low, high = self._seen[:, watched].min(axis=0), self._seen[:, watched].max(axis=0)
        ends = []
        for pair, (commands, _) in zip(self._pairs, self._differences, strict=True):
            values = np.array([each.observations[: len(commands), watched] for each in pair])
            is_pinned = ((values == low) | (values == high)) & (values != values[:, :1])
            stays = (is_pinned[:, 1:] & is_pinned[:, :-1]).any(axis=(0, 2))
            ends.append(stays.argmax() if stays.any() else len(commands))
        if np.median(ends) < LEAST_STEPS:  # such a reading is a switch or a stock, and does not saturate by accident
            ends = [self.steps] * len(ends)
        return [(u[:end], y[:end, indices]) for (u, y), end in zip(self._differences, ends, strict=True)]

    @property
    def model(self) -> StateSpace | None:
        """The model from the commands, after any `schedules`, to the driven readings."""
        return self._fitted[0]

    @property
    def schedules(self) -> dict[Term, float]:
        """The terms that undo a variation of the plant's gain with an outside signal, with their gains."""
        return self._fitted[1]

    @property
    def is_unstable(self) -> bool:
        return bool(self.model and self.model.unstable_poles(self.steps))

    @property
    def has_good_model(self) -> bool:
        return bool(self.model and 1 - self.model.misfit**2 > EXPLAINED)

    @property
    def is_linear(self) -> bool:
        """Whether the probes show a stable plant with continuous commands, whose model and cost explain them."""
        has_failed = self.is_unstable or any(each.terminated for each in self.episodes)
        return self.has_good_model and bool(self.cost) and not has_failed and not any(self.action.counts)

    @cached_property
    def gain_factors(self) -> np.ndarray:
        """The plant's gain in each pair, over the model's."""
        return self.model.gain_factors(self._scheduled(self.schedules)) if self.model else np.ones(len(self.means))

    @cached_property
    def cost(self) -> Cost | None:
        """The cost of a step, or None if errors, moves and commands do not explain the rewards."""
        if not (self.is_modelled and self.goals and any(len(set(each.rewards[1:-1])) > 1 for each in self._rewarded)):
            return None
        cost = Cost.fitted(self._rewarded, [*self.goals], self.actuators, [each.index for each in self.driven])
        return cost if cost.explained > EXPLAINED and cost.weights[:, : len(self.goals)].any() else None

    def plant_gains(self, episode: Trajectory, schedules: dict[Term, float]) -> np.ndarray:
        """Return the factor on the plant's gain that these schedules undo, for each step and each command."""
        exponents = np.zeros(episode.actions.shape)
        for (actuator, block), gain in schedules.items():
            exponents[:, actuator.index] -= gain * block.series(episode)
        return np.exp(exponents.clip(-np.log(MAX_GROWTH), np.log(MAX_GROWTH)))

    def blank(self) -> Structure:
        """Return a structure with no terms."""
        return Structure(self.observation, self.action, self.actuators, step_seconds=self._task.facts.step_seconds)

    def possible_schedules(self) -> list[tuple[Actuator, Schedule]]:
        """Return a gain schedule for each actuator on each outside reading, over the range that was seen."""
        blocks = []
        for reading in (each for each in self.outside if each not in self.clocks):
            values = self._seen[:, reading.index]
            low, high = (rounded(each, np.ptp(values)) for each in (values.min(), values.max()))
            blocks += [Schedule(reading, is_power, low, high) for is_power in {False, low > 0}]
        return [*product(self.actuators, blocks)]

    @cached_property
    def _fitted(self) -> tuple[StateSpace | None, dict[Term, float]]:
        """The model and its schedules. Each pass adds the schedule that explains most, and fits the model again."""
        model, schedules = fit_state_space(self.responses) if self.is_modelled else None, dict[Term, float]()
        if model and self.is_open_loop and model.unstable_poles(self.steps):
            end = max(round(np.log(MAX_GROWTH) / np.log(abs(model.poles).max())), LEAST_STEPS)
            return fit_state_space([(u[:end], y[:end]) for u, y in self.responses]) or model, schedules
        terms = [Term(*each) for each in self.possible_schedules()] if len(self.actuators) <= FEW_ACTUATORS else []
        while model and terms and model.misfit > TOLERANCE:
            misfit, tried = min((self._with_term(model, schedules, each) for each in terms), key=lambda each: each[0])
            if misfit > model.misfit - TOLERANCE:
                break
            if not ((better := fit_state_space(self._scheduled(tried))) and better.misfit < model.misfit):
                break
            model, schedules = better, tried
        return model, schedules

    def _with_term(
        self, model: StateSpace, schedules: dict[Term, float], term: Term
    ) -> tuple[float, dict[Term, float]]:
        """Return the misfit and the schedules after Gauss-Newton steps in this term's gain and the model's own."""
        tried = {term: 0.0} | schedules
        for _ in range(ITERATIONS // 2):
            records = self._scheduled(tried)
            inputs = [u for u, _ in records]
            slopes = [
                u * np.log(self.plant_gains(e, {term: 1.0}))[: len(u)] for u, e in zip(inputs, self.means, strict=True)
            ]
            columns = np.column_stack([model.input_effect(records, each).ravel() for each in (slopes, inputs)])
            (step, more), left = fit(columns, model.errors(records).ravel())
            tried[term], model = tried[term] + float(step), replace(model, b=model.b * (1 + more))
        return float(np.sqrt((left**2).sum() / sum(y.size for _, y in records))), tried

    def _scheduled(self, schedules: dict[Term, float]) -> list[Record]:
        """Return the responses, with each command times the plant's gain at that step."""
        both = zip(self.responses, self.means, strict=True)
        return [(u * self.plant_gains(mean, schedules)[: len(u)], y) for (u, y), mean in both]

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
        return float(self.response(actuator, signal).mean()) * actuator.reach / self.spread(signal)

    def lag(self, actuator: Actuator, signal: Signal) -> int:
        """Return the dead time: the steps until the signal's step response reaches half its steepest slope."""
        speed = abs(np.diff(self.response(actuator, signal), prepend=0))
        return int(np.argmax(speed >= speed.max() / 2))

    def pairings(self) -> list[dict[Actuator, tuple[Signal, float]]]:
        """Return the signal that each actuator should control, with its gain's sign; without a model, guesses."""
        signals: list[Signal] = [*self.goals] or [*self.driven]
        actuators = self.actuators
        if not signals:
            return [{}]
        if not self.model:
            return [
                {each: (signals[(each.index + shift) % len(signals)], signs[each.index % 2]) for each in actuators}
                for shift in range(min(len(signals), FEW_ACTUATORS))
                for signs in product((1.0, -1.0), repeat=min(len(actuators), 2))
            ]
        effects = np.array([[self.effect(each, signal) for signal in signals] for each in actuators])
        # The largest product of effects: for two loops, this is the pairing by relative gain.
        merits = np.log(abs(effects) + RIDGE) + np.log([self.goals.get(signal, 1.0) for signal in signals])
        places = merits.argmax(axis=1)
        rows, columns = linear_sum_assignment(merits, maximize=True)
        places[rows] = columns
        return [{a: (signals[p], -np.copysign(1, effects[a.index, p])) for a, p in zip(actuators, places, strict=True)}]

    def cycle(self, episodes: Sequence[Trajectory]) -> Cycle | None:
        """Return the cycle of a clock that wraps, or else a period in an outside signal, a goal or the rewards."""
        index, tick = None, 1.0
        for clock in reversed(self.clocks):
            changes = np.concatenate([np.diff(each.observations[:, clock.index]) for each in episodes])
            index, tick = clock.index, np.median(changes) or 1.0
            if (wraps := changes[changes / tick <= -2]).size:
                return Cycle(index, rounded(period := abs(np.median(wraps) - tick), period * ALIKE))
        signals = [*(each for each in self.outside if each not in self.clocks), *self.goals]
        series = [[signal.series(each.observations) for each in episodes] for signal in signals]
        # A periodic price that is not observed still shows in the reward for a command.
        series.append([each.rewards * (each.actions[:, 0] - self.actuators[0].centre) for each in episodes])
        steps = next(filter(None, map(find_period, series)), None)
        return Cycle(index, rounded(period := steps * abs(tick), period * ALIKE)) if steps else None

    def response(self, actuator: Actuator, signal: Signal) -> np.ndarray:
        """Return the signal's change at each step after the command rises by one of its own units; 0 if unknown."""
        return np.asarray(signal.series(self._step_responses[..., actuator.index]) - signal.series(0 * self._seen[:1]))

    @cached_property
    def _step_responses(self) -> np.ndarray:
        responses = np.zeros((max(self.steps // 2, 2), self.observation.size, len(self.actuators)))
        if self.model:
            responses[:, [each.index for each in self.driven]] = self.model.step_response(len(responses))
        return responses

    def _distinct(self, first: Sequence[int]) -> list[int]:
        """Return the observations that vary and are not copies of others. Those in `first` are preferred."""
        kept: dict[int, np.ndarray] = {}
        for index in dict.fromkeys([*first, *range(self.observation.size)]):
            values = self._seen[:, index]
            if len(kept) < MAX_SIGNALS and np.ptp(values):
                shape = (values - values.mean()) / values.std()
                if all(min((shape - other).std(), (shape + other).std()) > ALIKE for other in kept.values()):
                    kept[index] = shape
        return sorted(kept)

    def _stock(self, actuator: Actuator, modelled: Sequence[int]) -> Error | None:
        """Return the inventory position, if there is one: a sum of observations that grows by what is commanded."""
        indices = np.array(modelled)
        changes = np.vstack([np.diff(each.observations[:, indices], axis=0) for each in self.episodes])
        sent = np.concatenate([each.actions[:, actuator.index] for each in self.episodes])
        columns, rows = np.column_stack([changes, np.ones(len(sent))]), np.ones(len(sent), bool)
        for _ in range(ITERATIONS):  # refit, leaving out the steps at which less was delivered than was asked for
            weights, left = fit(columns[rows], sent[rows])
            shortfalls = sent - columns @ weights
            rows = shortfalls <= np.quantile(shortfalls, DELIVERED)
        signs = np.where(abs(abs(weights[:-1]) - 1) < NEARLY_ONE, np.sign(weights[:-1]), 0)
        added, subtracted = indices[signs > 0].tolist(), indices[signs < 0].tolist()
        if len(added) < 2 or left.std() > sent.std() / 2:
            return None
        stock = Error(tuple(added), tuple(subtracted))
        # The intercept is the outflow in one step, and each stage of the supply chain should hold about that much.
        target = weights[-1] * len(added) if weights[-1] > ALIKE * sent.std() else -_typical_value(self.episodes, stock)
        return replace(stock, target=rounded(target, self.spread(stock)), leeway=self.spread(stock))


def _combined(pair: Pair, sign: int) -> Trajectory:
    """Return half the sum of a pair, or with a negative `sign` half its difference, for as long as both lasted."""
    steps = min(len(each.rewards) for each in pair)
    one, other = ((e.observations[: steps + 1], e.actions[:steps], e.rewards[:steps]) for e in pair)
    observations, actions, rewards = ((first + sign * second) / 2 for first, second in zip(one, other, strict=True))
    return Trajectory(observations, actions, rewards, any(each.terminated for each in pair))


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
    changes = (changes - changes.mean(axis=0)) / (changes.std(axis=0) + TINY)
    effects = np.linalg.svd([changes[taken == each].mean(axis=0) for each in actuator.choices], full_matrices=False)
    scores = effects.U[:, 0] * effects.S[0]
    noise = CLEAR * np.sqrt(len(scores) / len(taken))
    if np.diff(scores).min() > -noise or np.diff(scores).max() < noise:
        return actuator
    return replace(actuator, choices=tuple(actuator.choices[place] for place in np.argsort(scores)))


def _synthetic_episode(task: Task, actuators: Sequence[Actuator]) -> Trajectory:
    """Return a made-up episode with values from across the bounds, which gives each block a scale without probes."""
    steps, random = min(task.max_steps, MADE_UP_STEPS) + 1, np.random.default_rng(0)
    is_bounded = np.isfinite(task.observation.high - task.observation.low)
    low, high = np.where(is_bounded, task.observation.low, -2), np.where(is_bounded, task.observation.high, 2)
    draws = random.uniform(-1, 1, (steps + 1, task.observation.size))
    commands = np.column_stack([each.centre + each.reach * random.uniform(-1, 1, steps) for each in actuators])
    readings = (low + high + (high - low) / 2 * (draws - draws.mean(axis=0))) / 2
    return Trajectory(readings, commands, np.zeros(steps), False)
