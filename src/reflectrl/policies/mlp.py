"""A linear policy plus one layer of hidden units."""

from dataclasses import dataclass
from typing import ClassVar

from reflectrl.policies.linear import Layers, LinearForm, products
from reflectrl.policies.words import NumberFormat

LEAK = 0.2  # of the leaky ReLU, as in ProPS


@dataclass(frozen=True)
class MlpForm(LinearForm):
    hidden: int = 8

    kind: ClassVar[str] = "mlp"
    _adjective: ClassVar[str] = "a small network"

    def _output_lines(self) -> list[str]:
        return [
            *super()._output_lines(),
            "h = np.add.reduce(x[:, None] * HIDDEN_WEIGHTS) + HIDDEN_BIAS",
            f"y += np.add.reduce(np.maximum(h, {LEAK} * h)[:, None] * OUTPUT_WEIGHTS)",
        ]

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
