"""Lowering NumPy's functions. Importing this module adds them to `FUNCTIONS`."""

import math
import sys
from collections.abc import Callable
from functools import partial, reduce

from reflectrl.compiler.ir import MATH, Expr, Kind, Op, Type
from reflectrl.compiler.lowering.arrays import elementwise, mapped, transposed
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.functions import (
    FUNCTIONS,
    Function,
    any_or_all,
    arity,
    defines,
    is_infinite,
    is_nan,
    range_of,
    to_real,
)
from reflectrl.compiler.lowering.operators import on_numbers, product, repeated, to_whole, total, truth, unary
from reflectrl.compiler.lowering.scalars import (
    ONE,
    TRUE,
    ZERO,
    Unsupported,
    add,
    arithmetic,
    both,
    call_math,
    choose_number,
    compare,
    convert,
    either,
    folded,
    is_finite,
    least,
    literal,
    multiply,
    negate,
    promoted,
)
from reflectrl.compiler.lowering.storage import rows_of
from reflectrl.compiler.lowering.values import (
    Named,
    Sort,
    Value,
    Vector,
    as_array,
    backwards,
    flattened,
    joined,
    known_whole,
    listed,
    number,
    part,
    vector,
    viewing,
    whole,
)

REAL_TYPES = ("float", "numpy.float64", "numpy.float32")
WHOLE_TYPES = ("int", "numpy.int64")


# Making and rearranging arrays


@defines("numpy.array", "numpy.copy", "numpy.astype")
def array(b: Builder, values: Value, dtype: Value = None) -> Value:
    """Return `np.array(values, dtype)`."""
    name = getattr(dtype, "name", None)
    if dtype is None or name in REAL_TYPES[:2]:
        return as_array(values, Kind.REAL if dtype else None)
    if name == "numpy.float32":
        return elementwise(b, lambda x: Op("single", (convert(x, Kind.REAL),), Type(Kind.REAL)), values)
    if name in (*WHOLE_TYPES, "bool"):
        return elementwise(b, partial(truth, b) if name == "bool" else partial(to_whole, b, raises=False), values)
    raise Unsupported("the dtype can be float, int or bool")


@defines("numpy.asarray")
def _viewed(b: Builder, values: Value, dtype: Value = None) -> Value:
    return view_of(values, array(b, values, dtype))


def view_of(source: Value, result: Value) -> Value:
    """Return the result, marked as a view of the source if that may be an array."""
    if isinstance(source, Vector) and isinstance(result, Vector) and source.sort in (Sort.ARRAY, Sort.ANY):
        return viewing(source, result)
    return result


@defines("numpy.full")
def _full(b: Builder, shape: Value, fill_value: Value, dtype: Value = None) -> Value:
    filled = b.once(array(b, number(fill_value), dtype))
    for size in reversed(_sizes(shape)):
        b.check(compare("ge", size, ZERO))
        filled = repeated(listed(Sort.ARRAY, [filled]), size)
    return filled


def _sizes(shape: Value) -> list[Expr]:
    return [whole(flattened(shape).item(literal(axis))) for axis in range(flattened(shape).fixed_length)]


def shape_of(values: Value) -> Vector:
    """Return `np.shape(values)`."""
    if not isinstance(values, Vector):
        return listed(Sort.TUPLE, [])
    return listed(Sort.TUPLE, [vector(values).length, *(literal(size) for _, size in rows_of(values.any_item()))])


FUNCTIONS["prelude.shape"] = lambda b, values: shape_of(values)


def _full_like(fill: Expr, b: Builder, values: Value, dtype: Value = None) -> Value:
    return array(b, elementwise(b, lambda x: promoted(convert(fill, max(x.type.kind, Kind.INT)), x), values), dtype)


@defines("numpy.arange")
def _arange(b: Builder, first: Value, stop: Value = None, step: Value = ONE, dtype: Value = None) -> Value:
    given = [number(each) for each in ((ZERO, first, step) if stop is None else (first, stop, step))]
    if all(each.type.kind != Kind.REAL for each in given):
        return array(b, range_of(b, first, stop, step), dtype)
    start, end, stride = (each.type.exact for each in given)
    if start is None or end is None or not stride or dtype or not math.isfinite(count := (end - start) / stride):
        raise Unsupported("np.arange takes floats only as plain numbers; scale a range of whole numbers instead")
    steps, origin, spacing = range_of(b, literal(math.ceil(count))), float(start), float(start + stride - start)
    return elementwise(b, lambda at: arithmetic("add", arithmetic("mul", at, literal(spacing)), literal(origin)), steps)


