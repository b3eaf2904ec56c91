"""Changing lists and arrays in place, and bounding the lists in the memory that only ever grow.

Each place has its own storage, and assignment copies, whereas Python shares one list between its names. So a change is
repeated in every place that surely holds the list, and a place that only may hold it becomes `Unusable`.

Models often write a delay line as a list that is only appended to. Such a history fits a fixed size if the program
reads only its last few items. Each step ends by dropping the others, and the sort HISTORY forbids any other use.
"""

from collections.abc import Sequence
from dataclasses import replace

from reflectrl.compiler.ir import Assign, Expr, Load
from reflectrl.compiler.lowering.arrays import elementwise, offset, position, sliced, subscript
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.places import (
    aliases_of,
    fill,
    fill_items,
    freeze,
    is_bound,
    paired_with,
    snapshot,
    stored_value,
)
from reflectrl.compiler.lowering.scalars import (
    ONE,
    ZERO,
    Unsupported,
    add,
    both,
    compare,
    folded,
    literal,
    multiply,
    negate,
)
from reflectrl.compiler.lowering.storage import MAX_ITEMS, Items, Place, Unusable, reserve, rows_of, width_of, write
from reflectrl.compiler.lowering.values import (
    ANY_INDEX,
    UNBOUNDED,
    HistoryLength,
    Sort,
    Value,
    Vector,
    as_array,
    describe,
    first_items,
    flattened,
    items_from,
    joined,
    last_items,
    number,
    vector,
    whole,
)


def mutable_place(b: Builder, items: Vector) -> Place:
    """Return the place through which a list can be changed, or refuse the program if there is none."""
    holders = [b.state.contents.get(place) for place in aliases_of(b, items)[1]]
    if items.place is None or any(isinstance(each, Items) and each.frozen for each in holders):
        raise Unsupported(
            "a list can be changed in place only under its own name: not as a slice, a default value, a list within a "
            "list, or a global with a second name. Copy it first, or use np.array for a table"
        )
    return items.place


def rewrite(b: Builder, place: Place, items: Vector) -> None:
    """Replace the items of a list, in place."""
    content = b.state.contents[place]
    assert isinstance(content, Items)
    b.state.contents[place] = replace(content, rows=fill_items(b, place, items))
    update_aliases(b, place)


def update_aliases(b: Builder, place: Place) -> None:
    """Copy a changed list to the places that surely hold it, and make those that may hold it unusable."""
    for other in paired_with(b.state.may_alias, [place]) - {place}:
        if frozenset([place, other]) in b.state.must_alias:
            b.state.contents[other] = fill(b, other, stored_value(b, place))
        else:
            b.state.contents[other] = Unusable(
                f"may share its list with `{place.name}`, which line {b.line} changes; copy it"
            )
            # A dummy write, so that `protected` sees that the other list changes. `without_dead_code` removes it.
            somewhere = replace(ANY_INDEX, variable=other.length)
            b.statements.append(Assign(other.items, somewhere, Load(other.items, somewhere, ZERO.type)))


def append_item(b: Builder, place: Place, entry: Value) -> None:
    """Append an entry to a list without copying the list."""
    content, length, rows = b.state.contents[place], folded(b.load(place.length)), rows_of(entry)
    assert isinstance(content, Items)
    if length.type.high and content.rows != rows:
        raise Unsupported("the items of this list differ in shape")
    reserve(b, place, length.type.high + 1, rows)
    write(b, place.items, multiply(length, width_of(rows)), entry)
    b.assign(place.length, add(length, ONE))
    b.state.contents[place] = replace(content, rows=rows)
    update_aliases(b, place)


def set_item(b: Builder, items: Vector, indices: Sequence[Value], value: Value) -> None:
    """Lower `items[i] = value`, or `items[i][j] = value` for an array."""
    place, index = mutable_place(b, items), indices[-1]
    if items.sort not in (Sort.LIST, Sort.DEQUE, Sort.ARRAY) or (len(indices) > 1 and items.sort is not Sort.ARRAY):
        raise Unsupported(f"an item of {describe(items)} cannot be assigned here; use np.array for a table")
    if items.sort is Sort.LIST and isinstance(index, slice) and index.step is None:
        first = b.once(offset(items, ZERO if index.start is None else whole(index.start)))
        rest = items_from(items, add(first, sliced(b, items, index).length))
        return rewrite(b, place, joined(items.sort, joined(items.sort, first_items(items, first), vector(value)), rest))
    if items.sort is Sort.ARRAY:
        target: Value = items
        for each in indices:
            target = subscript(b, vector(target), each)
        _set_in_array(b, place, target, value)
    else:
        rows = rows_of(items.any_item())
        if rows_of(value) != rows:
            raise Unsupported("the items of this list differ in shape")
        start = multiply(position(b, items, index), width_of(rows))
        write(b, place.items, b.copy(start) if rows else start, snapshot(b, value) if rows else value)
        freeze(b, value)
    return update_aliases(b, place)


