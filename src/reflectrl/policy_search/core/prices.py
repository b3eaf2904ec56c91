"""What it costs a policy to come near each limit while a search lasts, as in an augmented Lagrangian.

Ranking safe policies first from the start favours those that are safe by doing little. A price lets the search find
what controls the plant well. The price, and the room that is charged for, then rise while the incumbent is unsafe.
Margins come as a table, with a row for each seed and a column for each limit.
"""

import numpy as np

from reflectrl.policy_search.core.tails import MIN_SEEDS, backoff
from reflectrl.tasks.limits import FAR

MARKUPS, MILD_MARKUPS = (2.0, 16.0), (1.0, 4.0)  # the first and the last price, over the going rate
ROOM_GAIN = 0.5  # the share of a shortfall that one revision makes up
CEILING = 1.0  # on an episode's charge, in spans of all returns seen; beyond it, crashing at once would pay


class Prices:
    def __init__(self, limits: int = 0, is_mild: bool = False) -> None:
        """Mild prices suit programs, whose constants can be corrected one by one at the end."""
        first, self._last_markup = MILD_MARKUPS if is_mild else MARKUPS
        self.has_limits = limits > 0
        self._rates = np.ones(limits)  # the going rate: the return that trials differ by, for each unit of margin
        self._markups = np.full(limits, first)
        self._room = np.zeros(limits)
        self._ceiling = np.inf

    def charges(self, margins: np.ndarray, violations: np.ndarray) -> np.ndarray:
        """One for each seed."""
        depths = np.maximum(-margins, 0).sum(axis=1)
        durations = violations / np.where(depths, depths, 1.0)  # about the steps that a breach lasted
        nearness = np.maximum(self._room - margins, 0) * (margins != 0)  # right on a limit, a clip holds it there
        charges = nearness @ (self._rates * self._markups) * (1 + np.log1p(durations))
        return np.asarray(charges / (1 + charges / self._ceiling))

    def rescale(self, gaps: np.ndarray, span: float) -> None:
        """`gaps` has a row for each pair of trials on common seeds: their difference in return, then in margins."""
        self._ceiling = CEILING * span if span > 0 else np.inf
        returns, *margins = np.abs(gaps).T
        for limit, column in enumerate(margins):
            if (telling := (returns > 0) & (column > 0) & (column < FAR / 1000)).any():
                self._rates[limit] = np.median(returns[telling]) / np.median(column[telling])

    def revise(self, margins: np.ndarray) -> None:
        """By the incumbent's margins."""
        self._markups = (self._markups * np.where(margins.min(axis=0) < 0, 2, 1)).clip(max=self._last_markup)
        for limit, column in enumerate(margins.T):
            if len(column := column[column < FAR]) >= MIN_SEEDS:
                low, middle, high = np.percentile(column, [25, 50, 75])
                column = np.maximum(column, low - 1.5 * (high - low))  # a disaster says nothing of the room needed
                rare = column.min() - backoff(column)
                # An optimiser settles where some, but under half, of its episodes are charged.
                self._room[limit] = np.clip(self._room[limit] - ROOM_GAIN * rare, (low - rare) / 2, middle - rare)
                self._room[limit] *= column.max() > 0
