"""Operations on numbers. Each works out the type and range of its result, and folds what is already decided."""

import math
import operator
from dataclasses import replace
from typing import Any

from reflectrl.compiler.ir import Derived, Expr, Kind, Literal, Op, Origin, Type, computed

LARGEST_INT = 4e18  # under half of the largest 64-bit integer
# How to round a real that is compared with a whole number.
ROUNDINGS = {"lt": "ceil", "ge": "ceil", "le": "floor", "gt": "floor"}
COMPARISONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}  # each with its opposite


class Unsupported(Exception):
    """The program does something that the IR cannot hold. The message is for its author."""


def literal(value: float) -> Literal:
    """Return a Python number as a literal of its own kind."""
    kind = Kind.BOOL if isinstance(value, bool) else Kind.INT if isinstance(value, int) else Kind.REAL
    if kind == Kind.INT and abs(value) > LARGEST_INT:
        raise Unsupported("a whole number is too large for 64 bits; use a float")
    return Literal(value, Type(kind, value, value) if value == value else Type(kind))


TRUE: Expr = literal(True)
FALSE: Expr = literal(False)
ZERO, ONE = literal(0), literal(1)


def with_origin(value: Expr, origin: Origin) -> Expr:
    """Return the value, marked as Python's number, NumPy's, or either."""
    return replace(value, type=replace(value.type, origin=origin))


def with_narrowest(value: Expr, kind: Kind) -> Expr:
    """Return the value, marked as one that Python holds as `kind` or wider."""
    narrower = kind if kind < value.type.kind else None
    return value if narrower == value.type.narrower else replace(value, type=replace(value.type, narrower=narrower))


def promoted(result: Expr, *operands: Expr, at_least: Kind = Kind.BOOL) -> Expr:
    """Return the result of an operation for which Python takes the widest kind among the operands."""
    return with_narrowest(result, max(at_least, *(each.type.narrowest for each in operands)))


def cast(value: Expr, kind: Kind) -> Expr:
    """Convert as `float()` or a dtype does, after which Python too holds this kind on every path."""
    return with_narrowest(convert(value, kind), kind)


def convert(value: Expr, kind: Kind) -> Expr:
    """Convert to a wider kind, or truncate a real that is known to fit to a whole number."""
    if value.type.kind == kind:
        return value
    known, origin = value.type.exact, value.type.origin
    to_kind = float if kind == Kind.REAL else int
    if known is not None and (isinstance(value, Literal) or kind == Kind.INT):
        return with_origin(literal(to_kind(known)), origin)
    if known is not None or value.type.kind < kind == Kind.INT:
        return Op("convert", (value,), Type(kind, to_kind(value.type.low), to_kind(value.type.high), origin))
    return Op("convert", (value,), Type(kind, origin=origin))


def folded(value: Expr) -> Expr:
    """Return a whole number as a literal if its value is known, and otherwise unchanged."""
    return value if value.type.exact is None else literal(int(value.type.exact))


def arithmetic(name: str, *operands: Expr) -> Expr:
    """Return the IR's operation `name` on these numbers, converted to one kind."""
    result = _arithmetic(name, operands)
    if name in ("min", "max"):  # Python's min and max return one of their operands
        return with_narrowest(result, min(each.type.narrowest for each in operands))
    at_least = {"div": Kind.REAL, "minimum": Kind.BOOL, "maximum": Kind.BOOL}.get(name, Kind.INT)
    return promoted(result, *operands, at_least=at_least)


def _arithmetic(name: str, operands: tuple[Expr, ...]) -> Expr:
    kind = Kind.REAL if name == "div" else max(Kind.INT, *(each.type.kind for each in operands))
    operands, origin = tuple(convert(each, kind) for each in operands), _origin(operands)
    if name in ("min", "max"):
        origin = operands[0].type.origin | operands[1].type.origin
    if kind == Kind.REAL:
        result = _real(name, operands, origin)
        return with_origin(literal(result.type.low), origin) if name == "neg" and _is_plain(*operands) else result
    name = {"minimum": "min", "maximum": "max"}.get(name, name)
    low, high = _whole_range(name, operands[0].type, operands[-1].type)
    if low == high and _is_plain(*operands):
        return with_origin(literal(int(low)), origin)
    if name in ("add", "sub") and operands[1] == ZERO:
        return operands[0]
    if name == "add" and operands[0] == ZERO:
        return operands[1]
    return Op(name, operands, Type(kind, low, high, origin))


def call_math(name: str, *operands: Expr) -> Expr:
    """Return a call of a function of math.h, with no check of its domain."""
    return _real(name, tuple(convert(each, Kind.REAL) for each in operands), Origin.PYTHON)


def is_finite(value: Expr) -> Expr:
    if value.type.kind != Kind.REAL or value.type.exact is not None:
        return literal(value.type.kind != Kind.REAL or math.isfinite(value.type.low))
    return Op("isfinite", (value,), Type(Kind.BOOL, 0, 1))


def compare(name: str, left: Expr, right: Expr) -> Expr:
    """Return a comparison, or its result if the operands' ranges decide it."""
    bound, origin = right.type.exact, _origin((left, right))
    if left.type.kind == Kind.INT and right.type.kind == Kind.REAL and bound is not None and abs(bound) < LARGEST_INT:
        # Round the bound, so that the test narrows the whole number's range.
        right = convert(call_math(ROUNDINGS[name], right), Kind.INT) if name in ROUNDINGS else right
    kind = max(Kind.INT, left.type.kind, right.type.kind)
    left, right = convert(left, kind), convert(right, kind)
    if kind != Kind.REAL and left == right:
        return with_origin(literal(name in ("le", "ge", "eq")), origin)
    if kind != Kind.REAL or None not in (left.type.exact, right.type.exact):
        for answer, relation in ((True, name), (False, COMPARISONS[name])):
            if _always(relation, left.type, right.type):
                return with_origin(literal(answer), origin)
    return Op(name, (left, right), Type(Kind.BOOL, 0, 1, origin))


