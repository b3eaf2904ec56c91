"""Reading and assigning names and memory keys, with Python's order of evaluation.

A value is an expression that is computed only where it is used. So a value that an assignment would change must be
copied first, by `snapshot` or `protected`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from reflectrl.compiler.ir import Expr, Home, Op, assignments
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.scalars import FALSE, TRUE, ZERO, Unsupported, folded, literal, negate
from reflectrl.compiler.lowering.storage import (
    Content,
    Fixed,
    Items,
    Parts,
    Place,
    Rows,
    Table,
    Unusable,
    reserve,
    rows_of,
    view,
    write,
)
from reflectrl.compiler.lowering.values import (
    ANY_INDEX,
    HistoryLength,
    Maybe,
    NewDict,
    Sort,
    Value,
    Vector,
    choose,
    listed,
    loads_in,
    number,
    optional,
)


def is_bound(b: Builder, place: Place) -> Expr:
    """Return the test of whether a place has been assigned."""
    b.state.types.setdefault(place.bound, FALSE.type)
    return b.load(place.bound)


def unbind(b: Builder, place: Place) -> None:
    """Mark a place as unassigned, and forget what it held."""
    b.assign(place.bound, FALSE)
    _forget_aliases(b, place)
    if place.home is Home.MEMORY:  # every episode starts with its memory at zero
        b.assign(place.number, FALSE)
        for inner in place.parts.values():
            unbind(b, inner)
    for variable in (place.number, place.items, place.length, place.is_none):
        b.state.types.pop(variable, None)
    b.state.contents.pop(place, None)


def read(b: Builder, place: Place) -> Value:
    """Return a place's value, after a check that it has been assigned."""
    b.check(is_bound(b, place), place.missing)
    return value_in(b, place)


def value_in(b: Builder, place: Place) -> Value:
    """Return the value of a place that is known to be assigned."""
    present = negate(b.load(place.is_none))
    if present.type.exact == 0 or place not in b.state.contents:
        return None
    value = stored_value(b, place)
    return value if present.type.exact else Maybe(present, value)


def stored_value(b: Builder, place: Place) -> Value:
    """Return the value of a place that is known to be assigned and not to be None."""
    match b.state.contents[place]:
        case Unusable(reason):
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


def conditional(b: Builder, test: Expr, chosen: Callable[[], Value], other: Callable[[], Value]) -> Value:
    """Return `chosen() if test else other()`, where either side may emit statements."""
    if test.type.exact is not None:
        return chosen() if test.type.exact else other()
    first, second = b.arm(chosen, test, True), b.arm(other, test, False)
    if first.end and second.end and not first.statements and not second.statements:
        b.state = first.end | second.end
        return choose(test, first.value, second.value)
    result = Place("value")
    for arm in (first, second):
        if arm.end:
            with b.inside(arm):
                store(b, result, arm.value)
    b.join(test, first, second)
    return value_in(b, result)


def store(b: Builder, place: Place, value: Value) -> None:
    """Assign a value to a place, and record which other places it now aliases."""
    if isinstance(value, Maybe):
        b.branch(value.present, lambda: store(b, place, value.value), lambda: store(b, place, None))
        return
    must_alias, may_alias = aliases_of(b, value)
    _forget_aliases(b, place)
    if value is None:
        b.state.contents.pop(place, None)
    else:
        b.state.contents[place] = fill(b, place, value)
        b.state.must_alias |= {frozenset([place, other]) for other in must_alias - {place}}
        b.state.may_alias |= {frozenset([place, other]) for other in may_alias - {place}}
    b.assign(place.is_none, literal(value is None))
    if is_bound(b, place).type.exact != 1:
        b.assign(place.bound, TRUE)


def fill(b: Builder, place: Place, value: Value) -> Content:
    """Write a value into a place's variables, and return the content that describes it."""
    match value:
        case Vector(sort=Sort.ITERATOR) | slice():
            raise Unsupported("an iterator or a slice cannot be kept; use it at once, or make a list of it")
        case Vector(entries=tuple(entries), sort=sort) if entries and (sort is Sort.TUPLE or not _is_table(value)):
            _store_parts(b, place, dict(enumerate(entries)))
            return Parts(tuple(range(len(entries))), sort)
        case Vector():
            return Items(value.sort, fill_items(b, place, value), value.limit, value.frozen)
        case dict():
            if place.home is Home.MEMORY and (is_bound(b, place).type.exact != 0 or not isinstance(value, NewDict)):
                raise Unsupported("a dict in the memory must be made there, once, as by memory.setdefault(key, {...})")
            _store_parts(b, place, value)
            return Fixed(Table(place)) if place.home is Home.MEMORY else Parts(tuple(value), None)
    if isinstance(value, Expr | HistoryLength):
        b.assign(place.number, value if isinstance(value, Expr) else number(value))
        return Content()
    return Fixed(value)


