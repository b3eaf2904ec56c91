"""Search coordinates in which the observation is white and an action's range is one unit.

Only steps live in these coordinates. Each is folded back at once, so policies stay plain and keep their
behaviour when the statistics move on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.rollouts.episodes import Episodes

MAX_CORRELATED_INPUTS = 32

MEMORY, SHORT_MEMORY = 0.95, 0.8  # the weight that the old statistics keep at each update
RIDGE = 0.3  # bounds how far a direction in which nothing varies is stretched


@dataclass(frozen=True, eq=False)
class Whitening:
    """A value: more episodes give a new one."""

    form: LinearForm
    mean: np.ndarray
    deviation: np.ndarray
    matrix: np.ndarray  # from white inputs to plain ones; only its diagonal where there are many
    covariance: np.ndarray | None = None  # None until episodes have been seen
    failures_run_on: bool = False  # the screening finds out

    @classmethod
    def of(cls, form: LinearForm) -> Self:
        """Until episodes are seen, the declared bounds are all there is to go by."""
        is_category = np.repeat(form.one_hot, form.feature_widths)
        middle, half_range = _middle_and_half_range(form.observation.low, form.observation.high)
        mean = np.where(is_category, 0.0, np.repeat(middle, form.feature_widths))
        deviation = np.where(is_category, 1.0, np.repeat(half_range, form.feature_widths))
        matrix = np.diag(1 / deviation) if form.inputs <= MAX_CORRELATED_INPUTS else 1 / deviation
        return cls(form, mean, deviation, matrix)

    @property
    def _correlated(self) -> bool:
        return self.matrix.ndim == 2

    def digest(self, episodes: Episodes) -> dict[str, Any] | None:
        """The moments of the states visited, and how far from the familiar ones they reach."""
        if not episodes.trajectories:
            return None
        features = self.form.features(np.concatenate([path.observations for path in episodes.trajectories]))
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

    def updated(self, digests: Sequence[dict[str, Any] | None], memory: float = MEMORY) -> Self:
        seen = [digest for digest in digests if digest]
        if not seen:
            return self
        # Each policy counts alike, so that the short episodes, which show where things go wrong, are not drowned.
        weights = np.full(len(seen), 1 / len(seen))
        means = np.array([digest["mean"] for digest in seen])
        spreads = np.array([digest["spread"] for digest in seen])
        if self.covariance is not None:
            weights = np.append((1 - memory) * weights, memory)
            means, spreads = np.vstack([means, self.mean]), np.concatenate([spreads, [self.covariance]])
        mean = weights @ means
        offsets = means - mean
        spreads += offsets[:, :, None] * offsets[:, None, :] if self._correlated else offsets**2
        covariance = np.tensordot(weights, spreads, 1)
        is_category = np.repeat(self.form.one_hot, self.form.feature_widths)
        deviation = np.sqrt(np.diag(covariance) if self._correlated else covariance)
        varies = (deviation > 1e-7 * np.abs(mean)) & (deviation > 1e-30) & ~is_category
        deviation = np.where(varies, deviation, self.deviation)
        # An input that never varied gets no weight: the bias does its work.
        matrix = np.where(varies | is_category, 1 / deviation, 0.0)
        if self._correlated:
            correlation = covariance * np.outer(matrix * varies, matrix * varies)
            np.fill_diagonal(correlation, 1.0)
            values, vectors = np.linalg.eigh(correlation)
            stretch = np.sqrt((1 + RIDGE) / (np.maximum(values, 0) + RIDGE))
            matrix = matrix[:, None] * ((vectors * stretch) @ vectors.T)
        mean = np.where(is_category, 0.0, mean)
        return replace(self, mean=mean, deviation=deviation, matrix=matrix, covariance=covariance)

    def following(self, best_first: Sequence[dict[str, Any] | None]) -> Self:
        """Updated from the samples of an ES run that moves fast.

        Where failures run on, they reach wild states, whose scale would make every later step timid. So only the better
        half counts, and the past fades fast.
        """
        if self.failures_run_on:
            return self.updated(best_first[: len(best_first) // 2], SHORT_MEMORY)
        return self.updated(best_first)

    def describe(self) -> str:
        """The observation's statistics, for a model."""
        entries = zip(self.form.feature_names, self.mean, self.deviation, strict=True)
        return "" if self.covariance is None else "; ".join(f"{name} {a:.2g} +- {b:.2g}" for name, a, b in entries)

    def idle(self, form: LinearForm) -> np.ndarray:
        """The parameters that hold every action at the middle of its range."""
        params = np.zeros(form.size)
        form.layers(params).bias[:] = _output_units(form)[0]
        return params

    def fold(self, form: LinearForm, steps: np.ndarray) -> np.ndarray:
        """Changes of plain parameters, for a batch of steps. Unit noise moves an action by about half its range."""
        folded = np.array(steps, float) / np.sqrt(self.form.observation.size + 1)
        layers = form.layers(folded)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights[:] = self.matrix @ weights if self._correlated else self.matrix[:, None] * weights
            bias -= self.mean @ weights
        self.scale_outputs(form, folded)
        return folded

    def scale_outputs(self, form: LinearForm, params: np.ndarray) -> None:
        """In place, from halves of each action's range to the action's own units."""
        layers = form.layers(params)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs *= _output_units(form)[1]

    def strength(self, form: LinearForm, params: np.ndarray) -> float:
        """The size of a policy's linear part, in the units of `fold`."""
        layers = form.layers(params - self.idle(form))
        swing = ((layers.weights * self.deviation[:, None]) ** 2).sum(axis=0)
        offset = layers.bias + self.mean @ layers.weights
        return float(np.sqrt(np.mean((swing + offset**2) / _output_units(form)[1] ** 2)))


@lru_cache(maxsize=16)
def _output_units(form: LinearForm) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the half range of each output."""
    is_box = np.repeat([kind == "box" for kind in form.action.kinds], form.output_widths)
    middle, half_range = np.repeat(_middle_and_half_range(form.action.low, form.action.high), form.output_widths, 1)
    return np.where(is_box, middle, 0.0), np.where(is_box, half_range, 1.0)


def _middle_and_half_range(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bounded = np.isfinite(low) & np.isfinite(high) & (high > low)
    low, high = np.where(bounded, low, np.clip(0, low, high) - 1), np.where(bounded, high, np.clip(0, low, high) + 1)
    return (low + high) / 2, (high - low) / 2


def rounded(array: np.ndarray) -> list[Any]:
    """Four digits serve the search as well as seventeen, and keep the journal small."""
    if array.ndim == 2:
        return [rounded(row) for row in array]
    return [float(f"{value:.4g}") for value in array.tolist()]
