"""Linear policies, and networks that add one layer of hidden units to them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from reflectrl.policies.policy import (
    NumberFormat,
    PolicyForm,
    describe_entries,
    describe_range,
    exact_number,
    rough_number,
)
from reflectrl.policies.source import array_text, compiler_text, described_text, runner_text, step_text
from reflectrl.tasks.spaces import MAX_ONE_HOT, Layout

LEAK = 0.2  # the slope of the leaky ReLU below zero, as in ProPS
# A vector times a matrix. In Python, NumPy sums it and not BLAS, so that close scores tie alike on every machine.
ORDERED_PRODUCT, MATRIX_PRODUCT = "np.add.reduce({}[:, None] * {})", "{} @ {}"


class Layers(NamedTuple):
    """The arrays of a policy, in the order of its parameter vector, where each is stored row by row.

    outputs = x @ weights + bias + leaky_relu(x @ hidden_weights + hidden_bias) @ output_weights. A linear policy has no
    hidden units.
    """

    weights: np.ndarray
    bias: np.ndarray
    hidden_weights: np.ndarray
    hidden_bias: np.ndarray
    output_weights: np.ndarray


@dataclass(frozen=True)
class LinearForm(PolicyForm):
    """A linear policy: outputs = features @ weights + bias.

    A continuous entry of the action is its output, clipped. A discrete entry is the first choice with the highest
    score. A binary entry is 1 where its output is above 0.
    """

    kind: ClassVar[str] = "linear"
    _adjective: ClassVar[str] = "linear"

    @cached_property
    def one_hot(self) -> tuple[bool, ...]:
        """For each observation entry, whether it is one-hot encoded."""
        entries = zip(self.observation.kinds, self.observation.counts, strict=True)
        return tuple(kind == "discrete" and count <= MAX_ONE_HOT for kind, count in entries)

    @cached_property
    def feature_widths(self) -> tuple[int, ...]:
        return tuple(
            count if spread else 1 for count, spread in zip(self.observation.counts, self.one_hot, strict=True)
        )

    @cached_property
    def output_widths(self) -> tuple[int, ...]:
        """The number of outputs for each action entry: a score for each choice if it is discrete, and otherwise one."""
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
        return (self.inputs + 1) * (self.outputs + self.hidden) + self.hidden * self.outputs

    def features(self, values: np.ndarray) -> np.ndarray:
        """Return the features of one flat observation, or of a batch of them."""
        if not any(self.one_hot):
            return values
        entry, value, spread = self.feature_sources
        return np.where(spread, values[..., entry] == value, values[..., entry])

    @cached_property
    def feature_sources(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each feature: its observation entry, the value that turns it on, and whether it is one-hot."""
        entry = np.repeat(np.arange(self.observation.size), self.feature_widths)
        value = self.observation.low[entry] + np.concatenate([np.arange(width) for width in self.feature_widths])
        spread = np.array(self.one_hot)[entry]
        return entry, np.where(spread, value, 0.0), spread

    def layers(self, params: np.ndarray) -> Layers:
        """Return views into one parameter vector, or into a batch of vectors along the last axis."""
        return Layers(*(params[..., start:end].reshape(params.shape[:-1] + shape) for start, end, shape in self._spans))

    @cached_property
    def _spans(self) -> list[tuple[int, int, tuple[int, ...]]]:
        inputs, outputs, hidden = self.inputs, self.outputs, self.hidden
        shapes = [(inputs, outputs), (outputs,), (inputs, hidden), (hidden,), (hidden, outputs)]
        ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
        return list(zip([0, *ends[:-1]], ends, shapes, strict=True))

    @cached_property
    def runner(self) -> str:
        layers = [f"params[{start}:{end}].reshape({shape})" for start, end, shape in self._spans]
        return runner_text(self._step_text(layers), "float64")

    def python(self, params: np.ndarray) -> str:
        return described_text(self._step_text([array_text(each) for each in self.layers(params)]), self.text(params))

    def compiler_source(self, params: np.ndarray) -> str:
        """Return the same step for the compiler. It does not clip, since exported C clips every policy's action."""
        parameters, fixed, body, action = self._step_parts([*map(array_text, self.layers(params))], MATRIX_PRODUCT)
        return compiler_text(step_text(parameters, fixed, [*body, f"return {action}"]))

    def _step_text(self, layers: list[str]) -> str:
        parameters, fixed, body, action = self._step_parts(layers, ORDERED_PRODUCT)
        if any(self.action.counts):
            body.append(f"y = np.array({action}, float)")
        if "box" not in self.action.kinds:
            return step_text(parameters, fixed, [*body, "return y"])
        fixed |= zip(("LOW", "HIGH", "IDLE"), self.action_range, strict=True)
        body.append("return np.where(np.isnan(y), IDLE, np.minimum(np.maximum(y, LOW), HIGH))")
        return step_text(parameters, fixed, body)

    def _step_parts(self, layers: list[str], product: str) -> tuple[dict[str, str], dict[str, Any], list[str], str]:
        """Return a step's parameter arrays, its fixed arrays, its lines, and an expression for the unclipped action."""
        named = zip(Layers._fields, layers, self._spans, strict=True)
        parameters = {name.upper(): layer for name, layer, (start, end, _) in named if end > start}
        fixed: dict[str, np.ndarray] = {}
        body, inputs = [], "x"
        if any(self.one_hot):
            fixed |= zip(("ENTRY", "VALUE", "ONE_HOT"), self.feature_sources, strict=True)
            body, inputs = ["features = np.where(ONE_HOT, x[ENTRY] == VALUE, x[ENTRY])"], "features"
        body.append(f"y = {product.format(inputs, 'WEIGHTS')} + BIAS")
        if self.hidden:
            body.append(f"hidden = {product.format(inputs, 'HIDDEN_WEIGHTS')} + HIDDEN_BIAS")
            body.append(f"y += {product.format(f'np.maximum(hidden, {LEAK} * hidden)', 'OUTPUT_WEIGHTS')}")
        if "discrete" in self.action.kinds:
            body.append("scores = np.where(y == y, y, -np.inf)  # NaN loses")
        return parameters, fixed, body, f"[{', '.join(self._entry_expressions())}]" if any(self.action.counts) else "y"

    def _entry_expressions(self) -> list[str]:
        """Return a Python expression for each entry of the action, in terms of the outputs `y` and the `scores`."""
        expressions, start = [], 0
        for kind, width, low in zip(self.action.kinds, self.output_widths, self.action.low, strict=True):
            if kind == "discrete":
                expressions.append(f"scores[{start}:{start + width}].argmax()" + (f" + {low:.0f}" if low else ""))
            else:
                expressions.append(f"y[{start}] > 0" if kind == "binary" else f"y[{start}]")
            start += width
        return expressions

    @cached_property
    def feature_names(self) -> list[str]:
        layout = self.observation
        return [
            f"({name} is {_value_name(layout, layout.low[entry] + offset)})" if self.one_hot[entry] else name
            for entry, name in enumerate(layout.names)
            for offset in range(self.feature_widths[entry])
        ]

    @cached_property
    def output_names(self) -> list[str]:
        layout = self.action
        if layout.choice_names:
            return [f"score({name})" for name in layout.choice_names]
        return [
            f"score({name}={layout.low[entry] + offset:g})" if layout.kinds[entry] == "discrete" else name
            for entry, name in enumerate(layout.names)
            for offset in range(self.output_widths[entry])
        ]

    def describe(self) -> str:
        symbols = self.layers(np.char.mod("params[%d]", np.arange(self.size)))
        return "\n".join(
            [
                f"Observation: {describe_entries(self.observation)}.",
                f"The policy is {self._adjective}, with {self.size} parameters:",
                *self._equations(symbols),
                " ".join(self._rules(rough_number)),
            ]
        )

    def text(self, params: np.ndarray) -> str:
        numbers = self.layers(np.array([exact_number(value) for value in params]))
        return "\n".join([*self._equations(numbers), " ".join(self._rules(exact_number))]).replace("+ -", "- ")

    def describe_change(self, place: int, old: Any, new: Any) -> str:
        inputs = [*self.feature_names, "bias"]
        row, column = divmod(place, self.outputs)
        name = f"{inputs[row]} in {self.output_names[column]}" if row < len(inputs) else f"params[{place}]"
        return f"{name}: {old:.4g} \N{RIGHTWARDS ARROW} {new:.4g}"

    def _equations(self, terms: Layers) -> list[str]:
        return [
            f"{name} = {' + '.join([*self._output_products(terms, place), terms.bias[place]])}"
            for place, name in enumerate(self.output_names)
        ]

    def _output_products(self, terms: Layers, place: int) -> list[str]:
        return products(terms.weights[:, place], self.feature_names)

    def _rules(self, number: NumberFormat) -> list[str]:
        """Return sentences that say how the outputs become an action."""
        action, rules = self.action, []
        if "discrete" in action.kinds:
            rules.append("The choice with the highest score is taken.")
        if "binary" in action.kinds:
            rules.append("A switch is on where its output is above 0.")
        ranges: dict[str, list[str]] = {}
        for name, kind, low, high in zip(action.names, action.kinds, action.low, action.high, strict=True):
            if kind == "box" and (limits := describe_range(low, high, number)):
                ranges.setdefault(limits, []).append(name)
        return rules + [f"Clipped to{limits}: {', '.join(names)}." for limits, names in ranges.items()]


