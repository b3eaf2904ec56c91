"""The commonest functions of the library, each for a whole batch of transitions.

A value's last axis is the batch, of size 1 for a constant. NumPy aligns shapes from the right, so
broadcasting between such values is just what it is between the values of a single transition.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

MAX_ENTRIES = 4096  # of one transition's vector, and of one loop


class Rejection(ValueError):
    """Why a program cannot be used, in words for the model that wrote it."""


class Unsupported(Exception):
    """A batch cannot do this. Python will, one transition at a time, or will say what is wrong with it."""


def array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list):
        require_size(sum(math.prod(np.shape(item)[:-1]) for item in map(array, value)))
        return np.stack(np.broadcast_arrays(*map(array, value)))
    if isinstance(value, int | float):
        return np.array([value], bool if isinstance(value, bool) else float)
    raise Unsupported("a number or an array of numbers is needed here")


def number(value: Any) -> np.ndarray:
    return array(value).astype(float, copy=False)


def scalar(value: Any) -> np.ndarray:
    value = array(value)
    if math.prod(value.shape[:-1]) != 1:
        raise Unsupported(f"one number is needed here, not an array of shape {value.shape[:-1]}")
    return value.ravel()


def truth(value: Any) -> np.ndarray:
    return scalar(value).astype(bool, copy=False)


def whole(value: Any) -> int:
    value = scalar(value)
    if len(value) > 1 or value[0] % 1:
        raise Unsupported("an index, size or count must be a whole number that does not depend on the inputs")
    return int(value[0])


def items(value: Any) -> list[Any]:
    if isinstance(value, list | dict) or array(value).ndim > 1:
        return list(value)
    raise Unsupported("a list or an array is needed here, not one number")


def require_size(entries: int) -> int:
    if entries > MAX_ENTRIES:
        raise Unsupported(f"arrays and loops are limited to {MAX_ENTRIES} entries")
    return entries


def power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return base ** exponent.item() if exponent.shape == (1,) else base**exponent  # squares take a fast path


def dot(left: Any, right: Any) -> np.ndarray:
    left, right = number(left), number(right)
    if 1 in (left.ndim, right.ndim):
        return left * right
    if left.shape[-2] != right.shape[0]:
        raise Unsupported(f"cannot multiply the shapes {left.shape[:-1]} and {right.shape[:-1]}")
    rows, columns = "i" * (left.ndim - 2), "k" * (right.ndim - 2)
    return np.einsum(f"{rows}j...,j{columns}...->{rows}{columns}...", left, right)


def _elementwise(function: Callable[..., Any], count: int = 1) -> Callable[..., np.ndarray]:
    def apply(*values: Any) -> np.ndarray:
        if len(values) != count:  # NumPy would write its result into one more
            raise Unsupported(f"this function takes {count} arguments")
        return function(*map(number, values))

    return apply


def _reduction(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    def apply(values: Any, axis: Any = None) -> np.ndarray:
        values = number(values)
        axes = tuple(range(values.ndim - 1))
        return function(values, axis=axes if axis is None else axes[whole(axis)])

    return apply


def _extreme(pick: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda *values: reduce(pick, map(scalar, values if len(values) > 1 else items(values[0])))


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> np.ndarray:
    above = number(a) if a_min is None else np.maximum(number(a), number(a_min))
    return above if a_max is None else np.minimum(above, number(a_max))


def _norm(x: Any, ord: Any = 2) -> np.ndarray:
    sizes, order = np.abs(_flat(x)), number(ord)
    return sizes.max(axis=0) if np.isinf(order).all() else power(power(sizes, order).sum(axis=0), 1 / order)


def _flat(value: Any) -> np.ndarray:
    value = number(value)
    return value.reshape(-1, value.shape[-1])


def _reshape(value: Any, *shape: Any) -> np.ndarray:
    sizes = shape[0] if isinstance(shape[0], list) else shape
    return array(value).reshape(*map(whole, sizes), array(value).shape[-1])


def _squeeze(value: Any) -> np.ndarray:
    value = array(value)
    return value.reshape(*(size for size in value.shape[:-1] if size > 1), value.shape[-1])


def _convert(value: Any, dtype: Any = None) -> np.ndarray:
    return number(value) if dtype is None else dtype(number(value))


def _filled(fill: float) -> Callable[..., np.ndarray]:
    return lambda size, dtype=None: np.full((require_size(whole(size)), 1), fill)


def _range(*bounds: Any) -> list[np.ndarray]:
    steps = range(*map(whole, bounds))
    require_size(len(steps[: MAX_ENTRIES + 1]))
    return [array(step) for step in steps]


def _round(value: Any, digits: Any = 0) -> np.ndarray:
    return np.round(number(value), whole(digits))


def _log(value: Any, base: Any = math.e) -> np.ndarray:
    return np.log(number(value)) / np.log(number(base))


def _diag(entries: Any) -> np.ndarray:
    require_size(len(items(entries)) ** 2)
    return np.eye(len(entries))[:, :, None] * number(entries)


def _eye(size: Any) -> np.ndarray:
    require_size(whole(size) ** 2)
    return np.eye(whole(size))[:, :, None]


def _interp(x: Any, xp: Any, fp: Any) -> np.ndarray:
    return np.interp(number(x), number(xp).squeeze(-1), number(fp).squeeze(-1))


def _vector(value: Any) -> np.ndarray:
    """A stand-in, to ask about its type. A batch does not know the types of numbers, nor lists from tuples."""
    if not isinstance(value, np.ndarray) or value.ndim < 2:
        raise Unsupported("only an array's type is known")
    return value


def _isinstance(value: Any, types: Any) -> np.ndarray:
    listed = types if isinstance(types, list) else [types]
    return array(any(each is type(_vector(value)) for each in listed))


_SHARED_UNARY = [
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "exp", "expm1", "log1p", "log2", "log10",
    "sqrt", "cbrt", "fabs", "floor", "ceil", "trunc", "degrees", "radians", "isfinite", "isnan", "isinf",
]  # fmt: skip
_SHARED_BINARY = ["atan2", "hypot", "pow", "copysign", "fmod"]
_NUMPY_UNARY = [
    "abs", "absolute", "arcsin", "arccos", "arctan", "log", "square", "sign", "deg2rad", "rad2deg", "logical_not",
]  # fmt: skip
_NUMPY_BINARY = [
    "arctan2", "power", "maximum", "minimum", "mod", "remainder", "logaddexp", "logical_and", "logical_or", "isclose",
]  # fmt: skip
_REDUCTIONS = {
    name: _reduction(getattr(np, name)) for name in ("sum", "mean", "prod", "min", "max", "std", "var", "any", "all")
}
_SHARED = {
    **{name: _elementwise(getattr(np, name)) for name in _SHARED_UNARY},
    **{name: _elementwise(getattr(np, name), 2) for name in _SHARED_BINARY},
    **{name: array(getattr(math, name)) for name in ("pi", "e", "inf", "nan")},
}
_ARRAY_FUNCTIONS = _REDUCTIONS | {
    "clip": _clip,
    "dot": dot,
    "ravel": _flat,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "copy": array,
}


class Module(dict[str, Any]):
    """Unlike a program's own dict, its entries are read as attributes."""


