"""The values that expressions have during lowering, other than numbers: sequences, None, dicts and functions.

Nothing here emits a statement.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from reflectrl.compiler.ir import Expr, Kind, Load, Origin, Type, Variable, loads
from reflectrl.compiler.lowering.scalars import (
    FALSE,
    TRUE,
    ZERO,
    Unsupported,
    add,
    arithmetic,
    at_least_zero,
    cast,
    choose_number,
    compare,
    convert,
    folded,
    least,
    literal,
    multiply,
    subtract,
    with_narrowest,
    with_origin,
)

Value = Any  # an Expr, a Vector, a Maybe, None, a slice, a dict of values, a Table, a Closure or a Named


class Sort(Enum):
    """Which Python type a `Vector` has. The value is its name in messages."""

    LIST = "a list"
    TUPLE = "a tuple"
    DEQUE = "a deque"
    ARRAY = "an array"
    RANGE = "a range"
    ITERATOR = "an iterator"
    HISTORY = "a list that grows without bound"
    ANY = "a list in one case, and a tuple or an array in another"
    SPREAD = "a number in one case, and an array in another"  # as in memory.get("sum", 0.0)


@dataclass(frozen=True)
class Vector:
    """A sequence as a length and a rule for its items, so that slicing, joining and arithmetic copy nothing.

    `item` emits no statement, and is asked only for indices within the length.
    """

    sort: Sort
    length: Expr
    item: Callable[[Expr], Value]
    entries: tuple[Value, ...] | None = None  # the items, if they were written one by one
    limit: int | None = None  # a deque's maxlen
    place: Any = None  # the place that holds it, through which it can be changed
    must_alias: frozenset[Any] = field(default_factory=frozenset)  # places that hold this very list
    may_alias: frozenset[Any] = field(default_factory=frozenset)  # places that may hold it, or a part of it
    frozen: bool = False  # whether changes in place are forbidden, because their effects could not be tracked

    def any_item(self) -> Value:
        """Return the item at an unknown index, whose type and shape cover those of every item."""
        return self.item(ANY_INDEX) if self.length.type.high > 0 else FALSE

    @property
    def fixed_length(self) -> int:
        if self.length.type.exact is None:
            raise Unsupported("this needs a list whose length is always the same")
        return int(self.length.type.exact)


@dataclass(frozen=True)
class Maybe:
    """A value that is None unless `present` is true at run time."""

    present: Expr
    value: Value


@dataclass(frozen=True)
class HistoryLength:
    """The length of a list that grows without bound.

    Only the last items are stored, so this can only be compared with a number that the stored length can exceed.
    """

    kept: Expr


class NewDict(dict[Any, Value]):
    """A dict that has just been made, and that no name refers to yet."""


@dataclass(frozen=True)
class Named:
    """A built-in, a module, or one of its functions."""

    name: str


UNBOUNDED = "this may need all of a list that grows without bound; keep a fixed number of entries, as in line[-10:]"
ANY_INDEX = Load(Variable("i"), None, Type(Kind.INT, 0, math.inf))


def number(value: Value) -> Expr:
    """Return the value if it is a number, and otherwise refuse the program."""
    if isinstance(value, HistoryLength):
        raise Unsupported(UNBOUNDED)
    if not isinstance(value, Expr) or value.type.kind > Kind.REAL:
        raise Unsupported(f"this needs a number, and has {describe(value)}")
    return value


def whole(value: Value) -> Expr:
    """Return the value if it is a whole number, and otherwise refuse the program."""
    if number(value).type.kind == Kind.REAL:
        raise Unsupported("this needs a whole number, and may have a float; use int()")
    return convert(value, Kind.INT)


def known_whole(value: Value) -> int:
    """Return the value as a Python int, and refuse the program unless it is known before it runs."""
    if whole(value).type.exact is None:
        raise Unsupported("this needs a whole number that is always the same")
    return int(value.type.exact)


def vector(value: Value) -> Vector:
    """Return the value if it is a sequence that can be read whole, and otherwise refuse the program."""
    if not isinstance(value, Vector) or value.sort is Sort.SPREAD:
        raise Unsupported(f"this needs a list or an array, and has {describe(value)}")
    if value.sort is Sort.HISTORY:
        raise Unsupported(UNBOUNDED)
    return value


def describe(value: Value) -> str:
    """Return what kind of value this is, in words for a message."""
    if isinstance(value, Expr):
        return {Kind.TEXT: "a text", Kind.MIXED: "a text or a number"}.get(value.type.kind, "a number")
    if value is None or isinstance(value, Maybe):
        return "what may be None"
    return value.sort.value if isinstance(value, Vector) else "something else"


def listed(sort: Sort, entries: Sequence[Value]) -> Vector:
    """Return a sequence of these entries."""

    def among(index: Expr, first: int, stop: int) -> Value:
        if stop - first == 1:
            return entries[first]
        middle = (first + stop) // 2
        before = compare("lt", index, literal(middle))
        return pick(before, lambda: among(index, first, middle), lambda: among(index, middle, stop))

    return Vector(sort, literal(len(entries)), lambda index: among(index, 0, len(entries)), tuple(entries))


def pick(test: Expr, chosen: Callable[[], Value], other: Callable[[], Value]) -> Value:
    """Return `chosen() if test else other()`, without calling a side that is never taken."""
    if test.type.exact is not None:
        return chosen() if test.type.exact else other()
    return choose(test, chosen(), other())


def choose(test: Expr, chosen: Value, other: Value) -> Value:
    """Return `chosen if test else other` for values of any shape, if one value can describe both."""
    if isinstance(chosen, Expr) and isinstance(other, Expr):
        return choose_number(test, chosen, other)
    if chosen is other:
        return chosen
    if any(each is None or isinstance(each, Maybe) for each in (chosen, other)):
        first, second = optional(chosen), optional(other)
        inner = [each.value for each in (first, second) if each.value is not None]
        value = choose(test, *inner) if len(inner) == 2 else inner[0]
        return Maybe(choose_number(test, first.present, second.present), value)
    if isinstance(chosen, Vector) and isinstance(other, Vector):
        return _choose_vector(test, chosen, other)
    for array in (chosen, other):
        if isinstance(array, Vector) and array.sort in (Sort.ARRAY, Sort.SPREAD):
            return _choose_vector(test, *(each if each is array else spread(each, array) for each in (chosen, other)))
    raise Unsupported(f"a value is {describe(chosen)} in one case and {describe(other)} in another")


def spread(value: Value, like: Vector) -> Vector:
    """Return a number as it broadcasts against the array `like`."""
    return Vector(Sort.SPREAD, literal(like.fixed_length), lambda _: number(value))


def common_sort(first: Sort, second: Sort) -> Sort:
    """Return the sort of a sequence that has one of these sorts on each path."""
    sorts = {first, second}
    if sorts in ({Sort.ARRAY, Sort.SPREAD}, {Sort.LIST, Sort.HISTORY}):
        return Sort.SPREAD if Sort.SPREAD in sorts else Sort.HISTORY
    if len(sorts) > 1 and sorts & {Sort.SPREAD, Sort.HISTORY, Sort.ITERATOR, Sort.DEQUE}:
        raise Unsupported(f"a value is {first.value} in one case and {second.value} in another")
    return first if len(sorts) == 1 else Sort.ANY


def _choose_vector(test: Expr, chosen: Vector, other: Vector) -> Vector:
    if chosen.limit != other.limit:
        raise Unsupported("a deque's maxlen differs from case to case")
    filled = [each for each in (chosen, other) if each.length.type.high > 0] or [chosen]
    entries = None
    if chosen.entries and other.entries and len(chosen.entries) == len(other.entries):
        entries = tuple(choose(test, *pair) for pair in zip(chosen.entries, other.entries, strict=True))
    return Vector(
        common_sort(chosen.sort, other.sort),
        folded(choose_number(test, chosen.length, other.length)),
        lambda index: choose(test, filled[0].item(index), filled[-1].item(index)),
        entries,
        chosen.limit,
        may_alias=chosen.may_alias | other.may_alias,
        frozen=chosen.frozen or other.frozen,
    )


def optional(value: Value) -> Maybe:
    """Return any value as a `Maybe`."""
    return value if isinstance(value, Maybe) else Maybe(FALSE if value is None else TRUE, value)


def part(items: Vector, first: Expr, length: Expr, step: int = 1) -> Vector:
    """Return `length` items from `first` on, `step` apart. A part of an array is a view of it."""
    if items.entries and None not in (first.type.exact, length.type.exact):
        taken = listed(items.sort, items.entries[int(first.type.low) :: step][: int(length.type.low)])
    else:
        taken = Vector(items.sort, folded(length), lambda index: items.item(add(multiply(index, literal(step)), first)))
    return (
        replace(taken, may_alias=items.may_alias, frozen=items.frozen)
        if items.sort in (Sort.ARRAY, Sort.ANY)
        else taken
    )


def viewing(source: Vector, items: Vector) -> Vector:
    """Return `items`, with it and each of its rows marked as a view of `source`."""

    def mark(item: Value) -> Value:
        return viewing(source, item) if isinstance(item, Vector) else item

    return replace(transformed(items.sort, items, mark), may_alias=source.may_alias, frozen=source.frozen)


def first_items(items: Vector, count: Expr) -> Vector:
    return part(items, ZERO, least(items.length, count))


def last_items(items: Vector, count: Expr) -> Vector:
    return part(items, at_least_zero(subtract(items.length, count)), least(items.length, count))


def items_from(items: Vector, first: Expr) -> Vector:
    return part(items, first, at_least_zero(subtract(items.length, first)))


def backwards(items: Vector) -> Vector:
    return part(items, subtract(items.length, literal(1)), items.length, -1)


def joined(sort: Sort, first: Vector, second: Vector) -> Vector:
    """Return the concatenation of two sequences."""
    if first.entries is not None and second.entries is not None:
        return listed(sort, first.entries + second.entries)

    def item(index: Expr) -> Value:
        before = TRUE if second.length.type.high <= 0 else compare("lt", index, first.length)
        return pick(before, lambda: first.item(index), lambda: second.item(subtract(index, first.length)))

    return Vector(sort, add(first.length, second.length), item)


def transformed(sort: Sort, items: Vector, change: Callable[[Value], Value]) -> Vector:
    """Return a sequence with `change` applied to each item. `change` must emit no statement."""
    if items.entries is not None:
        return listed(sort, [change(entry) for entry in items.entries])
    return Vector(sort, items.length, lambda index: change(items.item(index)))


def chained(rows: Vector) -> Vector:
    """Return the items of each row in turn."""
    width = literal(vector(rows.any_item()).fixed_length if rows.length.type.high else 0)

    def item(index: Expr) -> Value:
        return rows.item(folded(arithmetic("quot", index, width))).item(folded(arithmetic("rem", index, width)))

    return Vector(rows.sort, multiply(rows.length, width), item)


def flattened(value: Value) -> Vector:
    """Return the numbers in a number, a sequence or a table, row by row."""
    if isinstance(value, Expr):
        return listed(Sort.ARRAY, [value])
    return flattened(chained(value)) if isinstance(vector(value).any_item(), Vector) else value


def as_array(value: Value, dtype: Kind | None = None) -> Value:
    """Return the value as NumPy holds it: every number of one kind, which is `dtype` or else the widest among them."""
    if not isinstance(value, Vector):
        return with_origin(cast(number(value), dtype) if dtype else number(value), Origin.NUMPY)
    items = _readable(value)
    kind = narrowest = dtype or Kind.REAL
    if not dtype and value.length.type.high:
        kind, narrowest = _kinds_of(flattened(items))

    def converted(item: Value) -> Value:
        if isinstance(item, Vector):
            return transformed(Sort.ARRAY, _readable(item), converted)
        return with_narrowest(as_array(item, kind), narrowest)

    return transformed(Sort.SPREAD if value.sort is Sort.SPREAD else Sort.ARRAY, items, converted)


def _readable(items: Vector) -> Vector:
    """Return the items as an array, if NumPy can read them as one."""
    if items.sort is Sort.ITERATOR:
        raise Unsupported("NumPy cannot read an iterator; use list()")
    return replace(items if items.sort is Sort.SPREAD else vector(items), sort=Sort.ARRAY)


def _kinds_of(numbers: Vector) -> tuple[Kind, Kind]:
    """Return the widest and the narrowest dtype that NumPy may choose for an array of these numbers."""
    entry = number(numbers.any_item()).type
    if not entry.narrower or not numbers.length.type.exact:
        return entry.kind, entry.narrowest
    return entry.kind, max(numbers.item(literal(index)).type.narrowest for index in range(numbers.fixed_length))


def loads_in(value: Value, index: Expr = ANY_INDEX) -> Iterator[Load]:
    """Yield the variables that a value reads when it is used. For a sequence, that is its item at `index`."""
    if isinstance(value, Expr | HistoryLength):
        yield from loads(value.kept if isinstance(value, HistoryLength) else value)
    elif isinstance(value, Maybe):
        yield from (*loads(value.present), *loads_in(value.value))
    elif isinstance(value, Vector):
        items = value.entries or ([value.item(index)] if value.length.type.high > 0 else [])
        yield from (load for each in (value.length, *items) for load in loads_in(each))
    elif isinstance(value, dict | slice):
        parts = value.values() if isinstance(value, dict) else (value.start, value.stop, value.step)
        yield from (load for each in parts for load in loads_in(each))