@defines("numpy.linspace")
def _linspace(b: Builder, start: Value, stop: Value, num: Value) -> Vector:
    start, last = b.once(to_real(b, start)), literal(known_whole(num) - 1)
    step = b.once(arithmetic("div", arithmetic("sub", number(stop), start), arithmetic("max", last, ONE)), "step")
    steps = range_of(b, num)
    return elementwise(b, lambda index: arithmetic("add", arithmetic("mul", index, step), start), steps)


@defines("numpy.diag")
def _diag(b: Builder, values: Value) -> Vector:
    items = as_array(vector(values))
    if isinstance(items.any_item(), Vector):
        return viewing(values, _diagonal(items))

    def row(at: Expr) -> Vector:
        entry = items.item(at)
        zero = promoted(convert(ZERO, max(entry.type.kind, Kind.INT)), entry)
        return Vector(Sort.ARRAY, items.length, lambda to: choose_number(compare("eq", at, to), entry, zero))

    return as_array(Vector(Sort.ARRAY, items.length, row))


def _diagonal(table: Vector) -> Vector:
    return Vector(Sort.ARRAY, least(table.length, vector(table.any_item()).length), lambda at: table.item(at).item(at))


def _pieces(arrays: Value) -> list[Value]:
    return [as_array(arrays.item(literal(index))) for index in range(vector(arrays).fixed_length)]


def _end_to_end(b: Builder, pieces: list[Value], sideways: bool = False) -> Vector:
    """Join arrays along their first axis, or tables along their second."""
    pieces = [transposed(vector(each)) if sideways else vector(each) for each in pieces]
    b.check(literal(len({rows_of(each.any_item()) for each in pieces if each.length.type.high > 0}) <= 1))
    together = reduce(partial(joined, Sort.ARRAY), pieces, listed(Sort.ARRAY, []))
    return as_array(transposed(together) if sideways else together)


def _at_least(depth: int, values: Value) -> Value:
    """Return an array with axes of length one added in front, until it has `depth` of them."""
    return values if shape_of(values).fixed_length >= depth else _at_least(depth, listed(Sort.ARRAY, [values]))


@defines("numpy.concatenate")
def _concatenate(b: Builder, arrays: Value, axis: Value = ZERO) -> Vector:
    if (along := known_whole(axis)) and not -1 <= along < shape_of(_pieces(arrays)[0]).fixed_length <= 2:
        raise Unsupported("the axis must be one of a vector or a table")
    return _end_to_end(b, _pieces(arrays), sideways=bool(along))


@defines("numpy.column_stack")
def _column_stack(b: Builder, arrays: Value) -> Vector:
    rows = [_at_least(2, transposed(each) if isinstance(each, Vector) else each) for each in _pieces(arrays)]
    return as_array(transposed(_end_to_end(b, rows)))


