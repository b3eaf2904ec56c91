"""The range that every policy's actions are kept in, and what doing nothing means."""

from typing import NamedTuple

import numpy as np

from reflectrl.tasks.spaces import Layout, Part

LARGEST_FLOAT = 1e30  # where a space gives no bound
LARGEST_WHOLE = 2.0**53  # a float holds every whole number up to here


class ActionRange(NamedTuple):
    """For each entry of an action: finite bounds that its type can hold, and its idle value.

    Idle is zero where the bounds allow it, else their middle (or the only bound). A discrete entry idles
    at its first choice.
    """

    low: np.ndarray
    high: np.ndarray
    idle: np.ndarray

    @classmethod
    def of(cls, action: Layout) -> "ActionRange":
        least, most = np.array([_type_limits(part) for part in action.parts for _ in range(part.size)]).T
        low, high = np.clip(action.low, least, most), np.clip(action.high, least, most)
        middle = np.where((low > least) & (high < most), (low + high) / 2, np.clip(0.0, low, high))
        middle = np.where(whole_entries(action), np.rint(middle), middle)
        idle = np.where((low <= 0) & (high >= 0), 0.0, middle)
        return cls(low, high, np.where(action.counts, low, idle))


def whole_entries(action: Layout) -> list[bool]:
    return [part.is_whole for part in action.parts for _ in range(part.size)]


def _type_limits(part: Part) -> tuple[float, float]:
    if not part.is_whole:
        largest = min(float(np.finfo(part.dtype).max), LARGEST_FLOAT)
        return -largest, largest
    return -LARGEST_WHOLE, LARGEST_WHOLE  # a narrower type has its own limits as the space's bounds