def negate(test: Expr) -> Expr:
    if test.type.exact is not None:
        return literal(not test.type.exact)
    if isinstance(test, Op) and test.name == "not":
        return with_origin(test.operands[0], Origin.PYTHON)
    return Op("not", (test,), Type(Kind.BOOL, 0, 1))


def both(first: Expr, second: Expr) -> Expr:
    """Return `first and second`."""
    return choose_number(first, second, FALSE)


def either(first: Expr, second: Expr) -> Expr:
    """Return `first or second`."""
    return choose_number(first, TRUE, second)


def choose_number(test: Expr, chosen: Expr, other: Expr) -> Expr:
    """Return `chosen if test else other`, in the wider of their kinds."""
    if test.type.exact is not None or chosen == other:
        return other if test.type.exact == 0 else chosen
    result = chosen.type | other.type
    if result.kind == Kind.MIXED:
        raise Unsupported("a value is a text in one case and a number in another")
    if result.kind == Kind.BOOL and (chosen.type.exact, other.type.exact) == (1, 0):
        return with_origin(test, result.origin)
    if result.kind == Kind.BOOL and other.type.exact == 0:
        return Op("and", (test, chosen), result)
    if result.kind == Kind.BOOL and chosen.type.exact == 1:
        return Op("or", (test, other), result)
    return Op("choose", (test, convert(chosen, result.kind), convert(other, result.kind)), result)


# For lengths and indices, which the program does not spell out and which cannot overflow.


def add(left: Expr, right: Expr) -> Expr:
    return arithmetic("add", folded(left), folded(right))


def subtract(left: Expr, right: Expr) -> Expr:
    return ZERO if left == right else arithmetic("sub", folded(left), folded(right))


def multiply(left: Expr, factor: Expr) -> Expr:
    return left if factor.type.exact == 1 else arithmetic("mul", folded(left), folded(factor))


def least(left: Expr, right: Expr) -> Expr:
    if left.type.high <= right.type.low or right.type.high <= left.type.low:
        return folded(left if left.type.high <= right.type.low else right)
    return arithmetic("min", folded(left), folded(right))


def at_least_zero(value: Expr) -> Expr:
    return folded(value if value.type.low >= 0 else arithmetic("max", value, ZERO))


def _is_plain(*operands: Expr) -> bool:
    return all(isinstance(each, Literal) and each.type.exact is not None for each in operands)


def _origin(operands: tuple[Expr, ...]) -> Origin:
    origins = {each.type.origin for each in operands}
    if Origin.NUMPY in origins:
        return Origin.NUMPY
    return Origin.PYTHON if origins == {Origin.PYTHON} else Origin.PYTHON | Origin.NUMPY


def _real(name: str, operands: tuple[Expr, ...], origin: Origin) -> Expr:
    if (known := computed(name, [each.type.exact for each in operands])) is not None:
        return Op(name, operands, replace(literal(known).type, origin=origin))
    parts: list[Any] = [each.type.formula or each.type.exact for each in operands]
    return Op(
        name, operands, Type(Kind.REAL, origin=origin, formula=None if None in parts else Derived(name, (*parts,)))
    )


def _whole_range(name: str, left: Type, right: Type) -> tuple[float, float]:
    """Return the least and the greatest result of an operation on whole numbers in these ranges."""
    match name:
        case "add":
            return left.low + right.low, left.high + right.high
        case "sub":
            return left.low - right.high, left.high - right.low
        case "mul":
            corners = [a * b if a and b else 0 for a in (left.low, left.high) for b in (right.low, right.high)]
            return min(corners), max(corners)
        case "neg":
            return -left.high, -left.low
        case "abs":
            return max(left.low, -left.high, 0), max(-left.low, left.high)
        case "bitand" | "bitor" | "bitxor":
            if left.exact is not None and right.exact is not None:
                return (getattr(operator, f"__{name[3:]}__")(int(left.low), int(right.low)),) * 2
            if name == "bitand" and max(left.low, right.low) >= 0:
                return 0, min(each.high for each in (left, right) if each.low >= 0)
            size = max(-left.low, -right.low, left.high, right.high)
            size = size if size == math.inf else 2 ** int(size).bit_length()
            return 0 if min(left.low, right.low) >= 0 else -size, size - 1
        case "min" | "max":
            extreme = min if name == "min" else max
            return extreme(left.low, right.low), extreme(left.high, right.high)
    if left.low >= 0 and right.low > 0 and left.high < math.inf and right.exact:
        (low, low_rest), (high, high_rest) = divmod(left.low, right.low), divmod(left.high, right.low)
        if name == "quot" or low == high:
            return (low, high) if name == "quot" else (low_rest, high_rest)
    largest = max(-left.low, left.high, 0) if name == "quot" else max(-right.low, right.high, 1) - 1
    return 0 if left.low >= 0 and (name == "rem" or right.low >= 0) else -largest, largest


def _always(relation: str, left: Type, right: Type) -> bool:
    """Return whether a relation holds for all values in these ranges."""
    match relation:
        case "lt" | "le":
            return bool(getattr(operator, relation)(left.high, right.low))
        case "gt" | "ge":
            return bool(getattr(operator, relation)(left.low, right.high))
        case "eq":
            return left.exact is not None and left.exact == right.exact
    return left.high < right.low or left.low > right.high