@defines("numpy.reshape")
def _reshape(b: Builder, values: Value, shape: Value, *more: Value) -> Vector:
    flat, sizes = as_array(flattened(values)), [known_whole(each) for each in (*_sizes(shape), *more)]
    if len(sizes) > 2 or 0 in sizes or min(sizes, default=0) < -1 or sizes in ([], [-1, -1]):
        raise Unsupported("an array can be reshaped to one or two dimensions")
    if sizes != [-1]:
        sizes = [flat.fixed_length // -math.prod(sizes) if size == -1 else size for size in sizes]
        b.check(literal(math.prod(sizes) == flat.fixed_length), ValueError)
    width = literal(sizes[-1])
    table = Vector(Sort.ARRAY, literal(sizes[0]), lambda row: part(flat, multiply(row, width), width))
    return view_of(values, flat if len(sizes) == 1 else table)


@defines("numpy.squeeze")
def _squeeze(b: Builder, values: Value) -> Value:
    if not isinstance(values, Vector) or _one_dimensional(values).fixed_length != 1:
        return _viewed(b, values)
    if not values.frozen:
        raise Unsupported("np.squeeze gives a view of this one number; take it with [0]")
    return as_array(values.item(ZERO))


def _one_dimensional(values: Value) -> Vector:
    if isinstance(vector(values).any_item(), Vector):
        raise Unsupported("this function takes only a vector here")
    return as_array(values)


def _dot(b: Builder, left: Value, right: Value) -> Value:
    if isinstance(left, Vector) and isinstance(right, Vector):
        return product(b, vector(left), vector(right))
    return elementwise(b, partial(on_numbers, b, "mul"), left, right)


@defines("numpy.roll")
def _roll(b: Builder, values: Value, shift: Value) -> Vector:
    items = _one_dimensional(values)
    start = b.once(folded(on_numbers(b, "mod", arithmetic("neg", whole(shift)), items.length)))
    return Vector(
        Sort.ARRAY, items.length, lambda index: items.item(arithmetic("rem", add(index, start), items.length))
    )


_MAKERS: dict[str, Function] = {
    "zeros": lambda b, shape, dtype=None: _full(b, shape, literal(0.0), dtype),
    "ones": lambda b, shape, dtype=None: _full(b, shape, literal(1.0), dtype),
    "zeros_like": partial(_full_like, ZERO),
    "ones_like": partial(_full_like, ONE),
    "atleast_1d": lambda b, values: _viewed(b, values if isinstance(values, Vector) else flattened(values)),
    "stack": lambda b, rows: as_array(vector(rows)),
    "hstack": lambda b, arrays: _end_to_end(b, [_at_least(1, each) for each in _pieces(arrays)], sideways=True),
    "vstack": lambda b, arrays: _end_to_end(b, [_at_least(2, each) for each in _pieces(arrays)]),
    **dict.fromkeys(["eye", "identity"], lambda b, size: _diag(b, _full(b, size, literal(1.0)))),
    "trace": lambda b, values: as_array(total(b, _diagonal(as_array(vector(values))))),
    "float64": lambda b, values: _viewed(b, values, Named("float")),
    "float32": lambda b, values: array(b, values, Named("numpy.float32")),
    "append": lambda b, first, second: as_array(joined(Sort.ARRAY, flattened(first), flattened(second))),
    "ravel": lambda b, values: view_of(values, as_array(flattened(values))),
    "flatten": lambda b, values: as_array(flattened(values)),
    "flip": lambda b, values: view_of(values, backwards(_one_dimensional(values))),
    "transpose": lambda b, values: view_of(values, transposed(as_array(vector(values)))),
    "sort": lambda b, values: as_array(b.helper("ordered", _one_dimensional(values))),
    "dot": _dot,
    "matmul": lambda b, left, right: product(b, vector(left), vector(right)),
    "cumsum": lambda b, values: as_array(b.helper("cumsum", values)),
    "diff": lambda b, values: b.helper("diff", _one_dimensional(values)),
    "outer": lambda b, left, right: as_array(b.helper("outer", left, right)),
    "polyval": lambda b, coefficients, x: b.helper("polyval", _one_dimensional(coefficients), x),
    "interp": lambda b, x, xp, fp: elementwise(b, lambda each: b.helper("interp", each, vector(xp), vector(fp)), x),
}


FUNCTIONS |= {f"numpy.{name}": function for name, function in _MAKERS.items()}


# Elementwise functions


def _sign(b: Builder, value: Expr) -> Expr:
    if value.type.narrowest == Kind.BOOL:
        raise Unsupported("np.sign does not take a truth value; wrap it in int()")
    value = b.once(value)
    unless_positive = choose_number(compare("lt", value, ZERO), literal(-1), value)  # zero and NaN are their own signs
    return promoted(choose_number(compare("gt", value, ZERO), ONE, unless_positive), value)


@defines("numpy.round", "numpy.around")
def _round(b: Builder, values: Value, decimals: Value = ZERO) -> Value:
    if not 0 <= known_whole(decimals) <= 15:
        raise Unsupported("np.round takes 0 to 15 decimals here")
    scale = literal(10.0 ** known_whole(decimals))

    def rounded(x: Expr) -> Expr:
        if x.type.kind != Kind.REAL or scale.value == 1:
            return call_math("rint", x) if x.type.kind == Kind.REAL else x
        return arithmetic("div", call_math("rint", arithmetic("mul", x, scale)), scale)

    return elementwise(b, lambda x: promoted(rounded(x), x), values)


@defines("numpy.clip")
def _clip(b: Builder, values: Value, a_min: Value = None, a_max: Value = None) -> Value:
    for name, bound in (("maximum", a_min), ("minimum", a_max)):
        values = as_array(values) if bound is None else elementwise(b, partial(arithmetic, name), values, bound)
    return values


@defines("numpy.nan_to_num")
def _nan_to_num(b: Builder, values: Value, *, nan: Value = ZERO, posinf: Value = None, neginf: Value = None) -> Value:
    largest = sys.float_info.max

    def replaced(x: Expr) -> Expr:
        x = b.once(x)
        high, low = (
            literal(own) if given is None else number(given) for given, own in ((posinf, largest), (neginf, -largest))
        )
        other = choose_number(compare("gt", x, ZERO), high, choose_number(compare("lt", x, ZERO), low, number(nan)))
        return promoted(choose_number(is_finite(x), x, other), x)

    return elementwise(b, replaced, values)


@defines("numpy.isclose")
def _isclose(b: Builder, x: Value, y: Value, rtol: Value = None, atol: Value = None) -> Value:
    tolerances = [literal(usual) if given is None else number(given) for given, usual in ((rtol, 1e-5), (atol, 1e-8))]
    return elementwise(b, lambda *pair: b.helper("isclose", *(to_real(b, each) for each in pair), *tolerances), x, y)


def _of_each(function: Function, count: int, b: Builder, *operands: Value) -> Value:
    if len(operands) != count:
        raise Unsupported(f"this function takes {count} arguments here")
    return elementwise(b, partial(function, b), *operands)


def _plain(function: Callable[..., Expr], name: str) -> Function:
    return lambda b, *operands: function(name, *operands)


def _keeping_kind(name: str) -> Function:
    """Return a function of math.h whose NumPy version gives whole numbers for whole numbers."""
    return lambda b, *operands: promoted(call_math(name, *operands), *operands)


def _where(b: Builder, test: Expr, chosen: Expr, other: Expr) -> Expr:
    kind = max(chosen.type.kind, other.type.kind)
    return promoted(convert(choose_number(truth(b, test), chosen, other), kind), chosen, other)


def _operator(name: str) -> Function:
    return lambda b, left, right: on_numbers(b, name, left, right)


_OF_ONE: dict[str, Function] = {
    **dict.fromkeys(["abs", "absolute"], _plain(arithmetic, "abs")),
    **dict.fromkeys(["deg2rad", "radians"], FUNCTIONS["math.radians"]),
    **dict.fromkeys(["rad2deg", "degrees"], FUNCTIONS["math.degrees"]),
    **{name: _keeping_kind(name) for name in ("ceil", "floor", "trunc")},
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
    "fmod": _keeping_kind("fmod"),
    "subtract": _operator("sub"),
    "multiply": _operator("mul"),
    "divide": _operator("truediv"),
    "power": _operator("pow"),
    "remainder": _operator("mod"),
    "logaddexp": lambda b, left, right: b.helper("logaddexp", to_real(b, left), to_real(b, right)),
    "logical_and": lambda b, left, right: both(truth(b, left), truth(b, right)),
    "logical_or": lambda b, left, right: either(truth(b, left), truth(b, right)),
}
_ELEMENTWISE: dict[str, Function] = {
    **{name: partial(_of_each, _plain(call_math, name), arity(name)) for name in MATH},
    **{f"arc{name[1:]}": partial(_of_each, _plain(call_math, name), arity(name)) for name in MATH if name[0] == "a"},
    **{name: partial(_of_each, function, 1) for name, function in _OF_ONE.items()},
    **{name: partial(_of_each, function, 2) for name, function in _OF_TWO.items()},
    "where": partial(_of_each, _where, 3),
}


# Reductions


def _reduced(function: Function, b: Builder, values: Value, axis: Value = None) -> Value:
    """Apply a reduction to all the numbers of an array, or along one axis."""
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
    "all": partial(any_or_all, "all"),
    "any": partial(any_or_all, "any"),
    "argmax": _from_prelude("first_largest", ONE, TRUE),
    "argmin": _from_prelude("first_largest", literal(-1), TRUE),
    "prod": _from_prelude("prod"),
    "sum": total,
    "count_nonzero": lambda b, values: b.helper("count", elementwise(b, partial(truth, b), values), TRUE),
}

