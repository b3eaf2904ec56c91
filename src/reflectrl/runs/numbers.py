"""Numbers as a person reads them."""

import math

MISSING = "\N{EN DASH}"


def show(value: str | float | None) -> str:
    """Four significant digits, with no exponent at everyday sizes."""
    if isinstance(value, str | bool):
        return str(value)
    if value is None or math.isnan(value):
        return MISSING
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"


def show_alike(*values: float) -> list[str]:
    """With the same decimals, as a mean and its spread should have."""
    largest = max(map(abs, values))
    if not 1e-3 <= largest < 1e12:
        return [show(value) for value in values]
    decimals = max(0, 3 - max(0, math.floor(math.log10(largest)))) + (largest < 0.1)
    return [f"{value:z,.{decimals}f}" for value in values]


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that lie in [low, high]: about `most` of them at most."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [count * step for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def tick_label(tick: float) -> str:
    return f"{tick + 0.0:,.10g}"
