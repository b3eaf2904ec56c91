"""Which of two controllers is better, for a search, `compare`, the advice about a start, and a study.

A failed episode, in which the simulator raised, hung or gave NaN, is the worst outcome. It has not kept the limits, it
earns the worst return seen unless the user names one, and whoever fails more ranks lower, whatever the returns. An
outage of the simulator is no failed episode: it stops the run.
"""

from typing import NamedTuple


class Rank(NamedTuple):
    """Compares as a tuple, and higher is better."""

    finishing: float
    safety: float
    earned: float


def rank(failures: float, violation: float, earned: float = 0.0) -> Rank:
    """Fewer failed episodes first, then less violation of the limits, then the higher return."""
    return Rank(-failures, -violation, earned)
