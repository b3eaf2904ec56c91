"""The confidence interval of a share, such as a success rate."""

import math
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)


def wilson_interval(count: int, total: int) -> list[float]:
    """Wilson's 95% interval for `count` in `total`. It has some width even when none or all succeed."""
    centre = count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4)
    low, high = ((centre + sign * margin) / (total + Z_95**2) for sign in (-1, 1))
    return [0.0 if count == 0 else low, 1.0 if count == total else high]
