"""Library functions written in the subset itself, to be inlined where a program uses them.

They are lowered like any program, so they must keep to what can be. None changes its arguments. A `raise` is what
the function that one stands for would raise, and an `assert` is a limit of the compiled code.
"""

import math
from typing import Any

import numpy as np


def quot(dividend: int, divisor: int) -> int:
    """Divide whole numbers towards zero. Lowering replaces a call by the IR's own operation."""
    raise NotImplementedError


def rem(dividend: int, divisor: int) -> int:
    """Return the remainder of `quot`. Lowering replaces a call by the IR's own operation."""
    raise NotImplementedError


def shape(values: Any) -> tuple[int, ...]:
    """Return `np.shape(values)`. Lowering replaces a call by its own function."""
    raise NotImplementedError


def true_places(values: Any) -> Any:
    """Return the indices of a vector's numbers that are not zero. Lowering replaces a call by its own function."""
    raise NotImplementedError


def mod_whole(dividend: int, divisor: int) -> int:
    rest = rem(dividend, divisor)
    if rest < 0 if divisor > 0 else rest > 0:
        rest += divisor
    return rest


def floordiv_whole(dividend: int, divisor: int) -> int:
    return quot(dividend - dividend % divisor, divisor)


def mod_real(dividend: float, divisor: float) -> float:
    rest = np.fmod(dividend, divisor)
    if rest < 0 if divisor > 0 else rest > 0:
        rest += divisor
    return math.copysign(rest, divisor)


def floordiv_real(dividend: float, divisor: float) -> float:
    """Divide as CPython does, from the exact remainder, so that 1 // 0.1 is 9."""
    rest = np.fmod(dividend, divisor)
    quotient = np.rint((dividend - rest) / divisor)
    if rest < 0 if divisor > 0 else rest > 0:
        quotient -= 1
    return quotient if divisor != 0 else np.divide(dividend, divisor)


def round_decimal(value: float, scale: float) -> float:
    """Round the exact value, as Python does: 0.15 is a little under a half, though 0.15 * 10 is 1.5."""
    scaled = value * scale
    rounded = np.rint(scaled)
    if abs(scaled - rounded) == 0.5:
        high = value * 134217729.0 - (value * 134217729.0 - value)  # Veltkamp's split, for an exact product
        excess = high * scale - scaled + (value - high) * scale
        if excess != 0:
            rounded = scaled + math.copysign(0.5, excess)
    return rounded / scale


def total(values: Any, start: Any) -> Any:
    total = start
    for term in values:
        total = total + term
    return total


def folded(values: Any, combine: Any) -> Any:
    """Combine the values from left to right, as `functools.reduce` does."""
    if len(values) == 0:
        raise ValueError
    best = values[0]
    for value in values[1:]:
        best = combine(best, value)
    return best


def first_largest(values: Any, sign: int, nan_wins: bool) -> int:
    """Return the index of the first maximum, or of the first minimum if `sign` is negative."""
    if len(values) == 0:
        raise ValueError
    best, largest = 0, values[0]
    for i, value in enumerate(values):
        if (value > largest if sign > 0 else value < largest) or (nan_wins and value != value and largest == largest):
            best, largest = i, value
    return best


def count(values: Any, wanted: Any) -> int:
    found = 0
    for value in values:
        if value == wanted:
            found += 1
    return found


def contains(values: Any, wanted: Any) -> bool:
    return count(values, wanted) > 0


def index(values: Any, wanted: Any) -> int:
    found = -1
    for i, value in enumerate(values):
        if value == wanted:
            found = i
            break
    if found < 0:
        raise ValueError
    return found


def ordered(values: Any) -> Any:
    """Sort by insertion, which is stable. NaN goes last, as in NumPy."""
    ordered = list(values)
    for i in range(1, len(values)):
        for j in range(i, 0, -1):
            if ordered[j - 1] <= ordered[j] or ordered[j] != ordered[j]:
                break
            ordered[j - 1], ordered[j] = ordered[j], ordered[j - 1]
    return ordered


