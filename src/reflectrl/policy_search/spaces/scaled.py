"""Search coordinates in which every input that matters has unit spread, and an action's useful range is one unit.

Only steps live in these coordinates. Each is folded back at once, so policies stay plain and keep their
behaviour when the statistics move on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Episodes

MEMORY = 0.8  # the weight that the old statistics keep at each update
WIDEST_ACTION = 1e6  # a half range beyond this is no bound at all


@dataclass(frozen=True, eq=False)
class Scales:
    """A value: more episodes give a new one."""

    form: LinearForm
    mean: np.ndarray  # of each input
    deviation: np.ndarray
    matters: np.ndarray  # the other inputs get no weight
    varies: np.ndarray  # likewise, since the bias does a constant's work
    half_range: np.ndarray  # of each action entry, as far as it is useful
    updates: int = 0

    @classmethod
    def of(cls, form: LinearForm) -> Self:
        """Until episodes are seen, the declared bounds are all there is to go by."""
        low, high = (np.repeat(each, form.feature_widths) for each in (form.observation.low, form.observation.high))
        bounded = np.isfinite(low) & np.isfinite(high) & (high > low) & ~_is_category(form)
        nearest = np.where(_is_category(form), 0.0, np.clip(0, low, high))
        low, high = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
        half_range = (form.action_range.high - form.action_range.low) / 2
        half_range = np.where(form.action.counts, 1.0, half_range.clip(max=WIDEST_ACTION))
        everything = np.ones(form.inputs, bool)
        return cls(form, (low + high) / 2, (high - low) / 2, everything, everything, half_range)

    def digest(self, episodes: Episodes) -> dict[str, Any] | None:
        """The moments of the states visited."""
        if not episodes.trajectories:
            return None
        features = self.form.features(np.concatenate([path.observations for path in episodes.trajectories]))
        if not np.abs(features).max() < 1e100:
            return None
        return {"mean": features.mean(axis=0).tolist(), "variance": rounded(features.var(axis=0))}

    def updated(self, digests: Sequence[dict[str, Any] | None]) -> Self:
        seen = [digest for digest in digests if digest]
        if not seen:
            return self
        # Each policy counts alike, so that the short episodes, which show where things go wrong, are not drowned.
        means, variances = (np.array([digest[key] for digest in seen]) for key in ("mean", "variance"))
        kept = min(MEMORY, self.updates / (self.updates + 1))
        mean = kept * self.mean + (1 - kept) * means.mean(axis=0)
        old = self.varies * self.deviation**2 + (self.mean - mean) ** 2 if kept else 0.0
        deviation = np.sqrt(kept * old + (1 - kept) * (variances + (means - mean) ** 2).mean(axis=0))
        is_category = _is_category(self.form)
        varies = (deviation > 1e-7 * np.abs(mean)) & (deviation > 1e-30) & ~is_category
        mean, deviation = np.where(is_category, 0.0, mean), np.where(varies, deviation, self.deviation)
        return replace(self, mean=mean, deviation=deviation, varies=varies | is_category, updates=self.updates + 1)

    def anew(self, digests: Sequence[dict[str, Any] | None]) -> Self:
        """From these episodes alone."""
        return replace(self, updates=0).updated(digests) if any(digests) else self

    def describe(self) -> str:
        """The observation's statistics, for a model."""
        entries = zip(self.form.feature_names, self.mean, self.deviation, strict=True)
        return "; ".join(f"{name} {a:.2g} +- {b:.2g}" for name, a, b in entries) if self.updates else ""

    def middle(self, form: LinearForm) -> np.ndarray:
        """The parameters that hold every action at the middle of its useful range."""
        low, high, idle = form.action_range
        nearest = np.minimum(np.maximum(idle, low + self.half_range), high - self.half_range)
        params = np.zeros(form.size)
        form.layers(params).bias[:] = np.repeat(np.where(form.action.counts, 0.0, nearest), form.output_widths)
        return params

    def free(self, form: LinearForm) -> np.ndarray:
        """Which parameters a search moves: all but the weights of inputs that do not matter."""
        is_free = np.ones(form.size, bool)
        layers = form.layers(is_free)
        layers.weights[~self.matters] = layers.hidden_weights[~self.matters] = False
        return is_free

    def fold(self, form: LinearForm, steps: np.ndarray) -> np.ndarray:
        """Changes of plain parameters, for a batch of steps. Unit noise moves an action by about half its range."""
        entries = len(np.unique(form.feature_sources[0][self.matters]))
        folded = np.array(steps, float) / np.sqrt(entries + 1)
        layers = form.layers(folded)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights *= ((self.matters & self.varies) / self.deviation)[:, None]
            bias -= self.mean @ weights
        self.scale_outputs(form, folded)
        return folded

    def scale_outputs(self, form: LinearForm, params: np.ndarray) -> None:
        """In place, from halves of each action's range to the action's own units."""
        layers, units = form.layers(params), np.repeat(self.half_range, form.output_widths)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs *= units

    def blank(self, random: np.random.Generator) -> Policy:
        """A policy that holds the actions at their middle. Any hidden units are random, and not yet connected."""
        form, params = self.form, self.middle(self.form)
        if form.hidden:
            layers, drawn = form.layers(params), form.layers(self.fold(form, random.normal(size=form.size)))
            layers.hidden_weights[:], layers.hidden_bias[:] = drawn.hidden_weights, drawn.hidden_bias
        return Policy(form, params)

    def strength(self, policy: Policy) -> float:
        """The size of a policy's linear part, in the units of `fold`."""
        form = policy.form
        assert isinstance(form, LinearForm)
        layers = form.layers(policy.params - self.middle(form))
        swing = ((layers.weights * self.deviation[:, None]) ** 2).sum(axis=0)
        offset = layers.bias + self.mean @ layers.weights
        units = np.repeat(np.where(self.half_range, self.half_range, np.inf), form.output_widths)
        return float(np.sqrt(np.mean((swing + offset**2) / units**2)))


def _is_category(form: LinearForm) -> np.ndarray:
    return form.feature_sources[2]


def rounded(array: np.ndarray) -> list[Any]:
    """Four digits serve the search as well as seventeen, and keep the journal small."""
    if array.ndim == 2:
        return [rounded(row) for row in array]
    return [float(f"{value:.4g}") for value in array.tolist()]
