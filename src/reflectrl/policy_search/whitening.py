"""Search coordinates in which the observation is white and an action's range is one unit.

Only steps live in these coordinates. Each is folded back at once, so policies stay plain and keep their
behaviour when the statistics move on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reflectrl.policies.policy import PolicyForm
from reflectrl.rollouts.episodes import Episodes

MAX_CORRELATED_INPUTS = 32

MEMORY, SHORT_MEMORY = 0.95, 0.8  # the weight that the old statistics keep at each update
RIDGE = 0.3  # bounds how far a direction in which nothing varies is stretched


class Whitening:
    def __init__(self, form: PolicyForm) -> None:
        self._form = form
        self.failures_run_on = False  # the screening finds out
        self._is_category = np.repeat(form.one_hot, form.feature_widths)
        self._correlated = form.inputs <= MAX_CORRELATED_INPUTS
        # Until episodes are seen, the declared bounds are all there is to go by.
        middle, half_range = _middle_and_half_range(form.observation.low, form.observation.high)
        self.mean = np.where(self._is_category, 0.0, np.repeat(middle, form.feature_widths))
        self.deviation = np.where(self._is_category, 1.0, np.repeat(half_range, form.feature_widths))
        self._matrix = np.diag(1 / self.deviation) if self._correlated else 1 / self.deviation
        self._covariance: np.ndarray | None = None
        is_box = np.repeat([kind == "box" for kind in form.action.kinds], form.output_widths)
        middle, half_range = _middle_and_half_range(form.action.low, form.action.high)
        self._idle_outputs = np.where(is_box, np.repeat(middle, form.output_widths), 0.0)
        self._output_scale = np.where(is_box, np.repeat(half_range, form.output_widths), 1.0)

    @property
    def is_measured(self) -> bool:
        return self._covariance is not None

    def digest(self, episodes: Episodes) -> dict[str, Any] | None:
        """The moments of the states visited, and how far from the familiar ones they reach."""
        if not episodes.trajectories:
            return None
        features = self._form.features(np.concatenate([path.observations for path in episodes.trajectories]))
        with np.errstate(all="ignore"):
            mean = features.mean(axis=0)
            centred = features - mean
            spread = centred.T @ centred / len(features) if self._correlated else (centred**2).mean(axis=0)
            reach = np.abs((features - self.mean) / self.deviation).max()
        if not np.isfinite(spread).all() or np.abs(features).max() > 1e100:
            return None
        return {
            "mean": mean.tolist(),
            "spread": rounded(spread),
            "reach": float(reach),
            "first_reward": float(episodes.trajectories[0].rewards[0]),
            "top_reward": float(max(np.max(path.rewards) for path in episodes.trajectories)),
        }

    def update(self, digests: Sequence[dict[str, Any] | None], memory: float = MEMORY) -> None:
        seen = [digest for digest in digests if digest]
        if not seen:
            return
        # Each policy counts alike, so that the short episodes, which show where things go wrong, are not drowned.
        weights = np.full(len(seen), 1 / len(seen))
        means = np.array([digest["mean"] for digest in seen])
        spreads = np.array([digest["spread"] for digest in seen])
        if self._covariance is not None:
            weights = np.append((1 - memory) * weights, memory)
            means, spreads = np.vstack([means, self.mean]), np.concatenate([spreads, [self._covariance]])
        mean = weights @ means
        offsets = means - mean
        spreads += offsets[:, :, None] * offsets[:, None, :] if self._correlated else offsets**2
        self._covariance = covariance = np.tensordot(weights, spreads, 1)
        deviation = np.sqrt(np.diag(covariance) if self._correlated else covariance)
        varies = (deviation > 1e-7 * np.abs(mean)) & (deviation > 1e-30) & ~self._is_category
        self.mean = np.where(self._is_category, 0.0, mean)
        self.deviation = np.where(varies, deviation, self.deviation)
        # An input that never varied gets no weight: the bias does its work.
        self._matrix = np.where(varies | self._is_category, 1 / self.deviation, 0.0)
        if self._correlated:
            correlation = covariance * np.outer(self._matrix * varies, self._matrix * varies)
            np.fill_diagonal(correlation, 1.0)
            values, vectors = np.linalg.eigh(correlation)
            stretch = np.sqrt((1 + RIDGE) / (np.maximum(values, 0) + RIDGE))
            self._matrix = self._matrix[:, None] * ((vectors * stretch) @ vectors.T)

    def follow(self, best_first: Sequence[dict[str, Any] | None]) -> None:
        """Update from a fast climb's samples.

        Where failures run on, they reach wild states, whose scale would make every later step timid. So only the better
        half counts, and the past fades fast.
        """
        if self.failures_run_on:
            self.update(best_first[: len(best_first) // 2], SHORT_MEMORY)
        else:
            self.update(best_first)

    def idle(self, form: PolicyForm) -> np.ndarray:
        """The parameters that hold every action at the middle of its range."""
        params = np.zeros(form.size)
        form.layers(params).bias[:] = self._idle_outputs
        return params

    def fold(self, form: PolicyForm, steps: np.ndarray) -> np.ndarray:
        """Changes of plain parameters, for a batch of steps. Unit noise moves an action by about half its range."""
        folded = np.array(steps, float) / np.sqrt(self._form.observation.size + 1)
        layers = form.layers(folded)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights[:] = self._matrix @ weights if self._correlated else self._matrix[:, None] * weights
            bias -= self.mean @ weights
        self.scale_outputs(form, folded)
        return folded

    def scale_outputs(self, form: PolicyForm, params: np.ndarray) -> None:
        """In place, from halves of each action's range to the action's own units."""
        layers = form.layers(params)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs *= self._output_scale

    def strength(self, form: PolicyForm, params: np.ndarray) -> float:
        """The size of a policy's linear part, in the units of `fold`."""
        layers = form.layers(params - self.idle(form))
        swing = ((layers.weights * self.deviation[:, None]) ** 2).sum(axis=0)
        offset = layers.bias + self.mean @ layers.weights
        return float(np.sqrt(np.mean((swing + offset**2) / self._output_scale**2)))


def _middle_and_half_range(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bounded = np.isfinite(low) & np.isfinite(high) & (high > low)
    low, high = np.where(bounded, low, np.clip(0, low, high) - 1), np.where(bounded, high, np.clip(0, low, high) + 1)
    return (low + high) / 2, (high - low) / 2


def rounded(array: np.ndarray) -> list[Any]:
    """Four digits serve the search as well as seventeen, and keep the journal small."""
    if array.ndim == 2:
        return [rounded(row) for row in array]
    return [float(f"{value:.4g}") for value in array.tolist()]
