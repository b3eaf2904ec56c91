"""The less common functions of the subset, written in the subset itself as the prelude is.

`numpy_linalg_det` stands for `numpy.linalg.det`, and takes the arguments that compile. A `raise` is what that function
raises, but `NotImplementedError` refuses the program. An `assert` is a limit of the compiled code.
"""

import math
from typing import Any

import numpy as np

from reflectrl.compiler.lowering.prelude import folded, shape, true_places


def vector_of(values: Any) -> Any:
    if len(shape(values)) != 1:
        raise NotImplementedError
    return np.array(values)


def table_of(values: Any) -> Any:
    if len(shape(values)) != 2:
        raise NotImplementedError
    return np.array(values)


def square_table(values: Any) -> Any:
    if len(table_of(values)) != len(values[0]):
        raise np.linalg.LinAlgError
    return np.array(values, float)


# math, statistics and itertools


def math_dist(p: Any, q: Any) -> float:
    return float(np.linalg.norm(np.subtract(p, q)))


def math_isclose(a: float, b: float, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return bool(a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))


def math_modf(x: float) -> Any:
    return math.copysign(0.0 if math.isinf(x) else np.fmod(x, 1.0), x), float(np.trunc(x))


def math_prod(values: Any, start: Any = 1) -> Any:
    return folded([start, *values], lambda product, value: product * value)


def counted(data: Any, least: int) -> Any:
    if len(list(data)) < least:
        raise ValueError
    return list(data)


def statistics_mean(data: Any) -> Any:
    return sum(counted(data, 1)) / len(list(data))


def statistics_fmean(data: Any) -> float:
    return float(statistics_mean(data))


def statistics_median(data: Any) -> Any:
    ranked = sorted(counted(data, 1))
    return (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2


def statistics_pstdev(data: Any) -> float:
    assert np.all(np.isfinite(counted(data, 1)))
    return float(np.std(list(data)))


def statistics_stdev(data: Any) -> float:
    return statistics_pstdev(counted(data, 2)) * math.sqrt(len(list(data)) / (len(list(data)) - 1))


def itertools_product(first: Any, second: Any = None, repeat: int = 1) -> Any:
    if repeat != (2 if second is None else 1):
        raise NotImplementedError
    return ((x, y) for x in first for y in (first if second is None else second))


# Making and rearranging arrays


def numpy_shape(a: Any) -> Any:
    return shape(a)


def numpy_ndim(a: Any) -> int:
    return len(shape(a))


def numpy_size(a: Any) -> int:
    return len(np.ravel(a))


def numpy_isscalar(element: Any) -> bool:
    return isinstance(element, (int, float, str, np.generic))


def numpy_empty(shape: Any, dtype: Any = None) -> Any:
    return np.zeros(shape, dtype)


def numpy_empty_like(prototype: Any, dtype: Any = None) -> Any:
    return np.zeros_like(prototype, dtype)


def numpy_full_like(a: Any, fill_value: float, dtype: Any = None) -> Any:
    filled = np.zeros_like(a, dtype)
    filled[:] = fill_value
    return np.array(filled)


def numpy_atleast_2d(a: Any) -> Any:
    return np.asarray(a) if len(shape(a)) > 1 else np.reshape(a, (1, -1))


def numpy_expand_dims(a: Any, axis: int) -> Any:
    return np.asarray(a)[None] if axis == 0 else np.reshape(a, (len(vector_of(a)), 1))


def numpy_block(arrays: Any) -> Any:
    if not isinstance(arrays[0], list):
        return np.hstack(arrays)
    rows = np.hstack(arrays[0])
    for i in range(1, len(arrays)):
        rows = np.vstack([rows, np.hstack(arrays[i])])
    return np.array(np.atleast_2d(rows))


def numpy_delete(arr: Any, obj: int) -> Any:
    place = range(len(arr))[obj]
    return vector_of(arr)[[i + int(i >= place) for i in range(len(arr) - 1)]]


def numpy_insert(arr: Any, obj: int, values: Any) -> Any:
    if not isinstance(np.sum(arr), np.floating):
        raise NotImplementedError
    assert -len(arr) <= obj <= len(arr)
    return np.concatenate([vector_of(arr)[:obj], np.ravel(values), vector_of(arr)[obj:]])


def numpy_tile(A: Any, reps: int) -> Any:
    return np.array(list(vector_of(np.atleast_1d(A))) * reps)


def numpy_repeat(a: Any, repeats: int) -> Any:
    return np.array([value for value in np.ravel(a) for _ in range(repeats)])


def numpy_take(a: Any, indices: Any) -> Any:
    return np.array(np.ravel(a))[indices]


def numpy_tril(m: Any, k: int = 0) -> Any:
    return np.where(np.arange(len(m))[:, None] + k >= np.arange(len(m[0])), table_of(m), 0)


def numpy_triu(m: Any, k: int = 0) -> Any:
    return np.where(np.arange(len(m))[:, None] + k <= np.arange(len(m[0])), table_of(m), 0)


# Elementwise functions


def numpy_allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(np.all(np.isclose(a, b, rtol, atol)))


def numpy_array_equal(a1: Any, a2: Any) -> bool:
    return shape(a1) == shape(a2) and bool(np.all(np.ravel(a1) == np.ravel(a2)))


def numpy_fmax(x1: Any, x2: Any) -> Any:
    return np.where(np.isnan(x1), x2, np.where(np.isnan(x2), x1, np.maximum(x1, x2)))


def numpy_fmin(x1: Any, x2: Any) -> Any:
    return np.where(np.isnan(x1), x2, np.where(np.isnan(x2), x1, np.minimum(x1, x2)))


def numpy_heaviside(x1: Any, x2: Any) -> Any:
    return np.where(np.abs(x1) == 0, x2, np.maximum(np.sign(x1), 0.0))


def numpy_logical_xor(x1: Any, x2: Any) -> Any:
    return np.logical_not(x1) != np.logical_not(x2)


def numpy_select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    chosen = default
    for i in range(len(condlist) - 1, -1, -1):
        chosen = np.where(condlist[i], choicelist[i], chosen)
    return np.copy(chosen)


def numpy_sinc(x: Any) -> Any:
    angle = np.pi * np.where(np.abs(x) == 0, 1e-20, x)
    return np.sin(angle) / angle


# Searching, sorting and statistics


def numpy_flatnonzero(a: Any) -> Any:
    return true_places(np.ravel(a))


def numpy_nonzero(a: Any) -> Any:
    return (true_places(vector_of(a)),)


def numpy_argsort(a: Any, kind: Any = None) -> Any:
    values, order = vector_of(a), np.arange(len(a))
    for i in range(1, len(a)):
        for j in range(i, 0, -1):
            if values[order[j - 1]] <= values[order[j]] or np.isnan(values[order[j]]):
                break
            order[j - 1], order[j] = order[j], order[j - 1]
    return np.array(order)


def numpy_searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    assert np.all(np.diff(a) >= 0)  # otherwise NumPy's answer depends on its search

    def place(value: float) -> Any:
        return len(a) - np.count_nonzero(np.array(a) >= value if side == "left" else np.array(a) > value)

    return np.array([place(value) for value in vector_of(v)]) if shape(v) else place(v)


def numpy_digitize(x: Any, bins: Any, right: bool = False) -> Any:
    return numpy_searchsorted(bins, x, "left" if right else "right")


def numpy_nanmax(a: Any) -> Any:
    return folded(np.ravel(a), numpy_fmax)


def numpy_nanmin(a: Any) -> Any:
    return folded(np.ravel(a), numpy_fmin)


def numpy_nansum(a: Any) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a))


