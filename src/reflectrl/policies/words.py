"""Spaces and numbers in words, as every kind of policy shows them."""

from collections.abc import Callable

import numpy as np

from reflectrl.tasks.spaces import Layout

NumberFormat = Callable[[float], str]


def exact_number(value: float) -> str:
    """The fewest digits that read back as the same number."""
    return repr(float(value)).removesuffix(".0")


def rough_number(value: float) -> str:
    return f"{value:.3g}"


def describe_range(low: float, high: float, number: NumberFormat = rough_number) -> str:
    return f" [{number(low)}, {number(high)}]" if np.isfinite(low) or np.isfinite(high) else ""


def describe_entries(layout: Layout) -> str:
    bounds = zip(layout.names, layout.low, layout.high, strict=True)
    return ", ".join(name + describe_range(low, high) for name, low, high in bounds)


def element_name(layout: Layout, index: int) -> str:
    """One element of a finite space, such as `x=1 y=2` or `push_left`."""
    if layout.choice_names:
        return layout.choice_names[index]
    return " ".join(f"{name}={value:g}" for name, value in zip(layout.names, layout.values_at(index), strict=True))
