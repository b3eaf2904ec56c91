"""Least squares on columns of any scale, and stepwise selection among them."""

from collections.abc import Hashable, Sequence

import numpy as np

# Limits of precision.
TINY = 1e-300  # keeps a division by zero finite
RIDGE = 1e-9  # keeps a matrix with a unit diagonal invertible
COLLINEAR = 1e-6  # a column that differs from a mix of others by less than this share adds nothing
TIED = 1e-4  # fits that leave less than this share of the variance are tied

ENOUGH = 0.002  # a selection ends when only this share of the variance is left (varied)


def fit(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return least-squares coefficients and residuals.

    Columns may be collinear, all zero, or of very different scales.
    """
    sizes = np.linalg.norm(columns, axis=0)
    sizes[sizes == 0] = 1
    scaled = columns / sizes
    coefficients = np.linalg.solve(scaled.T @ scaled + RIDGE * np.eye(len(sizes)), scaled.T @ target)
    return (coefficients.T / sizes).T, target - scaled @ coefficients


def lagged(values: np.ndarray, count: int, before: np.ndarray | float) -> np.ndarray:
    """Return a matrix whose row t holds rows t, t - 1, ... t - count + 1 of `values`, padded with `before`."""
    padded = np.vstack([np.broadcast_to(before, (count, values.shape[1])), values])
    return np.hstack([padded[count - lag : len(padded) - lag] for lag in range(count)])


def select(
    columns: np.ndarray,
    target: np.ndarray,
    given: np.ndarray,
    groups: Sequence[Hashable],
    *,
    most: int,
    favour: np.ndarray | float = 1.0,
    sign: int = 0,
    least_gain: float = 0.1,
) -> list[int]:
    """Choose by stepwise regression up to `most` columns that explain what the `given` columns leave of `target`.

    At most one column of each group is chosen. A column must remove the share `least_gain` of the remaining variance,
    with a coefficient of the given `sign` if that is not 0. Near ties go to the column with more `favour`.
    """
    numbers = {group: number for number, group in enumerate(groups)}
    group_of = np.array([numbers[group] for group in groups])
    columns = columns - columns.mean(axis=0)
    squares = np.einsum("ij,ij->j", columns, columns)

    def best_beside(others: list[int]) -> tuple[int, float, float]:
        """Return the best column to add, the variance that it removes, and the variance before it."""
        known = np.column_stack([np.ones(len(target)), given, columns[:, others]])
        axes, sizes, _ = np.linalg.svd(known / (np.linalg.norm(known, axis=0) + TINY), full_matrices=False)
        axes = axes[:, sizes > COLLINEAR]
        left = target - axes @ (axes.T @ target)
        agreement, novelty = left @ columns, squares - ((axes.T @ columns) ** 2).sum(axis=0)
        is_open = (novelty > COLLINEAR * squares) & (agreement * sign >= 0) & ~np.isin(group_of, group_of[others])
        gains = np.divide(agreement**2, novelty, out=np.zeros(len(squares)), where=is_open)
        remains = left @ left
        best = int(np.argmax(is_open * favour / (remains * (1 + TIED) - gains + TINY)))
        return best, gains[best], remains

    chosen: list[int] = []
    total = len(target) * target.var()
    while len(chosen) < most and len(groups):
        best, gain, remains = best_beside(chosen)
        if gain <= least_gain * remains or remains <= ENOUGH * total:
            break
        chosen.append(best)
        # Choose each one again given the others, since an early choice may only have been a proxy for a later one.
        for place in range(len(chosen) - 1):
            chosen[place] = best_beside(chosen[:place] + chosen[place + 1 :])[0]
    return chosen
