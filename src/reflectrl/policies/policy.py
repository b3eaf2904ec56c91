"""A policy is a form, which the spaces decide, and a flat vector of parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from reflectrl.errors import InputError
from reflectrl.tasks.spaces import MAX_ONE_HOT, Layout

Kind = Literal["linear", "table", "mlp"]
MAX_TABLE_CELLS = 1_000_000  # states times actions
MAX_DEFAULT_TABLE_STATES = 5000
MAX_PARAMS = 100_000
LEAK = 0.2  # of the MLP's leaky ReLU, as in ProPS


class Layers(NamedTuple):
    """outputs = x @ weights + bias + leaky_relu(x @ hidden_weights + hidden_bias) @ output_weights.

    The vector holds these in order, each row by row. A linear policy has no hidden units.
    """

    weights: np.ndarray
    bias: np.ndarray
    hidden_weights: np.ndarray
    hidden_bias: np.ndarray
    output_weights: np.ndarray


@dataclass(frozen=True)
class PolicyForm:
    kind: Kind
    observation: Layout
    action: Layout
    hidden: int = 0

    @classmethod
    def choose(cls, observation: Layout, action: Layout, kind: Kind | None = None, hidden: int = 8) -> "PolicyForm":
        """The form of class `kind`; by default a table for small finite spaces and linear otherwise."""
        table_fits = 0 < observation.combinations * action.combinations <= MAX_TABLE_CELLS
        if kind == "table" and not table_fits:
            raise InputError(
                f"A table needs discrete observations and actions, with at most {MAX_TABLE_CELLS:,} pairs of them. "
                "Use --policy linear or mlp."
            )
        kind = kind or ("table" if table_fits and observation.combinations <= MAX_DEFAULT_TABLE_STATES else "linear")
        form = cls(kind, observation, action, hidden if kind == "mlp" else 0)
        if form.size > MAX_PARAMS:
            raise InputError(
                f"This {kind} policy would have {form.size:,} parameters; the limit is {MAX_PARAMS:,}. "
                "Reduce the observation or the action with a wrapper."
            )
        return form

    @cached_property
    def one_hot(self) -> tuple[bool, ...]:
        """Which observation entries are spread over one feature for each of their values."""
        entries = zip(self.observation.kinds, self.observation.counts, strict=True)
        return tuple(kind == "discrete" and count <= MAX_ONE_HOT for kind, count in entries)

    @cached_property
    def feature_widths(self) -> tuple[int, ...]:
        return tuple(
            count if spread else 1 for count, spread in zip(self.observation.counts, self.one_hot, strict=True)
        )

    @cached_property
    def output_widths(self) -> tuple[int, ...]:
        """A discrete action entry has a score for each choice; any other entry has one output."""
        entries = zip(self.action.kinds, self.action.counts, strict=True)
        return tuple(count if kind == "discrete" else 1 for kind, count in entries)

    @cached_property
    def inputs(self) -> int:
        return sum(self.feature_widths)

    @cached_property
    def outputs(self) -> int:
        return sum(self.output_widths)

    @cached_property
    def size(self) -> int:
        if self.kind == "table":
            return self.observation.combinations
        return (self.inputs + 1) * (self.outputs + self.hidden) + self.hidden * self.outputs

    @cached_property
    def choices(self) -> range:
        """A table's entries: the action itself if it is one number, else its index among all combinations."""
        first = int(self.action.low[0]) if self.action.size == 1 else 0
        return range(first, first + self.action.combinations)

    def features(self, values: np.ndarray) -> np.ndarray:
        """The inputs of a linear or MLP policy, for one observation's values or a batch of them."""
        if not any(self.one_hot):
            return values
        entry, value, spread = self._feature_sources
        return np.where(spread, values[..., entry] == value, values[..., entry])

    @cached_property
    def _feature_sources(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        entry = np.repeat(np.arange(self.observation.size), self.feature_widths)
        value = self.observation.low[entry] + np.concatenate([np.arange(width) for width in self.feature_widths])
        return entry, value, np.array(self.one_hot)[entry]

    def layers(self, params: np.ndarray) -> Layers:
        """Views into one vector, or into a batch of them along the last axis."""
        inputs, outputs, hidden = self.inputs, self.outputs, self.hidden
        views, start = [], 0
        for shape in ((inputs, outputs), (outputs,), (inputs, hidden), (hidden,), (hidden, outputs)):
            end = start + shape[0] * (shape[1] if len(shape) == 2 else 1)
            views.append(params[..., start:end].reshape(params.shape[:-1] + shape))
            start = end
        return Layers(*views)

    def action_values(self, outputs: np.ndarray) -> np.ndarray:
        """Box entries are clipped, a discrete entry takes its first highest score, a binary one is 1 above zero."""
        action = self.action
        if action.kinds == ("discrete",):
            return np.asarray(action.low + outputs.argmax())
        if not any(action.counts):
            return np.asarray(np.minimum(np.maximum(outputs, action.low), action.high))
        values = np.empty(action.size)
        for entry, scores in enumerate(np.split(outputs, np.cumsum(self.output_widths)[:-1])):
            if action.kinds[entry] == "box":
                values[entry] = min(max(scores[0], action.low[entry]), action.high[entry])
            else:
                values[entry] = (
                    action.low[entry] + scores.argmax() if action.kinds[entry] == "discrete" else scores[0] > 0
                )
        return values


class Policy:
    """A deterministic controller."""

    def __init__(self, form: PolicyForm, params: Any) -> None:
        self.form = form
        self.params = np.array(params, np.int64 if form.kind == "table" else np.float64)
        if self.params.shape != (form.size,):
            raise InputError(f"This {form.kind} policy takes {form.size} parameters, not {self.params.size}.")

    @cached_property
    def layers(self) -> Layers:
        return self.form.layers(self.params)

    def act(self, observation: Any) -> Any:
        """The action for one observation, both as the environment has them."""
        layout = self.form.observation
        try:
            values = layout.values(observation)
        except (KeyError, IndexError, TypeError, ValueError):
            values = np.empty(0)
        if values.size != layout.size:
            raise InputError(f"This policy reads {layout.size} entries: {', '.join(layout.names[:20])}. Give them all.")
        if self.form.kind == "table" and not ((layout.low <= values) & (values <= layout.high)).all():
            raise InputError(f"The table has no state {observation}. Give one from the observation space.")
        return self.form.action.element(self.respond(values))

    def respond(self, values: np.ndarray) -> np.ndarray:
        """The action's flat values for an observation's flat values."""
        form = self.form
        if form.kind == "table":
            return form.action.values_at(self.params[form.observation.index(values)] - form.choices.start)
        # Products are summed in order, not by BLAS, so that close scores tie the same way on every back end.
        layers, column = self.layers, form.features(values)[:, None]
        outputs = np.add.reduce(column * layers.weights) + layers.bias
        if form.hidden:
            hidden = np.add.reduce(column * layers.hidden_weights) + layers.hidden_bias
            outputs += np.add.reduce(np.maximum(hidden, LEAK * hidden)[:, None] * layers.output_weights)
        return form.action_values(outputs)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """Stable-Baselines3's signature: one observation or a batch in, (action or actions, state) out."""
        batch = self.form.observation.unbatch(observation)
        if batch is None:
            return self.act(observation), state
        actions = [self.act(single) for single in batch]
        return (np.array(actions) if self.form.action.template is None else actions), state

    def __repr__(self) -> str:
        return f"<{self.form.kind} policy with {self.form.size} parameters>"