MODULES = {"math": Module(_SHARED, log=_log, tau=array(math.tau)), "numpy.linalg": Module(norm=_norm)}
_NUMPY = {
    **_SHARED,
    **{name: _elementwise(getattr(np, name)) for name in _NUMPY_UNARY},
    **{name: _elementwise(getattr(np, name), 2) for name in _NUMPY_BINARY},
    **_ARRAY_FUNCTIONS,
    **dict.fromkeys(("array", "asarray"), _convert),
    **dict.fromkeys(("float32", "float64"), number),
    "atleast_1d": lambda value: _flat(value) if array(value).ndim == 1 else array(value),
    "concatenate": lambda parts: array([entry for part in parts for entry in items(part)]),
    "diag": _diag,
    "diff": lambda value: np.diff(number(value), axis=-2),
    "eye": _eye,
    "interp": _interp,
    "ndarray": np.ndarray,
    "linalg": MODULES["numpy.linalg"],
    "nan_to_num": lambda x, **fills: np.nan_to_num(number(x), **{key: array(v).item() for key, v in fills.items()}),
    "ones": _filled(1.0),
    "round": _round,
    "where": lambda condition, yes, no: np.where(array(condition), array(yes), array(no)),
    "zeros": _filled(0.0),
}
MODULES["numpy"] = Module(_NUMPY)
METHODS: dict[str, Any] = _ARRAY_FUNCTIONS | {"astype": _convert, "flatten": _flat, "item": scalar}
PROPERTIES: dict[str, Any] = {
    "shape": lambda value: [array(size) for size in value.shape[:-1]],
    "size": lambda value: array(math.prod(value.shape[:-1])),
    "ndim": lambda value: array(value.ndim - 1),
}
LIST_METHODS: dict[str, Any] = {"append": list.append, "extend": lambda values, more: values.extend(items(more))}
DICT_METHODS: dict[str, Any] = {
    "get": dict.get,
    "keys": list,
    "values": lambda table: list(table.values()),
    "items": lambda table: [list(pair) for pair in table.items()],
}
BUILTINS: dict[str, Any] = {
    "abs": _elementwise(np.abs),
    "all": lambda values: _REDUCTIONS["all"](items(values)),
    "any": lambda values: _REDUCTIONS["any"](items(values)),
    "bool": lambda value: array(value).astype(bool),
    "dict": lambda **entries: entries,
    "enumerate": lambda values: [[array(index), item] for index, item in enumerate(items(values))],
    "float": number,
    "hasattr": lambda value, name: array(hasattr(_vector(value), name)),
    "isinstance": _isinstance,
    "int": _elementwise(np.trunc),
    "len": lambda values: array(len(items(values))),
    "list": items,
    "map": lambda function, *lists: list(map(function, *map(items, lists))),
    "max": _extreme(np.maximum),
    "min": _extreme(np.minimum),
    "pow": _elementwise(power, 2),
    "range": _range,
    "round": _round,
    "sum": lambda values, start=0: reduce(np.add, map(number, items(values)), number(start)),
    "tuple": items,
    "zip": lambda *lists: [list(group) for group in zip(*map(items, lists), strict=False)],
}
