"""Logged transitions as tensors, and the ways to draw a batch of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter
from scipy.stats import rankdata
from torch import Tensor

from reflectrl.reward_design.data.transitions import Transitions

ROWS_AT_ONCE = 10_000


class Batch(NamedTuple):
    """States are standardised. Actions lie in [-1, 1], or are one-hot."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminals: Tensor


def beyond_start(returns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns less their linear fit to the first state, so that an easy start does not pass for good behaviour.

    A fit that predicts left-out episodes no better than the mean does is noise, and is not subtracted.
    """
    inputs = np.c_[np.ones(len(starts)), starts]
    inverse = np.linalg.pinv(inputs)
    residuals, leverages = returns - inputs @ (inverse @ returns), np.einsum("ij,ji->i", inputs, inverse)
    if np.isclose(leverages.max(), 1):  # an episode is fitted exactly, whatever it earned
        return returns
    return residuals if np.mean((residuals / (1 - leverages)) ** 2) < returns.var() else returns


def episode_weights(returns: np.ndarray, focus: float) -> np.ndarray:
    """exp(-focus x the share of episodes that earned more). After Hong et al. (arXiv 2306.13085), but by rank."""
    return np.asarray(np.exp(-focus * (rankdata(-returns, "min") - 1) / len(returns)))


def discounted_returns(rewards: np.ndarray, discount: float, beyond: float) -> np.ndarray:
    """From each step of one episode on, if what follows its end is worth `beyond`."""
    return np.asarray(lfilter([1], [1, -discount], np.r_[beyond, rewards[::-1]])[:0:-1])


class Logs:
    def __init__(self, steps: Batch, data: Transitions, rewards: np.ndarray, focus: float, discount: float) -> None:
        self._steps = steps
        merits = beyond_start(data.returns(rewards), data.observations[data.starts])
        self.weights = torch.from_numpy(np.repeat(episode_weights(merits, focus), data.lengths))
        going_on = rewards.mean() / (1 - discount) if discount < 1 else 0.0  # after a time limit
        episodes = zip(data.by_episode(rewards), data.by_episode(data.terminals), strict=True)
        values = np.concatenate([discounted_returns(r, discount, 0 if ends[-1] else going_on) for r, ends in episodes])
        self.mean_value, self.value_spread = float(values.mean()), float(values.std()) or 1.0

    def draw(self, size: int, cumulative_weights: Tensor | None = None) -> Batch:
        """Drawing by weight has the expected gradient of weighing a uniform batch, where a few rows count for all."""
        if (totals := cumulative_weights) is None:
            rows = torch.randint(len(self.weights), (size,))
        else:
            rows = torch.searchsorted(totals, totals[-1] * torch.rand(size, dtype=totals.dtype))
        rows = rows.to(self._steps.states.device)
        return Batch(*(column.index_select(0, rows) for column in self._steps))

    def in_order(self) -> Iterator[Batch]:
        return map(Batch._make, zip(*(column.split(ROWS_AT_ONCE) for column in self._steps), strict=True))
