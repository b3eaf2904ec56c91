"""Python's operators, with a check wherever Python would raise."""

import math
from collections.abc import Hashable
from functools import partial, reduce

from reflectrl.compiler.ir import Expr, Kind, Load, Op, Origin
from reflectrl.compiler.lowering.arrays import MAX_UNROLLED, elementwise, mapped, transposed
from reflectrl.compiler.lowering.builder import Builder, Error
from reflectrl.compiler.lowering.lists import resolve_history_lengths
from reflectrl.compiler.lowering.origins import as_result_of, is_numpy
from reflectrl.compiler.lowering.places import is_bound, snapshot
from reflectrl.compiler.lowering.scalars import (
    FALSE,
    LARGEST_INT,
    ONE,
    ROUNDINGS,
    TRUE,
    ZERO,
    Unsupported,
    arithmetic,
    at_least_zero,
    both,
    call_math,
    cast,
    choose_number,
    compare,
    convert,
    either,
    is_finite,
    literal,
    multiply,
    negate,
    promoted,
    with_origin,
)
from reflectrl.compiler.lowering.storage import Table
from reflectrl.compiler.lowering.values import (
    HistoryLength,
    Maybe,
    Sort,
    Value,
    Vector,
    as_array,
    describe,
    flattened,
    joined,
    known_whole,
    listed,
    number,
    vector,
    whole,
)

SMALL = 2**31  # adding up to this much at every step cannot overflow in any controller's life
OVERFLOWING = {"cosh", "exp2", "expm1", "pow", "sinh"}  # for other functions of `math`, infinity is outside the domain


def binary(b: Builder, name: str, left: Value, right: Value) -> Value:
    """Return `left <operator> right`, for numbers or sequences. `name` is as in the module `operator`."""
    if name == "matmul":
        return product(b, vector(left), vector(right))
    lists = [each for each in (left, right) if isinstance(each, Vector)]
    if not lists:
        return on_numbers(b, name, number(left), number(right))
    sorts = {each.sort for each in lists}
    if Sort.ARRAY in sorts or sorts == {Sort.SPREAD}:
        return elementwise(b, partial(on_numbers, b, name), left, right)
    if name == "add" and [each.sort for each in lists] == [Sort.HISTORY, Sort.LIST]:
        return joined(Sort.HISTORY, left, right)
    if sorts in ({Sort.LIST}, {Sort.TUPLE}):
        if name == "add" and len(lists) == 2:
            return joined(left.sort, left, right)
        if name == "mul" and len(lists) == 1:
            return repeated(lists[0], whole(right if left is lists[0] else left))
    raise Unsupported(f"this operator does not take {describe(left)} and {describe(right)}; use np.array")


def repeated(items: Vector, times: Expr) -> Vector:
    """Return `items * times`."""
    width, length = literal(max(items.fixed_length, 1)), multiply(items.length, at_least_zero(times))
    if items.entries is not None and length.type.exact is not None and length.type.exact <= MAX_UNROLLED:
        return listed(items.sort, items.entries * int(times.type.low))
    return Vector(items.sort, length, lambda index: items.item(arithmetic("rem", index, width)))


def on_numbers(b: Builder, name: str, left: Expr, right: Expr) -> Expr:
    """Apply a binary operator to two numbers, by Python's rules or NumPy's according to their origin."""
    origin, kind = left.type.origin | right.type.origin, max(left.type.kind, right.type.kind)
    in_numpy = Origin.NUMPY in (left.type.origin, right.type.origin)
    if kind == Kind.BOOL and name in ("and_", "or_", "xor"):
        result = compare("ne", left, right) if name == "xor" else (both if name == "and_" else either)(left, right)
        return with_origin(result, Origin.NUMPY if in_numpy else origin)
    if kind == Kind.BOOL and Origin.NUMPY in origin:
        if in_numpy and name in ("add", "mul"):
            return on_numbers(b, "or_" if name == "add" else "and_", left, right)
        raise Unsupported("NumPy's truth values do not add or subtract as numbers do; wrap each in int()")
    match name:
        case "add" | "sub" | "mul":
            return _without_overflow(b, name, left, right)
        case "truediv":
            left, right = _checked_division(b, left, right)
            return arithmetic("div", left, right)
        case "mod" | "floordiv":
            result = _whole_division(b, name, *_checked_division(b, left, right))
            return promoted(result, left, right, at_least=Kind.INT)
        case "pow":
            return promoted(_power(b, left, right), left, right, at_least=Kind.INT)
        case "lshift" | "rshift":
            if not 0 <= known_whole(right) < 62:
                raise Unsupported("a shift takes 0 to 61 bits here")
            return on_numbers(
                b, "mul" if name == "lshift" else "floordiv", whole(left), literal(2 ** known_whole(right))
            )
    if any(each.type.narrowest == Kind.BOOL < each.type.kind for each in (left, right)):
        raise Unsupported("this may be a truth value or a whole number; use int() or bool()")
    return arithmetic(f"bit{name.rstrip('_')}", whole(left), whole(right))


