"""The coordinates in which optimisers move a policy's parameters.

`ConstantSpace` is for a program's constants, `Coordinates` for the papers' methods and the textbook optimisers, and
`Scales` for `auto`'s search over linear and MLP policies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.programs.constants import Constant
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.spaces import Layout

GAIN_UNIT = 0.05  # a gain's unit of change, as a share of its starting value
RANGE_UNIT = 1 / 6  # a ranged constant's unit of change, as a share of the range's width
REACH = 9.0  # the farthest move from the start along any axis: a factor of 8,000 for a gain
RESOLUTION = 1e-3  # values are rounded to this share of a step; finer digits would only clutter the program


class ConstantSpace:
    """Maps a program's constants to coordinates in which a step of 1 is a moderate change for each of them.

    A constant is `origin + unit * sinh(x)`, which is linear near the origin and exponential far from it. A gain has
    origin zero and a small unit, so it moves by factors and can still change sign. An offset, such as 300 K, has its
    starting value as its origin.
    """

    def __init__(self, constants: Sequence[Constant], start: np.ndarray, layouts: Sequence[Layout] = ()) -> None:
        """Classify each constant as a gain or an offset. A value within the bounds of `layouts` may be an offset."""
        self.start, self.size = start, len(start)
        self._low, self._high = np.array([[each.low for each in constants], [each.high for each in constants]])
        self._integer = np.array([each.integer for each in constants], bool)
        widths = np.array([_width(each, value, layouts) for each, value in zip(constants, start, strict=True)])
        self.is_gain = np.isinf(widths)
        self._origin = np.where(self.is_gain, 0.0, start)
        # A gain that starts at zero takes its scale from the other constants.
        usual = 2 * np.median(abs(start[self.is_gain & (start != 0)]).tolist() or 1.0)
        self._unit = np.where(self.is_gain, GAIN_UNIT * np.where(start, abs(start), usual), RANGE_UNIT * widths)
        self._unit = np.maximum(self._unit, self._integer / 2)

    def points(self, values: np.ndarray) -> np.ndarray:
        """Return the coordinates of these constants."""
        return np.arcsinh((values - self._origin) / self._unit)

    def values(self, points: np.ndarray) -> np.ndarray:
        """Return the constants at these coordinates, rounded and clipped to what is allowed.

        A constant that has not moved keeps every digit that it was written with.
        """
        start = self.points(self.start)
        points = points.clip(start - REACH, start + REACH)
        values = self._origin + self._unit * np.sinh(points)
        grid = 10 ** -np.floor(np.log10(RESOLUTION * self._unit * np.cosh(points)))
        values = np.where(grid < 1, np.rint(values * grid) * np.rint(1 / grid), np.rint(values * grid) / grid)
        values = np.where(self._integer, np.rint(values), values).clip(self._low, self._high)
        return np.asarray(np.where(abs(points - start) < RESOLUTION, self.start, values) + 0.0)

    def moved(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the constants after each step, which is given in coordinates."""
        return self.values(self.points(values) + steps)

    def narrow(self, axis: int, origin: float, unit: float) -> None:
        """Treat one constant as an offset from now on, with this origin and unit."""
        self._origin[axis], self._unit[axis], self.is_gain[axis] = origin, max(unit, self._integer[axis] / 2), False


def _width(constant: Constant, value: float, layouts: Sequence[Layout]) -> float:
    """Return the width of the range over which an offset moves, or infinity if the constant is a gain."""
    width = constant.high - constant.low
    if width < np.inf:
        return np.inf if 0 < abs(value) < width / 20 else width
    bounds = [pair for layout in layouts for pair in zip(layout.low, layout.high, strict=True)]
    return min(
        (high - low for low, high in bounds if low <= value <= high and abs(value) > 2 * (high - low) > 0),
        default=np.inf,
    )


WARMUP_SPREAD = 3.0  # the standard deviation of a random policy's parameters
MAX_PROJECTION_CELLS = 20_000_000