def numpy_nanmean(a: Any) -> Any:
    return numpy_nansum(a) / np.count_nonzero(~np.isnan(a))


def numpy_average(a: Any, *, weights: Any = None) -> Any:
    if weights is not None and np.sum(weights) == 0:
        raise ZeroDivisionError
    return np.mean(a) if weights is None else np.sum(np.multiply(a, weights)) / np.sum(weights)


def numpy_quantile(a: Any, q: float) -> Any:
    ranked, place = np.sort(np.ravel(a)), q * (np.size(a) - 1)
    assert 0 <= q <= 1
    low, high = ranked[math.floor(place)], ranked[math.ceil(place)]
    return ranked[-1] if np.isnan(ranked[-1]) else low + (high - low) * (place - math.floor(place))


def numpy_percentile(a: Any, q: float) -> Any:
    return numpy_quantile(a, q / 100)


def numpy_cumprod(a: Any) -> Any:
    products = list(np.ravel(a) + 0)
    for i in range(1, len(products)):
        products[i] *= products[i - 1]
    return np.array(products)


# Signals


def numpy_gradient(f: Any, spacing: float = 1.0) -> Any:
    steps = np.diff(f) / float(spacing)
    return np.concatenate([steps[:1], (steps[1:] + steps[:-1]) / 2, steps[-1:]])


def numpy_unwrap(p: Any) -> Any:
    steps = np.diff(p)
    wrapped = np.mod(steps + np.pi, 2 * np.pi) - np.pi
    turns = np.where(np.abs(steps) < np.pi, 0.0, np.where((wrapped == -np.pi) & (steps > 0), np.pi, wrapped) - steps)
    return np.array(p) + np.append(0.0, np.cumsum(turns))