def _set_in_array(b: Builder, place: Place, target: Value, value: Value) -> None:
    """Assign to part of an array. `target` is what the same subscript reads, and shows where numbers go."""

    def put(held: Value, new: Value) -> None:
        if not isinstance(held, Load) or held.variable is not place.items:
            raise Unsupported("an array can be assigned to by numbers, slices and masks")
        if number(new).type.kind > held.type.kind:
            raise Unsupported("this array of whole numbers would drop the fraction; make it of floats")
        _require_known_dtype(held, new)
        b.assign(place.items, as_array(new, held.type.kind), held.index)

    if not isinstance(target, Vector):
        return put(target, value)
    spread = flattened(elementwise(b, lambda _, new: new, target, value))
    slots, numbers = flattened(target), snapshot(b, spread, "values")
    b.check(compare("eq", slots.length, numbers.length))
    return b.repeat(slots.length, lambda index: put(slots.item(index), numbers.item(index)))


def _require_known_dtype(held: Expr, new: Expr) -> None:
    """Refuse to store a number that NumPy would keep on some paths, and on others truncate or raise on."""
    if new.type.kind > held.type.narrowest:
        raise Unsupported("this array may hold whole numbers, which would drop the fraction; make it with dtype=float")


def assign_all(b: Builder, items: Vector, new: Value) -> None:
    """Overwrite a whole array in place, as `+=` does."""
    if flattened(new).any_item().type.kind > flattened(items).any_item().type.kind:
        b.fail()
    _require_known_dtype(flattened(items).any_item(), flattened(new).any_item())
    b.check(compare("eq", items.length, new.length))
    b.check(literal(rows_of(items.any_item()) == rows_of(new.any_item())))
    rewrite(b, mutable_place(b, items), new)


def invalidate_aliases(b: Builder, items: Vector) -> None:
    """Make every other name of a list unusable."""
    place = mutable_place(b, items)
    b.state.must_alias = frozenset(pair for pair in b.state.must_alias if place not in pair)
    update_aliases(b, place)


# Histories


def index_history(b: Builder, history: Vector, index: Value) -> Value:
    """Return an item or a slice of a history, which must be counted from its end."""
    ends = [index.start, *filter(None, [index.stop])] if isinstance(index, slice) else [index]
    if ends[0] is None or any(whole(end).type.high >= 0 for end in ends):
        raise Unsupported(UNBOUNDED)
    _require_depth(b, -min(end.type.low for end in ends))
    return subscript(b, replace(history, sort=Sort.LIST), index)


def resolve_history_lengths(b: Builder, operands: list[Value]) -> list[Value]:
    """Replace a history's length by its stored length, among the operands of a comparison or `min`.

    Enough items are then stored that the result is the same.
    """
    others = [each for each in operands if not isinstance(each, HistoryLength)]
    if len(others) == len(operands):
        return operands
    if not others or not isinstance(others[0], Expr):
        raise Unsupported(UNBOUNDED)
    _require_depth(b, others[0].type.high + 1)
    return [each.kept if isinstance(each, HistoryLength) else each for each in operands]


def trim_history(b: Builder, place: Place) -> None:
    """Drop all but the last items of a history, at the end of a step."""
    content = b.state.contents.get(place)
    if not isinstance(content, Items) or content.sort not in (Sort.LIST, Sort.HISTORY):
        return

    def keep_the_last() -> None:
        last = last_items(stored_value(b, place), literal(b.history_depth))
        b.state.contents[place] = fill(b, place, replace(last, sort=Sort.HISTORY, frozen=content.frozen))

    def forget_the_length() -> None:
        b.state.types.pop(place.length, None)
        b.state.contents.pop(place)

    b.add_threshold(literal(b.history_depth))
    is_there = both(is_bound(b, place), negate(b.load(place.is_none)))
    b.branch(is_there, keep_the_last, forget_the_length)


def _require_depth(b: Builder, depth: float) -> None:
    """Make every history store at least this many items."""
    if depth > MAX_ITEMS:
        raise Unsupported(UNBOUNDED)
    b.history_depth = max(b.history_depth, int(depth))
