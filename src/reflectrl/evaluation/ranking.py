"""The order in which controllers rank, in a search, in `compare`, in the advice about a start and in a study.

A failed episode, in which the simulator raised an error, hung or gave NaN, is the worst outcome. It counts as breaking
the limits, and it earns the worst return seen unless the user names another. The controller with more of them ranks
lower, whatever the returns. An outage of the simulator is not a failed episode: it stops the run.
"""

from typing import NamedTuple


class Rank(NamedTuple):
    """A sort key that compares as a tuple. Higher is better."""

    finishing: float
    safety: float
    earned: float


def rank(failures: float, violation: float, earned: float = 0.0) -> Rank:
    """Return a key that puts fewer failed episodes first, then less violation of the limits, then the higher return."""
    return Rank(-failures, -violation, earned)
