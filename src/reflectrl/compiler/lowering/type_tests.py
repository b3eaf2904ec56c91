"""Deciding `isinstance`, `hasattr` and `is True` from what is known of a value before the program runs."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reflectrl.compiler.ir import Expr, Kind, Origin
from reflectrl.compiler.lowering.scalars import FALSE, Unsupported, both, compare, literal, with_origin
from reflectrl.compiler.lowering.storage import Table
from reflectrl.compiler.lowering.values import Maybe, Named, Sort, Value, Vector, choose, describe, optional
from reflectrl.programs.runtime.library import MODULES

CLASSES: dict[str, Any] = {
    **{each.__name__: each for each in (bool, int, float, str, list, tuple, dict, set, range, Sequence)},
    **{f"numpy.{name}": each for name in MODULES["numpy"] if isinstance(each := getattr(np, name, None), type)},
    "collections.deque": deque,
}
OF_SORT: dict[Sort, list[type]] = {
    Sort.LIST: [list],
    Sort.HISTORY: [list],
    Sort.TUPLE: [tuple],
    Sort.DEQUE: [deque],
    Sort.RANGE: [range],
    Sort.ARRAY: [np.ndarray],
    Sort.ANY: [list, tuple, np.ndarray, range],
}
OF_NUMBER: dict[Origin, dict[Kind, type]] = {
    Origin.PYTHON: {Kind.BOOL: bool, Kind.INT: int, Kind.REAL: float},
    Origin.NUMPY: {Kind.BOOL: np.bool_, Kind.INT: np.int64, Kind.REAL: np.float64},
}


def is_instance(value: Value, classes: Value, also: Sequence[type]) -> Expr:
    """Return `isinstance(value, classes)`. A number of NumPy's may `also` be of these types."""
    listed: Sequence[Value] = (classes.entries or [None]) if isinstance(classes, Vector) else [classes]
    if not all(isinstance(each, Named) and each.name in CLASSES for each in listed):
        raise Unsupported("`isinstance` takes the types of numbers, lists and arrays here")
    wanted = tuple(CLASSES[each.name] for each in listed)
    return _decided(value, lambda held: issubclass(held, wanted), also)


def has_attribute(value: Value, name: str, also: Sequence[type]) -> Expr:
    """Return `hasattr(value, name)`."""
    return _decided(value, lambda held: hasattr(held, name), also)


def is_truth_value(value: Value, wanted: Expr) -> Expr:
    """Return `value is True` or `value is False`, which holds only for Python's own truth values."""
    if (is_bool := _decided(value, lambda held: held is bool, ())).type.exact == 0:
        return FALSE
    return with_origin(both(is_bool, compare("eq", optional(value).value, wanted)), Origin.PYTHON)


def _decided(value: Value, test: Callable[[type], bool], also: Sequence[type]) -> Expr:
    """Return a test of the value's type, if it gives the same for each type that Python may hold there."""
    if isinstance(value, Maybe):
        return choose(value.present, _decided(value.value, test, also), _decided(None, test, also))
    if len(answers := set(map(test, _types_of(value, also)))) != 1:
        raise Unsupported(
            f"the type of this, {describe(value)}, depends on the path taken; convert it with float(), bool() or "
            "np.array() instead of testing it"
        )
    return literal(answers.pop())


def _types_of(value: Value, also: Sequence[type]) -> list[type]:
    if isinstance(value, Vector):
        return OF_SORT.get(value.sort, [])
    if not isinstance(value, Expr):
        return [type(None)] if value is None else [dict] if isinstance(value, dict | Table) else []
    held = value.type
    if held.kind > Kind.REAL:
        return [str] if held.kind == Kind.TEXT else []
    kinds = [kind for kind in Kind if held.narrowest <= kind <= held.kind]
    types = [OF_NUMBER[origin][kind] for origin in held.origin for kind in kinds]
    return [*types, *also] if Origin.NUMPY in held.origin else types
