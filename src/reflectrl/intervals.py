"""Confidence intervals: of a share, such as a success rate, and of a mean."""

import math
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)
FEW_SAMPLES = 10


def errors_for_95(count: int) -> float:
    """How many standard errors reach from the mean of `count` samples to either end of its 95% interval.

    This is Student's t. A few samples cannot show that they are skewed, as returns mostly are, and then it covers only
    88%. Their interval is therefore Student's at 99%.
    """
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.995 if count < FEW_SAMPLES else 0.975))


def wilson_interval(count: int, total: int) -> list[float]:
    """Wilson's 95% interval for `count` in `total`. It has some width even when none or all succeed."""
    centre = count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4)
    low, high = ((centre + sign * margin) / (total + Z_95**2) for sign in (-1, 1))
    return [0.0 if count == 0 else low, 1.0 if count == total else high]