FUNCTIONS |= {f"numpy.{name}": function for name, function in _ELEMENTWISE.items()}
FUNCTIONS |= {f"numpy.{name}": partial(_reduced, function) for name, function in _REDUCTIONS.items()}


@defines("numpy.linalg.norm")
def _norm(b: Builder, values: Value, ord: Value = None) -> Value:
    if ord is None:
        return _reduced(_from_prelude("norm"), b, values)
    if (number(ord).type.exact or 0) <= 0:
        raise Unsupported("the order of a norm must be a fixed positive number here")
    return as_array(b.helper("norm_of_order", _one_dimensional(values), ord))


@defines("numpy.linalg.solve")
def _solve(b: Builder, matrix: Value, right: Value) -> Vector:
    shape, other = _sizes(shape_of(matrix)), _sizes(shape_of(right))
    if len(shape) != 2 or len(other) not in (1, 2):
        raise Unsupported("this takes one square table, and a vector or a table, here")
    b.check(literal(len({known_whole(each) for each in (*shape, other[0])}) == 1), ValueError)
    system = array(b, _column_stack(b, listed(Sort.TUPLE, [matrix, right])), Named("float"))
    solution = b.helper("solved", system, shape[0])
    return as_array(solution if len(other) == 2 else transposed(solution).item(ZERO))


@defines("numpy.linalg.inv")
def _inv(b: Builder, matrix: Value) -> Vector:
    return _solve(b, matrix, FUNCTIONS["numpy.eye"](b, vector(matrix).length))