def numpy_convolve(a: Any, v: Any, mode: str = "full") -> Any:
    x, y = vector_of(a), vector_of(v)
    sums = np.array(
        [sum([x[i - j] * y[j] for j in range(len(y)) if 0 <= i - j < len(x)]) for i in range(len(x) + len(y) - 1)]
    )
    overlap = min(len(x), len(y)) - 1
    first = {"full": 0, "same": overlap // 2, "valid": overlap}[mode]
    return np.array(sums[first : first + len(sums) - overlap * {"full": 0, "same": 1, "valid": 2}[mode]])


def numpy_polyfit(x: Any, y: Any, deg: int) -> Any:
    powers = np.array(vector_of(x), float)[:, None] ** np.arange(deg, -1, -1)
    scales = np.sqrt(np.sum(powers * powers, axis=0))
    return pseudo_inverse(powers / scales, len(x) * 2.0**-52) @ vector_of(y) / scales


# Linear algebra


def numpy_inner(a: Any, b: Any) -> Any:
    return vector_of(a) @ vector_of(b)


def numpy_cross(a: Any, b: Any) -> Any:
    x, y = vector_of(a), vector_of(b)
    if len(x) != 3 or len(y) != 3:
        raise NotImplementedError
    return np.array([x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]])


def numpy_linalg_det(a: Any) -> Any:
    """Multiply the pivots of Gaussian elimination."""
    rows, product = square_table(a).copy(), np.float64(1.0)
    for k in range(len(a)):
        best = k
        for i in range(len(a)):
            if i > k and abs(rows[i, k]) > abs(rows[best, k]):
                best = i
        pivot = rows[best].copy()
        rows[best] = rows[k].copy()
        product = product * (pivot[k] if best == k else -pivot[k])
        for i in range(len(a)):
            if i > k and pivot[k] != 0:
                rows[i] -= rows[i, k] / pivot[k] * pivot
    return product


def numpy_linalg_matrix_power(a: Any, n: int) -> Any:
    factor, power = np.linalg.inv(a) if n < 0 else square_table(a), np.eye(len(a))
    for _ in range(abs(n)):
        power = power @ factor
    return np.array(power)


def numpy_linalg_cholesky(a: Any) -> Any:
    lower = np.zeros_like(square_table(a))
    for j in range(len(a)):
        rest = a[j][j] - lower[j] @ lower[j]
        if rest <= 0:
            raise np.linalg.LinAlgError
        for i in range(len(a)):
            if i > j:
                lower[i, j] = (a[i][j] - lower[i] @ lower[j]) / np.sqrt(rest)
        lower[j, j] = np.sqrt(rest)
    return np.array(lower)


def numpy_linalg_pinv(a: Any, rcond: float = 1e-15) -> Any:
    return pseudo_inverse(table_of(a), rcond)


def numpy_linalg_lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    """Only the solution is computed. The other three results cannot be used."""
    cutoff = max(shape(a)) * 2.0**-52 if rcond is None else rcond if rcond >= 0 else 2.0**-53
    return pseudo_inverse(table_of(a), cutoff) @ np.array(b), np.linalg, np.linalg, np.linalg


def pseudo_inverse(table: Any, cutoff: float) -> Any:
    """Drop the singular values under `cutoff` times the largest, and invert the others."""
    if not np.all(np.isfinite(table)):
        raise np.linalg.LinAlgError
    is_wide = len(table) < len(table[0])
    return np.array(inverse_of_wide(table, cutoff) if is_wide else inverse_of_wide(table.T, cutoff).T)


def inverse_of_wide(table: Any, cutoff: float) -> Any:
    """Rotate pairs of rows until all are orthogonal, which is the one-sided Jacobi method of finding an SVD."""
    rows, size = np.hstack([np.array(table, float), np.eye(len(table))]), len(table[0])
    for _ in range(15):
        has_turned = False
        for i in range(len(rows)):
            for j in range(i):
                x, y = rows[i].copy(), rows[j].copy()
                xx, yy, xy = x[:size] @ x[:size], y[:size] @ y[:size], x[:size] @ y[:size]
                if abs(xy) > 1e-15 * np.sqrt(xx * yy):
                    angle, has_turned = np.arctan(2 * xy / (xx - yy)) / 2, True
                    cos, sin = np.cos(angle), np.sin(angle)
                    rows[i], rows[j] = cos * x + sin * y, cos * y - sin * x
        if not has_turned:
            break
    squares = np.sum(rows[:, :size] * rows[:, :size], axis=1)
    weights = np.where(squares > cutoff * cutoff * np.max(squares), 1 / squares, 0.0)
    return np.array(rows[:, :size].T * weights @ rows[:, size:])