def python_sorted(values: Any) -> Any:
    """Sort as CPython does under 64 items, which decides where a NaN goes: a first run, then binary insertion."""
    ordered, run = list(values), min(len(values), 2)
    falls = len(values) > 1 and values[1] < values[0]
    for i in range(2, len(values)):
        if (values[i] < values[i - 1]) != falls:
            break
        run = i + 1
    for i in range(len(values)):
        assert len(values) < 64 or values[i] == values[i]
        if i < run:
            ordered[i] = values[run - 1 - i] if falls else values[i]
            continue
        low, high = 0, i
        for _ in range(len(values)):
            if low >= high:
                break
            middle = quot(low + high, 2)
            low, high = (low, middle) if values[i] < ordered[middle] else (middle + 1, high)
        for j in range(i, 0, -1):
            if j <= low:
                break
            ordered[j] = ordered[j - 1]
        ordered[low] = values[i]
    return ordered


def mean(values: Any) -> Any:
    return np.sum(values) / len(values)


def prod(values: Any) -> Any:
    return folded(values, np.multiply) if len(values) else 1


def median(values: Any) -> Any:
    if len(values) == 0:
        return np.nan
    ranked = np.sort(values)
    middle = (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2
    return middle if ranked[-1] == ranked[-1] else ranked[-1]


def var(values: Any) -> Any:
    return np.mean(np.square(values - np.mean(values)))


def std(values: Any) -> Any:
    return np.sqrt(np.var(values))


def norm(values: Any) -> Any:
    return np.sqrt(np.sum(np.square(values * 1.0)))


def norm_of_order(values: Any, order: float) -> Any:
    sizes = np.abs(values * 1.0)
    return np.max(sizes) if order == math.inf else np.sum(sizes**order) ** (1 / order)


def logaddexp(x: float, y: float) -> Any:
    gap = 0.0 if x == y else np.abs(x - y)  # equal infinities have no difference
    return np.maximum(x, y) + np.log1p(np.exp(-gap))


def isclose(x: float, y: float, rtol: float, atol: float) -> Any:
    return x == y or (np.abs(x - y) <= atol + rtol * np.abs(y) and np.isfinite(y))


def ptp(values: Any) -> Any:
    return np.max(values) - np.min(values)


def cumsum(values: Any) -> Any:
    sums = list(np.ravel(values) + 0)
    for i in range(1, len(sums)):
        sums[i] += sums[i - 1]
    return sums


def diff(values: Any) -> Any:
    return np.subtract(values[1:], values[:-1])


def outer(left: Any, right: Any) -> Any:
    return np.array([np.multiply(value, np.ravel(right)) for value in np.ravel(left)])


def polyval(coefficients: Any, x: Any) -> Any:
    result = np.multiply(x, 0.0)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


def interp(x: float, knots: Any, heights: Any) -> Any:
    assert len(knots) == len(heights)
    height = x if x != x else heights[0]
    for i in range(1, len(knots)):
        assert knots[i - 1] <= knots[i]  # otherwise NumPy's answer depends on its search
        if x >= knots[i]:
            height = heights[i]
        elif x >= knots[i - 1]:
            slope = np.divide(heights[i] - heights[i - 1], knots[i] - knots[i - 1])
            height = slope * (x - knots[i - 1]) + heights[i - 1]
    return np.float64(height)


def solved(system: Any, size: int) -> Any:
    """Return X of A X = B, given the table [A B], by Gauss-Jordan elimination with partial pivoting."""
    rows = system.copy()
    for k in range(size):
        best = k
        for i in range(size):
            if i > k and abs(rows[i, k]) > abs(rows[best, k]):
                best = i
        pivot = rows[best, k]
        if pivot == 0:
            raise np.linalg.LinAlgError
        for j in range(len(rows[0])):
            scaled = rows[best, j] / pivot
            rows[best, j] = rows[k, j]
            rows[k, j] = scaled
        for i in range(size):
            factor = rows[i, k]
            for j in range(len(rows[0])):
                if i != k:
                    rows[i, j] -= factor * rows[k, j]
    return rows[:, size:]