class Coordinates:
    """Maps a search vector to a policy. The vector is the policy's parameters, or a random projection of them."""

    def __init__(self, form: PolicyForm, projection: int | None = None, seed: int = 0) -> None:
        self.form = form
        self.size = projection or form.size
        self.basis: np.ndarray | None = None
        if projection is None:
            return
        if form.choices:
            raise InputError("A table cannot be projected. Leave out --projection, or add --policy linear.")
        largest = min(form.size, MAX_PROJECTION_CELLS // form.size)
        if projection > largest:
            raise InputError(f"The policy has {form.size} parameters, so --projection can be at most {largest}.")
        # ProPS: orthonormal columns from the QR factors of a Gaussian matrix.
        self.basis = np.linalg.qr(np.random.default_rng([seed, projection]).normal(size=(form.size, projection)))[0]

    def policy(self, vector: np.ndarray) -> Policy:
        return Policy(self.form, vector if self.basis is None else self.basis @ vector)

    def vector(self, policy: Policy) -> np.ndarray:
        return policy.params if self.basis is None else np.round(policy.params @ self.basis, 9)

    def draw(self, random: np.random.Generator) -> Policy:
        """Return a random policy from the distribution of the papers' warm-up."""
        if self.form.choices:
            return self.policy(random.choice(self.form.choices, self.size))
        return self.policy(random.normal(0, WARMUP_SPREAD, self.size).round(1))


MEMORY = 0.8  # the weight that the old statistics keep at each update
WIDEST_ACTION = 1e6  # a half range beyond this is treated as unbounded


@dataclass(frozen=True, eq=False)
class Scales:
    """Statistics of a task's inputs and actions, which make search steps independent of their units.

    In scaled coordinates each relevant input has unit variance, and half an action's range is one unit. Only steps
    are expressed in them: `fold` converts each step to plain parameters, so a policy keeps its behaviour when the
    statistics change. An instance is immutable, and an update returns a new one.
    """

    form: LinearForm
    mean: np.ndarray  # the mean of each input
    deviation: np.ndarray
    matters: np.ndarray  # whether each input is relevant; the others get no weight
    varies: np.ndarray  # whether each input varies; a constant one gets no weight, since the bias can replace it
    half_range: np.ndarray  # half of the range that is searched, for each entry of the action
    updates: int = 0

    @classmethod
    def of(cls, form: LinearForm) -> Self:
        """Return first scales from the declared bounds, for use until episodes have been seen."""
        low, high = (np.repeat(each, form.feature_widths) for each in (form.observation.low, form.observation.high))
        bounded = np.isfinite(low) & np.isfinite(high) & (high > low) & ~_is_category(form)
        nearest = np.where(_is_category(form), 0.0, np.clip(0, low, high))
        low, high = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
        half_range = (form.action_range.high - form.action_range.low) / 2
        half_range = np.where(form.action.counts, 1.0, half_range.clip(max=WIDEST_ACTION))
        everything = np.ones(form.inputs, bool)
        return cls(form, (low + high) / 2, (high - low) / 2, everything, everything, half_range)

    def digest(self, episodes: Episodes) -> dict[str, Any] | None:
        """Return the mean and variance of each input in these episodes, or None if they cannot be computed."""
        if not episodes.trajectories:
            return None
        features = self.form.features(np.concatenate([path.observations for path in episodes.trajectories]))
        if not np.abs(features).max() < 1e100:
            return None
        return {"mean": features.mean(axis=0).tolist(), "variance": rounded(features.var(axis=0))}

    def updated(self, digests: Sequence[dict[str, Any] | None]) -> Self:
        """Return scales whose running statistics also include these results of `digest`."""
        seen = [digest for digest in digests if digest]
        if not seen:
            return self
        # Each policy has equal weight, so that long episodes do not outweigh short ones, which show the failures.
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
        """Return scales whose statistics come only from these results of `digest`."""
        return replace(self, updates=0).updated(digests) if any(digests) else self

    def describe(self) -> str:
        """Return each input's mean and standard deviation as text for a prompt."""
        entries = zip(self.form.feature_names, self.mean, self.deviation, strict=True)
        return "; ".join(f"{name} {a:.2g} +- {b:.2g}" for name, a, b in entries) if self.updates else ""

    def middle(self, form: LinearForm) -> np.ndarray:
        """Return the parameters that hold every action at the middle of the range that is searched."""
        low, high, idle = form.action_range
        nearest = np.minimum(np.maximum(idle, low + self.half_range), high - self.half_range)
        params = np.zeros(form.size)
        form.layers(params).bias[:] = np.repeat(np.where(form.action.counts, 0.0, nearest), form.output_widths)
        return params

    def free(self, form: LinearForm) -> np.ndarray:
        """Return a mask of the parameters that a search moves: all but the weights of irrelevant inputs."""
        is_free = np.ones(form.size, bool)
        layers = form.layers(is_free)
        layers.weights[~self.matters] = layers.hidden_weights[~self.matters] = False
        return is_free

    def fold(self, form: LinearForm, steps: np.ndarray) -> np.ndarray:
        """Convert steps in scaled coordinates to changes of the plain parameters.

        A step of standard normal noise moves an action by about half its range.
        """
        entries = len(np.unique(form.feature_sources[0][self.matters]))
        folded = np.array(steps, float) / np.sqrt(entries + 1)
        layers = form.layers(folded)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights *= ((self.matters & self.varies) / self.deviation)[:, None]
            bias -= self.mean @ weights
        self.scale_outputs(form, folded)
        return folded

    def scale_outputs(self, form: LinearForm, params: np.ndarray) -> None:
        """Convert the output layers in place, from halves of each action's range to the action's own units."""
        layers, units = form.layers(params), np.repeat(self.half_range, form.output_widths)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs *= units

    def blank(self, random: np.random.Generator) -> Policy:
        """Return a policy that holds the actions at their middle. Any hidden units are random, with no output yet."""
        form, params = self.form, self.middle(self.form)
        if form.hidden:
            layers, drawn = form.layers(params), form.layers(self.fold(form, random.normal(size=form.size)))
            layers.hidden_weights[:], layers.hidden_bias[:] = drawn.hidden_weights, drawn.hidden_bias
        return Policy(form, params)

    def strength(self, policy: Policy) -> float:
        """Return how far a policy's linear part typically moves the actions, in halves of their range."""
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
    """Return the array as lists with four significant digits, which is enough and keeps the journal small."""
    if array.ndim == 2:
        return [rounded(row) for row in array]
    return [float(f"{value:.4g}") for value in array.tolist()]
