"""What the plant should keep small: read from the rewards, and from the observations' names and units."""

import re
from collections.abc import Sequence

import numpy as np

from reflectrl.policy_search.proposers.structures.regression import fit, select
from reflectrl.policy_search.proposers.structures.signals import Error, Reading, Signal
from reflectrl.policy_search.proposers.structures.writer import rounded
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.spaces import Layout

REFERENCE_WORDS = {"setpoint", "set", "point", "sp", "ref", "reference", "target", "goal", "desired", "command", "cmd"}
MAX_STEPS = 1_500
TARGETS = 17  # tried for each observation


def named_pairs(observation: Layout, units: Sequence[str]) -> list[Error]:
    """Each observation that is named as a reference, with those that are most like it in name, unit and bounds."""
    words = [set(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", n).lower())) for n in observation.names]
    measured = [index for index, each in enumerate(words) if not each & REFERENCE_WORDS]

    def likeness(index: int, reference: int) -> tuple[bool, float, bool]:
        stem = words[reference] - REFERENCE_WORDS
        bounds = [(observation.low[each], observation.high[each]) for each in (index, reference)]
        same_unit = bool(units) and units[index] == units[reference]
        return same_unit, len(stem & words[index]) / max(len(stem | words[index]), 1), bounds[0] == bounds[1]

    pairs = []
    for reference in sorted(set(range(observation.size)) - set(measured)):
        best = max((likeness(index, reference) for index in measured), default=None)
        pairs += [Error((index,), reference=reference) for index in measured if likeness(index, reference) == best]
    return pairs


def find_goals(
    episodes: Sequence[Trajectory], driven: Sequence[int], others: Sequence[int], named: Sequence[Error], most: int
) -> dict[Signal, float]:
    """The errors whose size lowers the reward, each with its share of what they explain."""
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
    # Costs that grow fast, evenly, ever more slowly, and mostly on one side or the other.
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
    """What commands commonly cost, so that it is not laid to an observation."""
    centred, changes = actions - actions.mean(axis=0), np.diff(actions, axis=0, prepend=actions[:1])
    return np.hstack([centred, centred**2, abs(actions), abs(changes), changes**2])


def _errors(index: int, values: np.ndarray, driven: Sequence[int], others: Sequence[int]) -> list[Signal]:
    """The observation against each other one, against zero, and against targets among its `values`."""
    spread = values.std() or 1.0
    targets = np.quantile(values, np.linspace(0, 1, TARGETS))
    return [
        *(Error((index,), reference=other) for other in [*others, *(each for each in driven if each > index)]),
        *([Reading(index)] if targets[0] - spread <= 0 <= targets[-1] + spread else []),
        *(Error((index,), target=rounded(target, spread), leeway=spread) for target in targets),
    ]


def _has_target(signal: Signal) -> bool:
    return isinstance(signal, Error) and signal.reference is None
