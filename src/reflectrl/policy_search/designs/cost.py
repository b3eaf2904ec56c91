"""Work out from the probes' rewards what the task charges for: which errors, and how much beside moves and commands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.optimize import nnls

from reflectrl.identification.regression import TINY, fit, select
from reflectrl.policy_search.designs.constants import ITERATIONS, SMALL
from reflectrl.policy_search.designs.signals import Actuator, Error, Reading, Signal
from reflectrl.policy_search.designs.writer import rounded
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.set_points import find_set_points
from reflectrl.tasks.spaces import Layout

MAX_STEPS = 1_500  # a limit of size: the steps on which goals are sought
TARGETS = 17  # the target values that are tried for each observation (varied)
BEST_STEPS = 0.25  # the share of the steps, those with the highest rewards, from which targets are taken (varied)
LOPSIDED = 0.7  # how much more an error may cost on one side, and less on the other (varied)
LEAST_GAIN = 0.4  # the share of the unexplained variance that a goal must remove, times the most goals (varied)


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
    if not len(rewards) or not driven or np.ptp(rewards) == 0:
        return {}
    rows = np.unique(np.linspace(0, len(rewards) - 1, MAX_STEPS).astype(int))
    observations = np.vstack([each.observations[1 : steps + 1] for each, steps in kept])[rows]
    effort = np.vstack([_effort(each.actions)[:steps] for each, steps in kept])[rows]

    near = observations[rewards[rows] >= np.quantile(rewards[rows], 1 - BEST_STEPS)]
    signals = [signal for index in driven for signal in _errors(index, near[:, index], driven, others)]
    if len(named) > len(driven) / 2 > 1:  # among many loops, names are taken at their word, which is much quicker
        signals = [each for each in signals if each in named or all(each.index != pair.index for pair in named)]
    errors = np.column_stack([signal.series(observations) for signal in signals])
    sizes = abs(errors)
    # Candidate shapes of the cost: growing faster than the error, in step with it, more slowly, or on one side.
    slow = np.log(sizes + SMALL * sizes.mean(axis=0) + TINY)
    shapes = [sizes**2, sizes, slow, sizes + LOPSIDED * errors, sizes - LOPSIDED * errors]
    columns, signals = np.hstack(shapes), signals * len(shapes)
    # Near ties go to an error without a fitted target, and still more to a named one.
    favour = (1 + SMALL) ** np.array([(not _has_target(each)) + 2 * (each in named) for each in signals])
    groups = [signal.index for signal in signals]
    chosen = select(
        columns, rewards[rows], effort, groups, most=most, favour=favour, sign=-1, least_gain=LEAST_GAIN / most
    )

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


CLEAR = 5  # the standard errors of a clear effect: five sigma, as is usual where many effects are tried
MAX_FITTED_STEPS = 6_000  # a limit of size: the steps on which the cost is fitted


@dataclass(frozen=True, eq=False)
class Cost:
    """The cost of a step, as a sum over quantities: goals, moves of commands, and their distances from levels.

    A quantity x costs `weights @ [x**2, max(x, 0), max(-x, 0)]`.
    """

    goals: Sequence[Signal]
    levels: Sequence[tuple[int, float]]  # a command's index, and a level from which its distance may cost
    weights: np.ndarray  # [3, quantities]
    is_early: np.ndarray  # for each observation, whether a step's reward uses its value from before the step
    explained: float = 0.0  # the share of the rewards' variance

    @classmethod
    def assumed(cls, sizes: Mapping[Signal, float], actuators: Sequence[Actuator], observations: int) -> "Cost":
        """Return the squares of these signals over their sizes, and of the moves, for rewards that show no cost."""
        squares = np.array([*(1 / size for size in sizes.values()), *(SMALL / each.reach for each in actuators)]) ** 2
        return cls([*sizes], [], np.outer([1, 0, 0], squares), np.zeros(observations, bool))

    @classmethod
    def fitted(
        cls,
        episodes: Sequence[Trajectory],
        goals: Sequence[Signal],
        actuators: Sequence[Actuator],
        driven: Sequence[int],
    ) -> "Cost":
        """Regress the rewards on the quantities, with weights of at least zero."""
        levels = [(a.index, each) for a in actuators for each in a.levels]
        is_outside = ~np.isin(np.arange(episodes[0].observations.shape[1]), driven)
        # An episode's first move is not known, and the last reward of one that failed is a penalty for something else.
        kept = np.concatenate([[False, *[True] * (len(e.rewards) - 2), False][: len(e.rewards)] for e in episodes])
        rows = np.flatnonzero(kept)[:: 1 + kept.sum() // MAX_FITTED_STEPS]
        costs, options = -np.concatenate([each.rewards for each in episodes])[rows], []
        for is_early in (is_outside & False, is_outside, is_outside | True):
            blank = cls(goals, levels, np.empty(0), is_early)
            values = np.vstack([blank.quantities(each.observations, each.actions) for each in episodes])[rows]
            weights, left = _non_negative(np.hstack(_shapes(values)), costs)
            options.append(
                cls(goals, levels, weights.reshape(-1, values.shape[1]), is_early, float(1 - left.var() / costs.var()))
            )
        best, first = max(options, key=lambda each: each.explained), len(goals) + len(actuators)
        is_kept = best.weights.any(axis=0) | (np.arange(first + len(levels)) < first)
        return replace(best, levels=[*compress(levels, is_kept[first:])], weights=best.weights[:, is_kept])

    def quantities(self, observations: np.ndarray, commands: np.ndarray) -> np.ndarray:
        """Return the quantities [steps, quantities, ...] from observations and commands [steps, entries, ...]."""
        is_early = self.is_early.reshape(-1, *[1] * (observations.ndim - 2))
        seen = np.where(is_early, observations[:-1], observations[1:])
        moves = np.diff(commands, axis=0, prepend=commands[:1]).swapaxes(0, 1)
        distances = [commands[:, index] - level for index, level in self.levels]
        return np.stack([*(each.series(seen) for each in self.goals), *moves, *distances], axis=1)

    def of(self, quantities: np.ndarray) -> np.ndarray:
        """Return the cost of each of these quantities."""
        weights = self.weights.reshape(*self.weights.shape, *[1] * (quantities.ndim - 2))
        return np.asarray(sum(weight * shape for weight, shape in zip(weights, _shapes(quantities), strict=True)))

    def by_step(self, episode: Trajectory, observation: Layout, action: Layout) -> dict[str, np.ndarray]:
        """Return each part of the cost in words, with what it cost in each step of this episode."""
        words = [each.describe(observation) for each in self.goals] + [f"the moves of {name}" for name in action.names]
        words += [f"the use of {action.names[index]}" for index, _ in self.levels]
        costs = self.of(self.quantities(episode.observations, episode.actions))
        parts = {each: costs[:, np.array(words) == each].sum(axis=1) for each in words}
        return {each: part for each, part in parts.items() if part.any()}


def _shapes(values: np.ndarray) -> list[np.ndarray]:
    return [values**2, np.maximum(values, 0), np.maximum(-values, 0)]


def _non_negative(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return weights of at least zero beside a free constant, and the residuals.

    Each pass weights down the rows that the last one fitted badly (Huber), and drops the columns that were in doubt.
    """
    trust, is_used, weights = np.ones(len(target)), np.ptp(columns, axis=0) > 0, np.zeros(columns.shape[1])
    for _ in range(ITERATIONS):
        both = np.column_stack([columns[:, is_used], target])
        both = both - np.average(both, axis=0, weights=trust**2)
        sizes = np.linalg.norm(weighted := both * trust[:, None], axis=0) + TINY
        square = np.asarray(np.linalg.qr(weighted / sizes, mode="r"))
        found, misfit = nnls(square[:, :-1], square[:, -1]) if is_used.any() else (np.empty(0), 0.0)
        weights = 0 * weights
        weights[is_used] = found * sizes[-1] / sizes[:-1]
        left, active = both[:, -1] - both[:, :-1] @ weights[is_used], square[:, :-1][:, found > 0]
        errors = misfit * np.sqrt(np.diag(np.linalg.pinv(active.T @ active)) / len(target))
        if (doubts := CLEAR * errors / found[found > 0]).size:
            is_used[np.flatnonzero(weights)[doubts > max(1, doubts.max() / 2)]] = False
        is_used &= weights > 0 if _ else True
        trust = 1 / np.sqrt(np.maximum(abs(left) / (np.median(abs(left)) + TINY), 1))
    return weights, left