def products(factors: np.ndarray, names: list[str]) -> list[str]:
    """Return the text of each product of a factor and a name, leaving out those with a factor of zero."""
    return [f"{factor}*{name}" for factor, name in zip(factors, names, strict=True) if factor not in ("0", "-0")]


def _value_name(layout: Layout, value: float) -> str:
    return layout.choice_names[int(value - layout.low[0])] if layout.choice_names else f"{value:g}"


@dataclass(frozen=True)
class MlpForm(LinearForm):
    """A linear policy plus one layer of leaky ReLU units."""

    hidden: int = 8

    kind: ClassVar[str] = "mlp"
    _adjective: ClassVar[str] = "a small network"

    @property
    def _unit_names(self) -> list[str]:
        return [f"h{unit}" for unit in range(self.hidden)]

    def _equations(self, terms: Layers) -> list[str]:
        units = [
            f"{name} = leaky_relu({' + '.join([*products(weights, self.feature_names), bias])})"
            for name, weights, bias in zip(self._unit_names, terms.hidden_weights.T, terms.hidden_bias, strict=True)
        ]
        return units + super()._equations(terms)

    def _output_products(self, terms: Layers, place: int) -> list[str]:
        return super()._output_products(terms, place) + products(terms.output_weights[:, place], self._unit_names)

    def _rules(self, number: NumberFormat) -> list[str]:
        return [f"leaky_relu(z) is max(z, {LEAK}*z).", *super()._rules(number)]
