"""A program's constants as coordinates in which a step of 1 is a fair change for any of them.

Each axis is `origin + unit * sinh(x)`: linear near its origin and logarithmic beyond. A gain's origin is zero and its
unit is small, so it moves by factors and can still change sign. An offset, such as 300 K, is its own origin.
"""

from collections.abc import Sequence

import numpy as np

from reflectrl.programs.constants import Constant
from reflectrl.tasks.spaces import Layout

GAIN_UNIT = 0.05  # of the starting value
RANGE_UNIT = 1 / 6  # of a range's width
REACH = 9.0  # from the start, along any axis: a factor of 8,000 for a gain
RESOLUTION = 1e-3  # of a step; finer digits would only clutter the program


class ConstantSpace:
    def __init__(self, constants: Sequence[Constant], start: np.ndarray, layouts: Sequence[Layout] = ()) -> None:
        """The bounds of `layouts` tell which constants are offsets in a signal's own units."""
        self.start, self.size = start, len(start)
        self._low, self._high = np.array([[each.low for each in constants], [each.high for each in constants]])
        self._integer = np.array([each.integer for each in constants], bool)
        widths = np.array([_width(each, value, layouts) for each, value in zip(constants, start, strict=True)])
        self.is_gain = np.isinf(widths)
        self._origin = np.where(self.is_gain, 0.0, start)
        # A gain that starts from zero has only the other constants to take its size from.
        usual = 2 * np.median(abs(start[self.is_gain & (start != 0)]).tolist() or 1.0)
        self._unit = np.where(self.is_gain, GAIN_UNIT * np.where(start, abs(start), usual), RANGE_UNIT * widths)
        self._unit = np.maximum(self._unit, self._integer / 2)

    def points(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self._origin) / self._unit)

    def values(self, points: np.ndarray) -> np.ndarray:
        """The nearest constants that are allowed. One that has not moved keeps every digit that it was written with."""
        start = self.points(self.start)
        points = points.clip(start - REACH, start + REACH)
        values = self._origin + self._unit * np.sinh(points)
        grid = 10 ** -np.floor(np.log10(RESOLUTION * self._unit * np.cosh(points)))
        values = np.where(grid < 1, np.rint(values * grid) * np.rint(1 / grid), np.rint(values * grid) / grid)
        values = np.where(self._integer, np.rint(values), values).clip(self._low, self._high)
        return np.asarray(np.where(abs(points - start) < RESOLUTION, self.start, values) + 0.0)

    def moved(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.values(self.points(values) + steps)

    def narrow(self, axis: int, origin: float, unit: float) -> None:
        """From now on this constant is an offset, for which `unit` is a fair change."""
        self._origin[axis], self._unit[axis], self.is_gain[axis] = origin, max(unit, self._integer[axis] / 2), False


def _width(constant: Constant, value: float, layouts: Sequence[Layout]) -> float:
    """Of the range over which a constant moves evenly; infinite if it moves by factors."""
    width = constant.high - constant.low
    if width < np.inf:
        return np.inf if 0 < abs(value) < width / 20 else width
    bounds = [pair for layout in layouts for pair in zip(layout.low, layout.high, strict=True)]
    return min(
        (high - low for low, high in bounds if low <= value <= high and abs(value) > 2 * (high - low) > 0),
        default=np.inf,
    )
