"""Lowering Python's built-ins and `math`.

`FUNCTIONS` maps a full name to a function that takes the builder, and then the arguments that Python's takes.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from reflectrl.compiler.ir import MATH, Expr, Kind, Origin
from reflectrl.compiler.lowering.arrays import MAX_UNROLLED, filtered, mapped, true_places, zipped
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.lists import resolve_history_lengths
from reflectrl.compiler.lowering.operators import binary, finite, to_whole, total, truth, unary
from reflectrl.compiler.lowering.origins import is_numpy
from reflectrl.compiler.lowering.places import conditional, freeze
from reflectrl.compiler.lowering.scalars import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Unsupported,
    add,
    arithmetic,
    at_least_zero,
    both,
    call_math,
    cast,
    compare,
    convert,
    either,
    folded,
    is_finite,
    literal,
    multiply,
    negate,
    promoted,
    subtract,
    with_origin,
)
from reflectrl.compiler.lowering.values import (
    HistoryLength,
    Named,
    NewDict,
    Sort,
    Value,
    Vector,
    backwards,
    known_whole,
    last_items,
    listed,
    number,
    vector,
    whole,
)

Function = Callable[..., Value]
FUNCTIONS: dict[str, Function] = {}
CONSTANTS = {name: getattr(math, name) for name in ("pi", "tau", "e", "inf", "nan")}
NO_DEFAULT = object()
LARGEST_POWER = math.log(sys.float_info.max)
NEVER_RAISE = {"atan", "atan2", "tanh", "copysign", "erf", "erfc", "asinh", "cbrt", "hypot"}


def defines(*names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a function in `FUNCTIONS` under these names."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def items_of(b: Builder, value: Value) -> Vector:
    """Return the sequence that a loop over `value` goes through."""
    return listed(Sort.TUPLE, [*map(b.value_of, value)]) if isinstance(value, dict) else vector(value)


def copied(items: Vector, sort: Sort) -> Vector:
    """Return the same items as a new sequence of this sort, which aliases nothing."""
    return Vector(sort, items.length, items.item, items.entries)


# Numbers


@defines("float")
def to_real(b: Builder, value: Value) -> Expr:
    """Return `float(value)`."""
    if isinstance(value, Expr) and value.type.kind == Kind.TEXT and value.type.exact is not None:
        spelled = b.texts[int(value.type.low)].lower()
        value = literal(float(spelled)) if spelled in ("inf", "+inf", "-inf", "nan") else value
    return with_origin(cast(number(value), Kind.REAL), Origin.PYTHON)


@defines("round")
def _round(b: Builder, value: Value, ndigits: Value = None) -> Expr:
    if ndigits is None:
        return to_whole(b, number(value), "rint")
    if not 0 <= known_whole(ndigits) <= 7:
        raise Unsupported("round() takes 0 to 7 digits here")
    if number(value).type.kind != Kind.REAL:
        return convert(value, Kind.INT)
    value, scale = b.once(value), literal(10.0 ** known_whole(ndigits))
    rounded = conditional(
        b,
        is_numpy(value),
        lambda: FUNCTIONS["numpy.round"](b, value, ndigits),
        lambda: with_origin(b.helper("round_decimal", value, scale), Origin.PYTHON),
    )
    return promoted(rounded, value, at_least=Kind.INT)


def _math(name: str, b: Builder, *operands: Value) -> Expr:
    if name == "log" and len(operands) == 2:
        return binary(b, "truediv", *(_math(name, b, each) for each in operands))
    if name == "hypot" and len(operands) > 2:
        return _math(name, b, _math(name, b, *operands[:-1]), operands[-1])
    if len(operands) != arity(name):
        raise Unsupported(f"math.{name} takes {arity(name)} arguments here")
    numbers = [*map(number, operands)]
    if name == "exp":  # test the argument, since single precision overflows long before Python does
        power = b.once(convert(numbers[0], Kind.REAL), "power")
        b.check(negate(both(compare("gt", power, literal(LARGEST_POWER)), is_finite(power))), OverflowError)
        return call_math(name, power)
    return call_math(name, *numbers) if name in NEVER_RAISE else finite(b, name, *numbers)


def arity(name: str) -> int:
    """Return how many arguments a function of math.h takes."""
    return 2 if name in ("atan2", "copysign", "fmod", "hypot", "pow", "remainder") else 1


def is_nan(b: Builder, value: Value) -> Expr:
    value = b.once(number(value))
    return with_origin(compare("ne", value, value), Origin.PYTHON) if value.type.kind == Kind.REAL else FALSE


def is_infinite(b: Builder, value: Value) -> Expr:
    return compare("eq", arithmetic("abs", to_real(b, value)), literal(math.inf))


FUNCTIONS |= {f"math.{name}": partial(_math, name) for name in MATH - {"rint"}}
FUNCTIONS |= {
    "abs": lambda b, value: unary(b, "abs", value),
    "bool": lambda b, value: with_origin(truth(b, value), Origin.PYTHON),
    "divmod": lambda b, x, y: listed(Sort.TUPLE, [binary(b, "floordiv", x, y), binary(b, "mod", x, y)]),
    "int": lambda b, value: to_whole(b, number(value)),
    "pow": lambda b, base, exponent: binary(b, "pow", base, exponent),
    "math.ceil": lambda b, value: to_whole(b, number(value), "ceil"),
    "math.floor": lambda b, value: to_whole(b, number(value), "floor"),
    "math.trunc": lambda b, value: to_whole(b, number(value)),
    "math.fabs": lambda b, value: arithmetic("abs", to_real(b, value)),
    "math.degrees": lambda b, value: arithmetic("mul", to_real(b, value), literal(180 / math.pi)),
    "math.radians": lambda b, value: arithmetic("mul", to_real(b, value), literal(math.pi / 180)),
    "math.isfinite": lambda b, value: is_finite(number(value)),
    "math.isinf": is_infinite,
    "math.isnan": is_nan,
    "math.fsum": lambda b, values: to_real(b, total(b, vector(values))),
    "prelude.true_places": true_places,
    "prelude.quot": lambda b, dividend, divisor: arithmetic("quot", dividend, divisor),
    "prelude.rem": lambda b, dividend, divisor: arithmetic("rem", dividend, divisor),
}


# Sequences


@defines("len")
def _length(b: Builder, items: Value) -> Value:
    if isinstance(items, Vector) and items.sort is Sort.HISTORY:
        return HistoryLength(items.length)
    if items_of(b, items).sort is Sort.ITERATOR:
        raise Unsupported("an iterator has no length; use list()")
    return items_of(b, items).length


@defines("range")
def range_of(b: Builder, first: Value, stop: Value = None, step: Value = ONE) -> Vector:
    """Return `range(first, stop, step)`."""
    first, stop = (b.copy(folded(with_origin(whole(each), Origin.PYTHON))) for each in _ends(first, stop))
    stride = known_whole(step)
    b.check(literal(stride != 0), ValueError)
    span = at_least_zero(subtract(stop, first) if stride > 0 else subtract(first, stop))
    if abs(stride) > 1:
        span = arithmetic("quot", add(span, literal(abs(stride) - 1)), literal(abs(stride)))
    if stride < 0:
        return Vector(Sort.RANGE, folded(span), lambda index: subtract(first, multiply(index, literal(-stride))))
    return Vector(Sort.RANGE, folded(span), lambda index: add(multiply(index, literal(stride)), first))


def _ends(first: Value, stop: Value) -> tuple[Value, Value]:
    return (ZERO, first) if stop is None else (first, stop)


@defines("enumerate")
def _enumerate(b: Builder, items: Value, start: Value = ZERO) -> Vector:
    items, start = items_of(b, items), b.copy(whole(start))
    return zipped(Vector(Sort.RANGE, items.length, lambda index: add(index, start)), items)


@defines("zip")
def _zip(b: Builder, first: Value, *others: Value, strict: Value = FALSE) -> Vector:
    lists = [items_of(b, each) for each in (first, *others)]
    for other in lists[1:]:
        b.check(either(negate(truth(b, strict)), compare("eq", other.length, lists[0].length)), ValueError)
    return zipped(*lists)


@defines("map")
def _map(b: Builder, function: Value, first: Value, *others: Value) -> Vector:
    rows = _zip(b, first, *others)

    def item(index: Expr) -> Value:
        value = b.call(function, rows.item(index).entries, {})
        freeze(b, value)
        return value

    return mapped(b, Sort.ITERATOR, rows.length, item)


@defines("filter")
def _filter(b: Builder, function: Value, items: Value) -> Vector:
    rows = items_of(b, items)

    def offer(index: Expr, take: Callable[[Value], None]) -> None:
        verdict = rows.item(index) if function is None else b.call(function, [rows.item(index)], {})
        b.branch(truth(b, verdict), lambda: take(rows.item(index)))

    return filtered(b, Sort.ITERATOR, rows.length, offer)


@defines("collections.deque")
def _deque(b: Builder, items: Value = None, maxlen: Value = None) -> Vector:
    items = copied(listed(Sort.LIST, []) if items is None else vector(items), Sort.DEQUE)
    if maxlen is None:
        return items
    b.check(literal(known_whole(maxlen) >= 0))
    b.add_threshold(maxlen)
    return replace(last_items(items, whole(maxlen)), limit=known_whole(maxlen))


def _extreme(
    name: str, b: Builder, first: Value, *others: Value, key: Value = None, default: Value = NO_DEFAULT
) -> Value:
    """Lower `min` or `max`."""
    if default is not NO_DEFAULT:
        is_empty = compare("eq", vector(first).length, ZERO)
        return conditional(b, is_empty, lambda: default, lambda: _extreme(name, b, first, key=key))
    first, *rest = resolve_history_lengths(b, [first, *others]) if name == "min" and key is None else (first, *others)
    items = listed(Sort.LIST, [first, *rest]) if others else copied(vector(first), Sort.LIST)
    if key is not None:
        keys = mapped(b, Sort.LIST, items.length, lambda index: b.call(key, [items.item(index)], {}))
        return items.item(b.helper("first_largest", keys, literal(1 if name == "max" else -1), FALSE))
    if not others and not 0 < (items.length.type.exact or 0) <= MAX_UNROLLED:
        return b.helper("folded", items, Named(name))
    entries = [number(items.item(literal(index))) for index in range(items.fixed_length)]
    for entry in entries:
        b.add_threshold(entry)
    return reduce(partial(arithmetic, name), entries)


@defines("sorted")
def _sorted(b: Builder, items: Value, *, reverse: Value = FALSE) -> Vector:
    items = copied(vector(items), Sort.LIST)
    ordered = copied(b.helper("python_sorted", backwards(items) if known_whole(reverse) else items), Sort.LIST)
    return backwards(ordered) if known_whole(reverse) else ordered


def any_or_all(name: str, b: Builder, items: Value) -> Expr:
    """Return `any(items)` or `all(items)`, as `name` says."""
    items = vector(items)
    tests = mapped(b, Sort.LIST, items.length, lambda index: truth(b, items.item(index)))
    if tests.entries is not None:
        found = reduce(either, tests.entries, FALSE) if name == "any" else reduce(both, tests.entries, TRUE)
        return with_origin(found, Origin.PYTHON)
    found = b.helper("contains", tests, literal(name == "any"))
    return found if name == "any" else negate(found)


FUNCTIONS |= {
    "all": partial(any_or_all, "all"),
    "any": partial(any_or_all, "any"),
    "dict": lambda b, **entries: NewDict(entries),
    "list": lambda b, items=None: listed(Sort.LIST, []) if items is None else copied(items_of(b, items), Sort.LIST),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "reversed": lambda b, items: copied(backwards(vector(items)), Sort.ITERATOR),
    "sum": lambda b, items, start=ZERO: total(b, vector(items), start),
    "tuple": lambda b, items: copied(items_of(b, items), Sort.TUPLE),
}
