"""NumPy's functions that make or rearrange arrays. They join `FUNCTIONS`."""

import math
from functools import partial, reduce

from reflectrl.programs.ir import Expr, Kind, Op, Type
from reflectrl.programs.lowering.arrays import elementwise, transposed
from reflectrl.programs.lowering.builder import Builder
from reflectrl.programs.lowering.functions import FUNCTIONS, Function, counted, defines, to_real
from reflectrl.programs.lowering.operators import on_numbers, product, repeated, to_whole, truth
from reflectrl.programs.lowering.scalars import (
    ONE,
    ZERO,
    Unsupported,
    add,
    arithmetic,
    choose_number,
    compare,
    convert,
    folded,
    literal,
    multiply,
)
from reflectrl.programs.lowering.storage import rows_of
from reflectrl.programs.lowering.values import (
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


@defines("numpy.array", "numpy.copy", "numpy.astype")
def array(b: Builder, values: Value, dtype: Value = None) -> Value:
    name = getattr(dtype, "name", None)
    if dtype is None or name in REAL_TYPES[:2]:
        return as_array(values, Kind.REAL if dtype else None)
    if name == "numpy.float32":
        return elementwise(b, lambda x: Op("single", (convert(x, Kind.REAL),), Type(Kind.REAL)), values)
    if name in (*WHOLE_TYPES, "bool"):
        return elementwise(b, partial(truth if name == "bool" else to_whole, b), values)
    raise Unsupported("the dtype can be float, int or bool")


@defines("numpy.asarray")
def _viewed(b: Builder, values: Value, dtype: Value = None) -> Value:
    return view_of(values, array(b, values, dtype))


def view_of(source: Value, result: Value) -> Value:
    """A result that may lie in the memory of its source."""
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
    if not isinstance(values, Vector):
        return listed(Sort.TUPLE, [])
    return listed(Sort.TUPLE, [vector(values).length, *(literal(size) for _, size in rows_of(values.any_item()))])


def _full_like(fill: Expr, b: Builder, values: Value, dtype: Value = None) -> Value:
    return array(b, elementwise(b, lambda x: convert(fill, max(x.type.kind, Kind.INT)), values), dtype)


@defines("numpy.arange")
def _arange(b: Builder, first: Value, stop: Value = None, step: Value = ONE, dtype: Value = None) -> Value:
    return array(b, counted(b, first, stop, step), dtype)


@defines("numpy.linspace")
def _linspace(b: Builder, start: Value, stop: Value, num: Value) -> Vector:
    start, last = b.once(to_real(b, start)), literal(known_whole(num) - 1)
    step = b.once(arithmetic("div", arithmetic("sub", number(stop), start), arithmetic("max", last, ONE)), "step")
    steps = counted(b, num)
    return elementwise(b, lambda index: arithmetic("add", arithmetic("mul", index, step), start), steps)


@defines("numpy.diag")
def _diag(b: Builder, values: Value) -> Vector:
    items = as_array(vector(values))
    if isinstance(items.any_item(), Vector):
        raise Unsupported("np.diag takes only a vector here")

    def row(at: Expr) -> Vector:
        return Vector(Sort.ARRAY, items.length, lambda to: choose_number(compare("eq", at, to), items.item(at), ZERO))

    return as_array(Vector(Sort.ARRAY, items.length, row))


@defines("numpy.concatenate")
def _concatenate(b: Builder, arrays: Value) -> Vector:
    pieces = [vector(arrays.item(literal(index))) for index in range(vector(arrays).fixed_length)]
    return as_array(reduce(partial(joined, Sort.ARRAY), pieces, listed(Sort.ARRAY, [])))


@defines("numpy.reshape")
def _reshape(b: Builder, values: Value, shape: Value, *more: Value) -> Vector:
    flat, sizes = as_array(flattened(values)), [known_whole(each) for each in (*_sizes(shape), *more)]
    if len(sizes) > 2 or 0 in sizes or min(sizes, default=0) < -1 or sizes in ([], [-1, -1]):
        raise Unsupported("an array can be reshaped to one or two dimensions")
    if sizes != [-1]:
        sizes = [flat.fixed_length // -math.prod(sizes) if size == -1 else size for size in sizes]
        b.check(literal(math.prod(sizes) == flat.fixed_length))
    width = literal(sizes[-1])
    table = Vector(Sort.ARRAY, literal(sizes[0]), lambda row: part(flat, multiply(row, width), width))
    return view_of(values, flat if len(sizes) == 1 else table)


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
    "eye": lambda b, size: _diag(b, _full(b, size, literal(1.0))),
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
