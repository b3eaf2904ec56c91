"""NumPy's functions of each number, and of all the numbers in an array. They join `FUNCTIONS`."""

import sys
from collections.abc import Callable
from functools import partial

from reflectrl.programs.ir import MATH, Expr, Kind
from reflectrl.programs.lowering.arrays import elementwise, mapped, transposed
from reflectrl.programs.lowering.builder import Builder
from reflectrl.programs.lowering.functions import FUNCTIONS, Function, arity, defines, holds_for, is_infinite, is_nan
from reflectrl.programs.lowering.numpy_arrays import shape_of
from reflectrl.programs.lowering.operators import on_numbers, total, truth, unary
from reflectrl.programs.lowering.scalars import (
    ONE,
    TRUE,
    ZERO,
    Unsupported,
    arithmetic,
    both,
    call_math,
    choose_number,
    compare,
    either,
    is_finite,
    literal,
    negate,
)
from reflectrl.programs.lowering.values import Named, Sort, Value, as_array, flattened, known_whole, number

# Of each number


def _sign(b: Builder, value: Expr) -> Expr:
    value = b.once(value)
    return choose_number(
        compare("gt", value, ZERO), ONE, choose_number(compare("lt", value, ZERO), literal(-1), value)
    )  # zero and NaN are their own signs


@defines("numpy.round", "numpy.around")
def _round(b: Builder, values: Value, decimals: Value = ZERO) -> Value:
    if not 0 <= known_whole(decimals) <= 15:
        raise Unsupported("np.round takes 0 to 15 decimals here")
    scale = literal(10.0 ** known_whole(decimals))

    def rounded(x: Expr) -> Expr:
        if x.type.kind != Kind.REAL or scale.value == 1:
            return call_math("rint", x) if x.type.kind == Kind.REAL else x
        return arithmetic("div", call_math("rint", arithmetic("mul", x, scale)), scale)

    return elementwise(b, rounded, values)


@defines("numpy.clip")
def _clip(b: Builder, values: Value, a_min: Value = None, a_max: Value = None) -> Value:
    for name, bound in (("maximum", a_min), ("minimum", a_max)):
        values = as_array(values) if bound is None else elementwise(b, partial(arithmetic, name), values, bound)
    return values


@defines("numpy.nan_to_num")
def _nan_to_num(b: Builder, values: Value, *, nan: Value = ZERO, posinf: Value = None, neginf: Value = None) -> Value:
    largest = sys.float_info.max

    def mended(x: Expr) -> Expr:
        x = b.once(x)
        high, low = (
            literal(own) if given is None else number(given) for given, own in ((posinf, largest), (neginf, -largest))
        )
        other = choose_number(compare("gt", x, ZERO), high, choose_number(compare("lt", x, ZERO), low, number(nan)))
        return choose_number(is_finite(x), x, other)

    return elementwise(b, mended, values)


def _of_each(function: Function, count: int, b: Builder, *operands: Value) -> Value:
    if len(operands) != count:
        raise Unsupported(f"this function takes {count} arguments here")
    return elementwise(b, partial(function, b), *operands)


def _plain(function: Callable[..., Expr], name: str) -> Function:
    return lambda b, *operands: function(name, *operands)


def _operator(name: str) -> Function:
    return lambda b, left, right: on_numbers(b, name, left, right)


_OF_ONE: dict[str, Function] = {
    **dict.fromkeys(["abs", "absolute"], _plain(arithmetic, "abs")),
    **dict.fromkeys(["deg2rad", "radians"], FUNCTIONS["math.radians"]),
    **dict.fromkeys(["rad2deg", "degrees"], FUNCTIONS["math.degrees"]),
    "fabs": FUNCTIONS["math.fabs"],
    "isfinite": lambda b, x: is_finite(x),
    "isinf": is_infinite,
    "isnan": is_nan,
    "logical_not": lambda b, x: negate(truth(b, x)),
    "negative": lambda b, x: unary(b, "neg", x),
    "sign": _sign,
    "square": lambda b, x: on_numbers(b, "pow", x, literal(2)),
}
_OF_TWO: dict[str, Function] = {
    **{name: _plain(arithmetic, name) for name in ("minimum", "maximum")},
    **{name: _operator(name) for name in ("add", "mod", "pow")},
    "subtract": _operator("sub"),
    "multiply": _operator("mul"),
    "divide": _operator("truediv"),
    "power": _operator("pow"),
    "remainder": _operator("mod"),
    "logical_and": lambda b, left, right: both(truth(b, left), truth(b, right)),
    "logical_or": lambda b, left, right: either(truth(b, left), truth(b, right)),
}
_ELEMENTWISE: dict[str, Function] = {
    **{name: partial(_of_each, _plain(call_math, name), arity(name)) for name in MATH},
    **{f"arc{name[1:]}": partial(_of_each, _plain(call_math, name), arity(name)) for name in MATH if name[0] == "a"},
    **{name: partial(_of_each, function, 1) for name, function in _OF_ONE.items()},
    **{name: partial(_of_each, function, 2) for name, function in _OF_TWO.items()},
    "where": partial(_of_each, lambda b, test, chosen, other: choose_number(truth(b, test), chosen, other), 3),
}


# Of all the numbers, or of those along an axis


def _reduced(function: Function, b: Builder, values: Value, axis: Value = None) -> Value:
    values = as_array(values)
    depth = shape_of(values).fixed_length
    if axis is not None and not -depth <= known_whole(axis) < depth <= 2:
        raise Unsupported("the axis must be one of a vector or a table")
    if axis is None or depth == 1:
        return as_array(function(b, flattened(values)))
    rows = values if known_whole(axis) % 2 else transposed(values)
    return mapped(b, Sort.ARRAY, rows.length, lambda index: as_array(function(b, rows.item(index))))


def _from_prelude(name: str, *settings: Value) -> Function:
    return lambda b, values: b.helper(name, values, *settings)


_REDUCTIONS: dict[str, Function] = {
    **{name: _from_prelude(name) for name in ("mean", "median", "var", "std", "ptp")},
    **dict.fromkeys(["max", "amax"], _from_prelude("folded", Named("numpy.maximum"))),
    **dict.fromkeys(["min", "amin"], _from_prelude("folded", Named("numpy.minimum"))),
    "all": partial(holds_for, "all"),
    "any": partial(holds_for, "any"),
    "argmax": _from_prelude("first_largest", ONE, TRUE),
    "argmin": _from_prelude("first_largest", literal(-1), TRUE),
    "prod": _from_prelude("folded", Named("numpy.multiply")),
    "sum": total,
}

FUNCTIONS |= {f"numpy.{name}": function for name, function in _ELEMENTWISE.items()}
FUNCTIONS |= {f"numpy.{name}": partial(_reduced, function) for name, function in _REDUCTIONS.items()}
FUNCTIONS["numpy.linalg.norm"] = lambda b, values: _reduced(_from_prelude("norm"), b, values)