def _store_parts(b: Builder, place: Place, entries: dict[Any, Value]) -> None:
    if place.home is not Home.MEMORY or is_bound(b, place).type.exact != 0:
        return store_all(b, [partial(store, b, place.part(key)) for key in entries], [*entries.values()])
    for key, entry in entries.items():  # a new place has no parts yet, so no entry can read one
        b.state.types[place.part(key).bound] = FALSE.type
        store(b, place.part(key), entry)
    return None


def _is_table(items: Vector) -> bool:
    """Return whether the items are all numbers, all strings, or all rows of one shape."""
    try:
        rows_of(items.any_item())
    except Unsupported:
        return False
    return True


def fill_items(b: Builder, place: Place, items: Vector) -> Rows | None:
    """Copy a sequence into a place's array, and return the shape of its items, or None if it is empty."""
    _freeze_items(b, items)
    is_flat = not isinstance(items.any_item(), Vector)
    if not all(is_flat and _is_ahead(load.index) for load in loads_in(items) if load.variable is place.items):
        items = snapshot(b, replace(items, must_alias=frozenset(), may_alias=frozenset()), "next")
    b.state.types.pop(place.items, None)
    rows = rows_of(items.any_item()) if items.length.type.high > 0 else None
    reserve(b, place, items.length.type.high, rows or ())
    write(b, place.items, ZERO, items)
    b.assign(place.length, items.length)
    return rows


def _is_ahead(index: Expr | None) -> bool:
    """Return whether a copy from the first item to the last reads this index before it overwrites it."""
    is_sum = isinstance(index, Op) and index.name == "add"
    return index == ANY_INDEX or (is_sum and _is_ahead(index.operands[0]) and index.operands[1].type.low >= 0)  # type: ignore[union-attr]


def snapshot(b: Builder, value: Value, name: str = "value") -> Value:
    """Return a copy of the value as it is now, which later assignments do not change."""
    if isinstance(value, Expr):
        return b.copy(value, name)
    place = Place(name)
    store(b, place, value)
    return read(b, place)


def store_all(b: Builder, stores: Sequence[Callable[[Value], None]], values: Sequence[Value]) -> None:
    """Store each value as it was before any of them was stored, as in `a, b = b, a`."""
    waiting = [each if index == 0 or _is_simple(each) else snapshot(b, each) for index, each in enumerate(values)]
    for store_one in stores:
        value, mark = waiting.pop(0), len(b.statements)
        store_one(value)
        waiting = protected(b, waiting, mark)


def _is_simple(value: Value) -> bool:
    inner = optional(value).value
    return isinstance(inner, Expr) or not (any(loads_in(value)) or getattr(inner, "may_alias", None))


def protected(b: Builder, values: list[Value], mark: int) -> list[Value]:
    """Return values from before statement `mark`, each copied at that point if a later statement would change it."""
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
            raise Unsupported("one statement both uses a list, or a view of it, and changes it; copy it first")
        return b.copy(value)

    values = [protect(value) for value in values]
    b.statements += later
    return values


def freeze(b: Builder, value: Value) -> None:
    """Forbid changes to a list that is now inside another. The outer one holds a copy, which would miss them."""
    freeze_places(b, aliases_of(b, value)[1])
    if isinstance(value, Vector):
        _freeze_items(b, value)


def _freeze_items(b: Builder, items: Vector) -> None:
    if items.sort is not Sort.ARRAY:  # an array copies its items, so they may still change
        for item in items.entries or [items.any_item()]:
            freeze(b, item)


def freeze_places(b: Builder, places: Iterable[Place]) -> None:
    """Forbid changes in place to the lists in these places."""
    for place in places:
        if isinstance(content := b.state.contents.get(place), Items):
            b.state.contents[place] = replace(content, frozen=True)


def aliases_of(b: Builder, value: Value) -> tuple[set[Place], set[Place]]:
    """Return the places that surely hold this list, and those that may hold it or a part of it."""
    if not isinstance(value, Vector):
        return set(), set()
    return paired_with(b.state.must_alias, value.must_alias), paired_with(b.state.may_alias, value.may_alias)


def paired_with(pairs: Iterable[frozenset[Any]], places: Iterable[Place]) -> set[Place]:
    """Return these places, and every place that shares a pair with one of them."""
    return set(places).union(*(pair for pair in pairs if not pair.isdisjoint(places)))


def _forget_aliases(b: Builder, place: Place) -> None:
    b.state.must_alias = frozenset(pair for pair in b.state.must_alias if place not in pair)
    b.state.may_alias = frozenset(pair for pair in b.state.may_alias if place not in pair)