def _power(b: Builder, base: Expr, exponent: Expr) -> Expr:
    is_known_whole = all(each.type.kind != Kind.REAL and each.type.exact is not None for each in (base, exponent))
    if is_known_whole and 0 <= exponent.type.low < 64:
        result = literal(int(base.type.low) ** int(exponent.type.low))
        return with_origin(result, base.type.origin | exponent.type.origin)
    if Origin.NUMPY in (base.type.origin, exponent.type.origin):
        return with_origin(call_math("pow", base, exponent), Origin.NUMPY)
    in_numpy = is_numpy(base, exponent)
    if b.tries:
        base, exponent = b.once(base), b.once(exponent)
        b.check(either(in_numpy, negate(_is_pole(base, exponent))), ZeroDivisionError)
    # Python gives a complex number for a root of a negative one, and whole numbers never overflow.
    overflow = OverflowError if Kind.REAL in (base.type.narrowest, exponent.type.narrowest) else None
    return as_result_of(finite(b, "pow", base, exponent, unless=in_numpy, errors=(None, overflow)), base, exponent)


def _is_pole(base: Expr, exponent: Expr) -> Expr:
    return both(compare("eq", base, ZERO), both(compare("lt", exponent, ZERO), is_finite(exponent)))


def _checked_division(b: Builder, dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Check the divisor unless NumPy does the division, since only Python's numbers raise on zero."""
    if not (is_numpy(dividend, divisor).type.exact or compare("ne", divisor, ZERO).type.exact):
        divisor = b.once(divisor, "divisor")
        b.check(either(is_numpy(dividend, divisor), compare("ne", divisor, ZERO)), ZeroDivisionError)
    return dividend, divisor


def _whole_division(b: Builder, name: str, left: Expr, right: Expr) -> Expr:
    if Kind.REAL in (left.type.kind, right.type.kind):
        return as_result_of(b.helper(f"{name}_real", left, right), left, right)
    is_zero = FALSE if is_numpy(left, right).type.exact == 0 else compare("eq", right, ZERO)  # NumPy then gives 0
    divisor = choose_number(is_zero, ONE, right)
    if left.type.low >= 0 and right.type.low >= 0:
        result = arithmetic("rem" if name == "mod" else "quot", left, divisor)
    else:
        result = b.helper(f"{name}_whole", left, divisor)
    return as_result_of(choose_number(is_zero, ZERO, result), left, right)


def _without_overflow(b: Builder, name: str, left: Expr, right: Expr) -> Expr:
    """Add, subtract or multiply, and fail if a whole result leaves 64 bits, where Python's would grow."""
    result = arithmetic(name, left, right)
    magnitudes = [max(-each.type.low, each.type.high) for each in (left, right, result)]
    if result.type.kind == Kind.REAL or magnitudes[2] <= LARGEST_INT or (name != "mul" and min(magnitudes) <= SMALL):
        return result
    left, right = b.once(left), b.once(right)
    b.check(_fits(arithmetic(name, convert(left, Kind.REAL), right)))
    return arithmetic(name, left, right)


def _fits(value: Expr) -> Expr:
    return compare("lt", arithmetic("abs", value), literal(LARGEST_INT))


def finite(
    b: Builder,
    name: str,
    *operands: Expr,
    unless: Expr = FALSE,
    errors: tuple[Error | None, Error | None] = (ValueError, OverflowError),
) -> Expr:
    """Call a function of math.h, and fail where Python's `math` or `**` raises, unless `unless` holds.

    That is where C makes NaN out of numbers, or infinity out of finite ones. `errors` are what Python raises outside
    the function's domain, and for a result that is too large.
    """
    operands = tuple(each if each.type.exact is not None else b.once(each) for each in operands)
    result = call_math(name, *operands)
    result = result if result.type.exact is not None else b.once(result, "result")
    had_nan = reduce(either, (compare("ne", each, each) for each in operands))
    had_infinity = negate(reduce(both, map(is_finite, operands)))
    is_fine = reduce(either, [unless, is_finite(result), had_nan, both(had_infinity, compare("eq", result, result))])
    if b.tries and name in OVERFLOWING:
        is_pole = _is_pole(*operands) if name == "pow" else FALSE
        b.check(reduce(either, [is_fine, compare("ne", result, result), is_pole]), errors[1])
    b.check(is_fine, errors[0])
    return result


def to_whole(b: Builder, value: Expr, rounding: str = "trunc", raises: bool = True) -> Expr:
    """Round a number to a Python int, and fail if it is NaN or too large, which `raises` in Python but not in NumPy."""
    value = b.rounded_constant(value, rounding) or value
    if value.type.kind == Kind.REAL:
        value = value if rounding == "trunc" else call_math(rounding, value)
        value = value if value.type.exact is not None else b.once(value)
        if b.tries and raises:
            b.check(compare("eq", value, value), ValueError)
            b.check(is_finite(value), OverflowError)
        b.check(_fits(value))
    return with_origin(cast(value, Kind.INT), Origin.PYTHON)


def unary(b: Builder, name: str, value: Value) -> Value:
    """Apply a unary operator or `abs` to a number or an array."""
    if isinstance(value, Vector) and value.sort in (Sort.ARRAY, Sort.SPREAD):
        return elementwise(b, partial(unary, b, name), value)
    is_numpy_truth = number(value).type.kind == Kind.BOOL and Origin.NUMPY in value.type.origin
    if name == "invert" and is_numpy_truth and value.type.origin == Origin.NUMPY:
        return as_array(negate(value))
    if name == "invert" and value.type.narrowest == value.type.kind == Kind.INT:
        return arithmetic("sub", literal(-1), value)
    if name == "invert" or is_numpy_truth:
        raise Unsupported("this operator does not take this kind of value; use `not`, or int()")
    return convert(value, max(value.type.kind, Kind.INT)) if name == "pos" else arithmetic(name, value)


def comparison(b: Builder, name: str, left: Value, right: Value) -> Value:
    """Compare two values, entry by entry if either is an array."""
    is_length = isinstance(left, HistoryLength) or (isinstance(left, Load) and left.variable in b.lengths)
    if is_length and name in ROUNDINGS:
        right = b.rounded_constant(number(right), ROUNDINGS[name]) or right
    left, right = resolve_history_lengths(b, [left, right])
    if any(isinstance(each, Vector) and each.sort is Sort.ARRAY for each in (left, right)):
        return elementwise(b, partial(compare, name), left, right)
    if name in ("eq", "ne") and not all(
        isinstance(each, Expr) and each.type.kind <= Kind.REAL for each in (left, right)
    ):
        return _equal(left, right) if name == "eq" else negate(_equal(left, right))
    b.add_threshold(number(left))
    b.add_threshold(number(right))
    return compare(name, left, right)


def _equal(left: Value, right: Value) -> Expr:
    if left is None or right is None:
        return is_none(right if left is None else left)
    if isinstance(left, Maybe) != isinstance(right, Maybe):
        maybe, other = (left, right) if isinstance(left, Maybe) else (right, left)
        return both(maybe.present, _equal(maybe.value, other))
    if _is_shape(left) and _is_shape(right):
        pairs = map(_equal, left.entries, right.entries)
        same_length = TRUE if len(left.entries) == len(right.entries) else FALSE
        return with_origin(reduce(both, pairs, same_length), Origin.PYTHON)
    if not (isinstance(left, Expr) and isinstance(right, Expr)) or Kind.MIXED in (left.type.kind, right.type.kind):
        raise Unsupported(f"{describe(left)} cannot be compared with {describe(right)}")
    return FALSE if (left.type | right.type).kind == Kind.MIXED else compare("eq", left, right)


def _is_shape(value: Value) -> bool:
    """Return whether this is a tuple of whole numbers, as an array's `shape` is."""
    if not isinstance(value, Vector) or value.sort is not Sort.TUPLE or value.entries is None:
        return False
    return all(isinstance(each, Expr) and each.type.kind == Kind.INT for each in value.entries)


def is_none(value: Value) -> Expr:
    return negate(value.present) if isinstance(value, Maybe) else literal(value is None)


def contains(b: Builder, container: Value, wanted: Value) -> Expr:
    """Return `wanted in container`."""
    if isinstance(container, Table):
        return is_bound(b, container.place.part(key_of(b, wanted)))
    if isinstance(container, dict):
        container = listed(Sort.TUPLE, [*map(b.value_of, container)])
    if vector(container).entries is not None:
        wanted = b.once(wanted)
        return reduce(either, (_equal(wanted, entry) for entry in container.entries), FALSE)
    return truth(b, b.helper("contains", container, wanted))


def key_of(b: Builder, value: Value) -> Hashable:
    """Return a dict's key as a Python value. It must be known before the program runs."""
    if isinstance(value, Vector) and value.sort is Sort.TUPLE and value.entries is not None:
        return tuple(key_of(b, entry) for entry in value.entries)
    if not isinstance(value, Expr) or value.type.exact is None or value.type.kind == Kind.MIXED:
        raise Unsupported("a key must be known before the program runs; use a list for numbered entries")
    return b.texts[int(value.type.low)] if value.type.kind == Kind.TEXT else value.type.low


def truth(b: Builder, value: Value) -> Expr:
    """Return `bool(value)`."""
    if isinstance(value, Maybe):
        return both(value.present, truth(b, value.value))
    if isinstance(value, Table):
        return reduce(either, [is_bound(b, place) for place in value.place.parts.values()], FALSE)
    if isinstance(value, Vector):
        if value.sort is Sort.ARRAY and value.length.type.exact == 1:
            return truth(b, value.item(ZERO))
        if value.sort in (Sort.LIST, Sort.TUPLE, Sort.DEQUE, Sort.RANGE, Sort.HISTORY):
            return compare("gt", value.length, ZERO)
    if value is None or isinstance(value, dict):
        return TRUE if value else FALSE
    if isinstance(value, Expr) and value.type.kind == Kind.TEXT:
        return compare("ne", value, b.value_of(""))
    return value if number(value).type.kind == Kind.BOOL else compare("ne", value, ZERO)


def total(b: Builder, items: Vector, start: Value = ZERO) -> Value:
    """Return `sum(items, start)`."""
    if (items.length.type.exact or math.inf) > MAX_UNROLLED and items.entries is None:
        return b.helper("total", items, start)
    terms = [items.item(literal(index)) for index in range(items.fixed_length)]
    is_needless = start == ZERO and terms and isinstance(terms[0], Expr) and terms[0].type.kind == Kind.REAL
    return reduce(partial(binary, b, "add"), terms if is_needless else [start, *terms])


def _stored(b: Builder, items: Vector) -> Vector:
    """Return the items in a form that is not computed again each time one is read."""
    numbers = flattened(items)
    is_formula = numbers.length.type.low > 0 and isinstance(first := numbers.item(ZERO), Op) and first.name != "convert"
    return snapshot(b, as_array(items), "factor") if is_formula else items


def product(b: Builder, left: Vector, right: Vector) -> Value:
    """Return `left @ right`."""
    if any(isinstance(each.any_item(), Vector) for each in (left, right)):  # entries are then read many times
        left, right = _stored(b, left), _stored(b, right)
    if isinstance(left.any_item(), Vector):
        return mapped(b, Sort.ARRAY, left.length, lambda row: product(b, left.item(row), right))
    if isinstance(right.any_item(), Vector):
        return product(b, transposed(right), left)
    b.check(compare("eq", left.length, right.length), ValueError)
    terms = elementwise(b, partial(on_numbers, b, "mul"), left, right)
    if terms.any_item().type.kind == Kind.BOOL:
        raise Unsupported("NumPy's truth values do not add as numbers do; use astype(float)")
    return as_array(total(b, terms))
