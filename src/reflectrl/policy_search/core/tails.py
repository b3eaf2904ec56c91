"""How near a limit a rare episode comes, from the margins of a few.

A search that only avoids the violations that it sees ends on the limit, and breaks it in every episode that is a
little harder. So the least margin seen is carried on along a normal tail.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from reflectrl.tasks.limits import FAR

RARE = 3.2  # standard deviations: one episode in 1,500
MIN_SEEDS = 4  # from which a tail can be told


def backoff(margins: np.ndarray) -> float:
    """How far below the least of one limit's margins that of a rare episode is expected."""
    margins = np.sort(margins[margins < FAR])
    if len(margins) < MIN_SEEDS or margins[-1] <= 0:  # a limit such as `cost == 0` leaves no room to ask for
        return 0.0
    lowest = margins[: max(round(1.5 * len(margins) ** 0.5), MIN_SEEDS)]
    scores = _normal_scores(len(margins))[: len(lowest)]
    width = (scores - scores.mean()) @ (lowest - lowest[0]) / (len(scores) * scores.var())
    return float(width * max(RARE + scores[0], 0))


@cache
def _normal_scores(count: int) -> np.ndarray:
    """Where the sorted values of so many normal draws are expected (Blom, 1958)."""
    return np.array([NormalDist().inv_cdf((rank + 0.625) / (count + 0.25)) for rank in range(count)])
