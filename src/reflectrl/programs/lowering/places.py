"""What a name or a memory key holds.

Each place has storage of its own, and assigning copies. Python shares a list between its names instead, so a change
in place is repeated in every place that surely holds that list, and spoils those that only may.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from reflectrl.programs.ir import Expr, Home, Literal, Load, Op, Type, Variable, assignments
from reflectrl.programs.lowering.builder import Builder
from reflectrl.programs.lowering.scalars import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Unsupported,
    add,
    folded,
    literal,
    multiply,
    negate,
)
from reflectrl.programs.lowering.values import (
    ANY_INDEX,
    Maybe,
    Sort,
    Value,
    Vector,
    choose,
    common_sort,
    describe,
    listed,
    loads_in,
    optional,
)

MAX_ITEMS = 100_000  # numbers in one place
WRITTEN_OUT = 2  # items that are copied one by one, without a loop
Rows = tuple[tuple[Sort, int], ...]  # the sort and the length of each inner level of a table


class Place:
    def __init__(self, name: str, home: Home = Home.LOCAL) -> None:
        self.name, self.home = name, home
        self.bound, self.is_none = Variable(f"has_{name}", home), Variable(f"{name}_is_none", home)
        self.number = Variable(name, home)
        self.items, self.length = Variable(name, home, size=1), Variable(f"{name}_length", home)
        self.parts: dict[Hashable, Place] = {}

    def part(self, key: Hashable) -> "Place":
        """For an entry of a tuple or a dict."""
        if key not in self.parts:
            self.parts[key] = Place(f"{self.name}_{key}" if self.name else str(key), self.home)
        return self.parts[key]


@dataclass(frozen=True)
class Table:
    """The memory, or a dict in it: a place for each key."""

    place: Place


@dataclass(frozen=True)
class Content:
    """What a place holds unless it is None. The base class is a number."""

    def __or__(self, other: "Content") -> "Content":
        if self == other or isinstance(self, Spoilt) or isinstance(other, Spoilt):
            return other if isinstance(other, Spoilt) and not isinstance(self, Spoilt) else self
        if isinstance(self, Items) and isinstance(other, Items):
            return self.merged(other)
        return Spoilt("holds different things on different paths, such as a number and an array; give it one shape")


@dataclass(frozen=True)
class Spoilt(Content):
    reason: str


@dataclass(frozen=True)
class Fixed(Content):
    value: Any  # that needs no storage: a function, a module or a table


@dataclass(frozen=True)
class Parts(Content):
    keys: tuple[Hashable, ...]
    sort: Sort | None  # None for a dict


@dataclass(frozen=True)
class Items(Content):
    sort: Sort
    rows: Rows | None  # None while it is empty
    limit: int | None
    frozen: bool

    def merged(self, other: "Items") -> Content:
        rows = {each.rows for each in (self, other)} - {None} or {None}
        if len(rows) > 1 or self.limit != other.limit or (Sort.DEQUE in {self.sort, other.sort} != {Sort.DEQUE}):
            return Spoilt("holds lists of different shapes on different paths")
        return Items(common_sort(self.sort, other.sort), rows.pop(), self.limit, self.frozen or other.frozen)


def is_bound(b: Builder, place: Place) -> Expr:
    b.state.types.setdefault(place.bound, FALSE.type)
    return b.load(place.bound)


def unbind(b: Builder, place: Place) -> None:
    b.assign(place.bound, FALSE)
    _forget_names(b, place)
    if place.home is Home.MEMORY:  # back to how an episode starts
        b.assign(place.number, FALSE)
        for inner in place.parts.values():
            unbind(b, inner)
    for variable in (place.number, place.items, place.length, place.is_none):
        b.state.types.pop(variable, None)
    b.state.contents.pop(place, None)


def read(b: Builder, place: Place) -> Value:
    b.check(is_bound(b, place))
    return value_in(b, place)


def value_in(b: Builder, place: Place) -> Value:
    """Of a place that is known to be bound."""
    present = negate(b.load(place.is_none))
    if present.type.exact == 0 or place not in b.state.contents:
        return None
    value = _held(b, place)
    return value if present.type.exact else Maybe(present, value)


def _held(b: Builder, place: Place) -> Value:
    match b.state.contents[place]:
        case Spoilt(reason):
            raise Unsupported(f"`{place.name}` {reason}")
        case Fixed(value):
            return value
        case Parts(keys, None):
            return {key: value_in(b, place.part(key)) for key in keys}
        case Parts(keys, Sort() as sort):
            return listed(sort, [value_in(b, place.part(key)) for key in keys])
        case Items(sort, rows, limit, frozen):
            names = frozenset([place])
            viewed = names if sort is Sort.ARRAY and not frozen else frozenset()
            item = view(place.items, b.state.types.get(place.items, FALSE.type), rows or (), ZERO, viewed)
            return Vector(sort, folded(b.load(place.length)), item, None, limit, place, names, names, frozen)
    return b.load(place.number)


def view(
    variable: Variable, entry: Type, rows: Rows, start: Expr, shared: frozenset[Place] = frozenset()
) -> Callable[[Expr], Value]:
    """The rule for the items that lie in `variable` from `start` on. Rows are views of `shared`, or else frozen."""

    def item(index: Expr) -> Value:
        offset = add(multiply(index, width_of(rows)), start)
        if rows:
            (sort, length), inner = rows[0], view(variable, entry, rows[1:], offset, shared)
            return Vector(sort, literal(length), inner, shared=shared, frozen=not shared)
        is_known = offset.type.exact is not None and 0 <= offset.type.low < len(variable.values)
        return Load(variable, offset, variable.values[int(offset.type.low)].type if is_known else entry)

    return item


def width_of(rows: Rows) -> Literal:
    """How many numbers an item holds."""
    return literal(math.prod(length for _, length in rows))


def conditional(b: Builder, test: Expr, chosen: Callable[[], Value], other: Callable[[], Value]) -> Value:
    """`chosen() if test else other()`, where either may emit statements."""
    if test.type.exact is not None:
        return chosen() if test.type.exact else other()
    first, second = b.arm(chosen, test, True), b.arm(other, test, False)
    if first.end and second.end and not first.statements and not second.statements:
        return choose(test, first.value, second.value)
    result = Place("value")
    for arm in (first, second):
        if arm.end:
            with b.inside(arm):
                store(b, result, arm.value)
    b.join(test, first, second)
    return value_in(b, result)


def store(b: Builder, place: Place, value: Value) -> None:
    """Bind a place anew."""
    if isinstance(value, Maybe):
        b.branch(value.present, lambda: store(b, place, value.value), lambda: store(b, place, None))
        return
    same, shared = _names_of(b, value)
    _forget_names(b, place)
    if value is None:
        b.state.contents.pop(place, None)
    else:
        b.state.contents[place] = _fill(b, place, value)
        b.state.same |= {frozenset([place, other]) for other in same - {place}}
        b.state.shared |= {frozenset([place, other]) for other in shared - {place}}
    b.assign(place.is_none, literal(value is None))
    if is_bound(b, place).type.exact != 1:
        b.assign(place.bound, TRUE)


def _fill(b: Builder, place: Place, value: Value) -> Content:
    match value:
        case Vector(sort=Sort.ITERATOR) | slice():
            raise Unsupported("an iterator or a slice cannot be kept; use it at once, or make a list of it")
        case Vector(entries=tuple(entries), sort=sort) if entries and (sort is Sort.TUPLE or not _is_table(value)):
            store_all(b, [partial(store, b, place.part(key)) for key in range(len(entries))], entries)
            return Parts(tuple(range(len(entries))), sort)
        case Vector():
            return Items(value.sort, _fill_items(b, place, value), value.limit, value.frozen)
        case dict():
            if place.home is Home.MEMORY and is_bound(b, place).type.exact != 0:
                raise Unsupported("a dict in the memory can be made only once; change its entries instead")
            store_all(b, [partial(store, b, place.part(key)) for key in value], [*value.values()])
            return Fixed(Table(place)) if place.home is Home.MEMORY else Parts(tuple(value), None)
    if isinstance(value, Expr):
        b.assign(place.number, value)
        return Content()
    return Fixed(value)


def _is_table(items: Vector) -> bool:
    """Whether the items are all numbers, all texts, or all rows of one shape."""
    try:
        rows_of(items.any_item())
    except Unsupported:
        return False
    return True


def _fill_items(b: Builder, place: Place, items: Vector) -> Rows | None:
    if not all(_is_ahead(load.index) for load in loads_in(items) if load.variable is place.items):
        items = kept(b, replace(items, same=frozenset(), shared=frozenset()), "next")
    b.state.types.pop(place.items, None)
    rows = rows_of(items.any_item()) if items.length.type.high > 0 else None
    reserve(b, place, items.length.type.high, rows or ())
    write(b, place.items, ZERO, items)
    b.assign(place.length, items.length)
    return rows


def _is_ahead(index: Expr | None) -> bool:
    """Whether a copy from the first item to the last reads this one before overwriting it."""
    is_sum = isinstance(index, Op) and index.name == "add"
    return index == ANY_INDEX or (is_sum and _is_ahead(index.operands[0]) and index.operands[1].type.low >= 0)  # type: ignore[union-attr]


def rows_of(item: Value) -> Rows:
    if isinstance(item, Expr):
        return ()
    if not isinstance(item, Vector) or item.sort is Sort.ITERATOR:
        raise Unsupported(f"a list can hold numbers or rows of them, not {describe(item)}")
    return ((item.sort, item.fixed_length), *rows_of(item.any_item()))


def reserve(b: Builder, place: Place, length: float, rows: Rows) -> None:
    size = length * width_of(rows).value
    if size > MAX_ITEMS:
        raise Unsupported(f"`{place.name}` may grow without bound; keep a fixed number of entries, as in line[-10:]")
    place.items.size = max(place.items.size or 0, int(size))
    b.lengths.add(place.length)


def write(b: Builder, variable: Variable, start: Expr, value: Value) -> None:
    """Put the numbers of a value into an array, from `start` on."""
    if isinstance(value, Expr):
        b.assign(variable, value, start)
        return
    width = width_of(rows_of(value.any_item()))

    def write_item(index: Expr) -> None:
        write(b, variable, add(multiply(index, width), start), value.item(index))

    if value.entries is not None or (value.length.type.exact or math.inf) <= WRITTEN_OUT:
        for index in range(value.fixed_length):
            write_item(literal(index))
    else:
        b.loop(value.length, write_item)


def kept(b: Builder, value: Value, name: str = "value") -> Value:
    """The value as it is now, whatever is assigned later."""
    if isinstance(value, Expr):
        return b.copy(value, name)
    place = Place(name)
    store(b, place, value)
    return read(b, place)


def store_all(b: Builder, stores: Sequence[Callable[[Value], None]], values: Sequence[Value]) -> None:
    """Store each value as it was before any of them was stored, as in `a, b = b, a`."""
    waiting = [value if place == 0 or _is_simple(value) else kept(b, value) for place, value in enumerate(values)]
    for store_one in stores:
        value, mark = waiting.pop(0), len(b.statements)
        store_one(value)
        waiting = protected(b, waiting, mark)


def _is_simple(value: Value) -> bool:
    return isinstance(optional(value).value, Expr) or not any(loads_in(value))


def protected(b: Builder, values: list[Value], mark: int) -> list[Value]:
    """Values that were worked out before statement `mark`, safe from what has been assigned since."""
    written = {assignment.variable for assignment in assignments(b.statements[mark:])} if values else set()
    if not written:
        return values
    later, b.statements[mark:] = b.statements[mark:], []

    def protect(value: Value) -> Value:
        if not any(load.variable in written for load in loads_in(value)):
            return value
        if isinstance(value, Maybe):
            return Maybe(protect(value.present), protect(value.value))
        if not isinstance(value, Expr):
            raise Unsupported("one expression both uses a list and changes it; split it into two lines")
        return b.copy(value)

    values = [protect(value) for value in values]
    b.statements += later
    return values


def changeable(b: Builder, items: Vector) -> Place:
    """The place through which a list can be changed."""
    holders = [b.state.contents.get(place) for place in _names_of(b, items)[1]]
    if items.place is None or any(isinstance(each, Items) and each.frozen for each in holders):
        raise Unsupported(
            "only a list of the step's own, under its own name, can be changed in place: not a global, a slice, "
            "or a list within a list. Copy it first, or use np.array for a table"
        )
    return items.place


def rewrite(b: Builder, place: Place, items: Vector) -> None:
    """Give a list other items, in place."""
    content = b.state.contents[place]
    assert isinstance(content, Items)
    b.state.contents[place] = replace(content, rows=_fill_items(b, place, items))
    after_change(b, place)


def after_change(b: Builder, place: Place) -> None:
    for other in _partners(b.state.shared, [place]) - {place}:
        if frozenset([place, other]) in b.state.same:
            b.state.contents[other] = _fill(b, other, _held(b, place))
        else:
            b.state.contents[other] = Spoilt(
                f"may share its list with `{place.name}`, which line {b.line} changes; copy it"
            )


def extend_by(b: Builder, place: Place, entry: Value) -> None:
    """`append`, which needs no copy."""
    content, length, rows = b.state.contents[place], folded(b.load(place.length)), rows_of(entry)
    assert isinstance(content, Items)
    if length.type.high and content.rows != rows:
        raise Unsupported("the items of this list differ in shape")
    reserve(b, place, length.type.high + 1, rows)
    write(b, place.items, multiply(length, width_of(rows)), entry)
    b.assign(place.length, add(length, ONE))
    b.state.contents[place] = replace(content, rows=rows)
    after_change(b, place)


def freeze(b: Builder, value: Value) -> None:
    """A list has become part of another, which changes to it would have to reach."""
    freeze_places(b, _names_of(b, value)[1])


def freeze_places(b: Builder, places: Iterable[Place]) -> None:
    for place in places:
        if isinstance(content := b.state.contents.get(place), Items):
            b.state.contents[place] = replace(content, frozen=True)


def _names_of(b: Builder, value: Value) -> tuple[set[Place], set[Place]]:
    if not isinstance(value, Vector):
        return set(), set()
    return _partners(b.state.same, value.same), _partners(b.state.shared, value.shared)


def _partners(pairs: Iterable[frozenset[Any]], places: Iterable[Place]) -> set[Place]:
    return set(places).union(*(pair for pair in pairs if not pair.isdisjoint(places)))


def _forget_names(b: Builder, place: Place) -> None:
    b.state.same = frozenset(pair for pair in b.state.same if place not in pair)
    b.state.shared = frozenset(pair for pair in b.state.shared if place not in pair)
