"""Whether a plant has a state that its observation does not show, so that a controller with memory could do better."""

from collections.abc import Sequence

import numpy as np

from reflectrl.rollouts.episodes import Trajectory

MAX_STEPS, LEAST_STEPS = 1_200, 60
MAX_SIZE = 9  # entries of observation and action; with more, a few episodes cannot tell hidden from nonlinear
PAST_OBSERVATIONS = 3
PAST_ACTIONS = (2, 16)  # few for short episodes, many for a dead time
LEAST_UNEXPLAINED = 0.2  # of an entry's typical change; less may be mere nonlinearity
MOST_LEFT = 0.7  # of that error, once the past is known


def history_helps(trajectories: Sequence[Trajectory]) -> bool:
    """Whether a linear model of the past clearly beats any model of the present at predicting some observation.

    Models are fitted on every other step and scored on the rest. Too little data gives False.
    """
    episodes = [each for each in trajectories if len(each.rewards) > PAST_OBSERVATIONS]
    steps = sum(len(each.rewards) - PAST_OBSERVATIONS for each in episodes)
    if steps < LEAST_STEPS or _past(episodes[0], 1, 1).shape[1] > MAX_SIZE:
        return False
    rows = np.unique(np.linspace(0, steps - 1, MAX_STEPS).astype(int))

    def gathered(arrays: list[np.ndarray]) -> np.ndarray:
        values = np.vstack([each[PAST_OBSERVATIONS:] for each in arrays])[rows]
        return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12))

    changes = gathered([np.diff(each.observations, axis=0) for each in episodes])
    present = gathered([_past(each, 1, 1) for each in episodes])
    pasts = [gathered([_past(each, PAST_OBSERVATIONS, count) for each in episodes]) for count in PAST_ACTIONS]
    if not np.isfinite(changes).all() or not np.isfinite(pasts[-1]).all():
        return False

    linear, squares = 1 + present @ present.T, (present**2).sum(axis=1)
    distances = (squares[:, None] + squares - 2 * (linear - 1)) / present.shape[1]
    kernels = [linear, *(linear + np.exp(-distances / width) for width in (1, 8))]
    without = np.min([_error(kernel, changes) for kernel in kernels], axis=0)
    with_past = np.min([_error(1 + past @ past.T, changes) for past in pasts], axis=0)
    typical = np.quantile(abs(changes - np.median(changes, axis=0)), 0.6, axis=0)
    return bool(((typical > 1e-3) & (without > LEAST_UNEXPLAINED * typical) & (with_past < MOST_LEFT * without)).any())


def _past(episode: Trajectory, observations: int, actions: int) -> np.ndarray:
    """A row for each step, of the last few observations and actions. The first stands in for those before it."""
    steps = np.arange(len(episode.rewards))
    arrays = [(episode.observations, observations), (episode.actions, actions)]
    return np.hstack([array[np.maximum(steps - lag, 0)] for array, count in arrays for lag in range(count)])


def _error(kernel: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The typical error of kernel ridge regression on the half of the steps that it was not fitted to."""
    errors, is_odd = [], np.arange(len(targets)) % 2 == 1
    for known in (is_odd, ~is_odd):
        weights = np.linalg.solve(kernel[known][:, known] + 1e-4 * np.eye(known.sum()), targets[known])
        errors.append(abs(targets[~known] - kernel[~known][:, known] @ weights))
    return np.asarray(np.quantile(np.vstack(errors), 0.6, axis=0))
