"""Indexing and slicing sequences, mapping a function over them, and NumPy's broadcasting."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from reflectrl.compiler.ir import Expr, Kind, Load, Op, Type, Variable
from reflectrl.compiler.lowering import scalars
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.places import protected
from reflectrl.compiler.lowering.scalars import (
    FALSE,
    ONE,
    ZERO,
    Unsupported,
    add,
    arithmetic,
    at_least_zero,
    both,
    choose_number,
    compare,
    folded,
    least,
    literal,
    multiply,
)
from reflectrl.compiler.lowering.storage import Place, reserve, rows_of, view, width_of, write
from reflectrl.compiler.lowering.values import (
    Sort,
    Value,
    Vector,
    as_array,
    backwards,
    chained,
    first_items,
    flattened,
    items_from,
    known_whole,
    last_items,
    listed,
    number,
    part,
    vector,
    viewing,
    whole,
)

MAX_UNROLLED = 4  # up to this many items are computed one by one, without a loop


def position(b: Builder, items: Vector, index: Value) -> Expr:
    """Return an index counted from the start, after a check that it lies within the sequence."""
    index = whole(index)
    if index.type.low < 0:
        index = index if index.type.high < 0 else b.once(index, "index")
        index = choose_number(compare("lt", index, ZERO), add(items.length, index), index)
    inside = both(compare("ge", index, ZERO), compare("lt", index, items.length))
    if inside.type.exact is None:
        index = b.once(index, "index")
    b.check(both(compare("ge", index, ZERO), compare("lt", index, items.length)), IndexError)
    return folded(index)


def subscript(b: Builder, items: Vector, index: Value) -> Value:
    """Return `items[index]`, for a number, a slice, None, a tuple of those, a list of numbers, or a mask."""
    if items.sort is Sort.ITERATOR or (items.sort is Sort.DEQUE and isinstance(index, slice)):
        raise Unsupported(f"{items.sort.value} cannot be indexed so; use list()")
    if isinstance(index, slice):
        return sliced(b, items, index)
    if items.sort is not Sort.ARRAY or (isinstance(index, Expr) and index.type.kind != Kind.BOOL):
        return items.item(position(b, items, index))
    if index is None:
        return _along_axes(b, items, [None])
    if isinstance(index, Vector) and index.sort is Sort.TUPLE and index.entries:
        if not any(isinstance(each, Vector) for each in index.entries):
            return _along_axes(b, items, index.entries)
        if len(index.entries) == 2 and isinstance(index.entries[0], Expr | slice):
            return _along_axes(b, items, index.entries, is_view=False)
    if isinstance(index, Vector) and index.sort is not Sort.TUPLE:
        entry = number(flattened(index).any_item()).type
        if entry.kind == Kind.BOOL and index.length.type.high:
            return _masked(b, items, index)
        if entry.kind == entry.narrowest == Kind.INT or not index.length.type.high:
            return mapped(b, Sort.ARRAY, index.length, lambda at: subscript(b, items, index.item(at)))
    raise Unsupported("an array can be indexed by numbers, slices, None, and one mask or list of whole numbers")


def _masked(b: Builder, items: Vector, mask: Vector) -> Vector:
    """Return the items at which a mask is true. They are read where they lie, so that they can also be assigned."""
    b.check(compare("eq", items.length, mask.length), IndexError)
    if isinstance(row := mask.any_item(), Vector):
        b.check(compare("eq", vector(items.any_item()).length, row.length), IndexError)
        return _masked(b, chained(items), chained(mask))
    places = true_places(b, mask)
    return Vector(Sort.ARRAY, places.length, lambda at: items.item(places.item(at)))


def true_places(b: Builder, values: Vector) -> Vector:
    """Return the indices of the numbers that are not zero."""

    def offer(index: Expr, take: Callable[[Value], None]) -> None:
        value = number(values.item(index))
        b.branch(value if value.type.kind == Kind.BOOL else compare("ne", value, ZERO), lambda: take(index))

    return as_array(filtered(b, Sort.ARRAY, values.length, offer), Kind.INT)


def _along_axes(b: Builder, items: Value, indices: Sequence[Value], is_view: bool = True) -> Value:
    """Return `items[i, j, ...]`, in which each index takes one axis and None adds one."""
    if not indices:
        return items
    first, *rest = indices
    if first is None:
        taken = listed(Sort.ARRAY, [_along_axes(b, items, rest)])
    elif isinstance(first, slice):
        rows = sliced(b, vector(items), first)
        taken = mapped(b, Sort.ARRAY, rows.length, lambda at: _along_axes(b, rows.item(at), rest)) if rest else rows
    else:
        return _along_axes(b, subscript(b, vector(items), first), rest)
    return viewing(items, taken) if is_view and isinstance(items, Vector) else taken


def sliced(b: Builder, items: Vector, span: slice) -> Vector:
    """Return `items[span]`."""
    step = 1 if span.step is None else known_whole(span.step)
    if step == -1 and span.start is None and span.stop is None:
        return backwards(items)
    if step <= 0:
        raise Unsupported("a slice can go backwards only as [::-1]")
    start, stop = (None if each is None else b.once(folded(whole(each))) for each in (span.start, span.stop))
    for bound in filter(None, (start, stop)):
        b.add_threshold(bound)
    if start and start.type.high < 0 and not stop:
        taken = last_items(items, arithmetic("neg", start))
    else:
        taken = items_from(first_items(items, offset(items, stop or items.length)), offset(items, start or ZERO))
    if step == 1:
        return taken
    return part(taken, ZERO, arithmetic("quot", add(taken.length, literal(step - 1)), literal(step)), step)


def offset(items: Vector, bound: Expr) -> Expr:
    """Return how many items lie before a slice's bound. The result may be past the end."""
    return choose_number(compare("lt", bound, ZERO), at_least_zero(add(items.length, bound)), at_least_zero(bound))


def mapped(b: Builder, sort: Sort, count: Expr, function: Callable[[Expr], Value]) -> Vector:
    """Return the sequence of `function(index)` for `count` indices.

    The function may emit statements. If it emits none, the result needs no storage.
    """
    if count.type.exact is not None and count.type.exact <= MAX_UNROLLED:
        entries: list[Value] = []
        for place in range(int(count.type.exact)):
            mark = len(b.statements)
            entry = function(literal(place))
            entries = [*protected(b, entries, mark), entry]
        return listed(sort, entries)
    unknown = Load(Variable("i"), None, Type(Kind.INT, 0, count.type.high - 1))
    with suppress(Unsupported):  # the loop below can still be written out
        trial = b.arm(lambda: function(unknown))
        if trial.end and not trial.statements and isinstance(trial.value, Expr | Vector):
            b.state |= trial.end
            return Vector(sort, count, lambda index: _substituted(trial.value, unknown, index))
    results = ResultBuffer(b, count)
    b.repeat(count, lambda index: results.put(index, function(index)))
    return results.vector(sort, results.capacity)


def filtered(b: Builder, sort: Sort, count: Expr, offer: Callable[[Expr, Callable[[Value], None]], None]) -> Vector:
    """Return the sequence of values that `offer(index, take)` passes to `take`, at most one for each index."""
    results, taken = ResultBuffer(b, count), Variable("taken")

    def take(value: Value) -> None:
        results.put(b.load(taken), value)
        b.assign(taken, add(b.load(taken), ONE))

    b.assign(taken, ZERO)
    b.repeat(count, lambda index: offer(index, take))
    b.state.types[taken] = replace(b.state.types[taken], high=min(b.state.types[taken].high, count.type.high))
    return results.vector(sort, b.load(taken))


class ResultBuffer:
    """Storage for one item from each pass of a loop."""

    def __init__(self, b: Builder, capacity: Expr) -> None:
        self._b, self._place, self._rows, self.capacity = b, Place("items"), rows_of(ZERO), b.copy(folded(capacity))

    def put(self, index: Expr, value: Value) -> None:
        if self._place.items in self._b.state.types and rows_of(value) != self._rows:
            raise Unsupported("the items of this list differ in shape")
        self._rows = rows_of(value)
        reserve(self._b, self._place, self.capacity.type.high, self._rows)
        write(self._b, self._place.items, multiply(index, width_of(self._rows)), value)

    def vector(self, sort: Sort, length: Expr) -> Vector:
        entry = self._b.state.types.get(self._place.items, FALSE.type)
        return Vector(sort, folded(length), view(self._place.items, entry, self._rows, ZERO))


def elementwise(b: Builder, function: Callable[..., Expr], *operands: Value) -> Value:
    """Apply a function of numbers as NumPy does, to numbers or to arrays that broadcast."""
    depths = [len(rows_of(each.any_item())) + 1 if isinstance(each, Vector) else 0 for each in operands]
    if not any(depths):
        return as_array(function(*map(as_array, operands)))
    arrays: list[Value] = [b.once(as_array(each)) for each in operands]
    outer = [each for each, depth in zip(arrays, depths, strict=True) if depth == max(depths)]
    long = [each for each in outer if each.length.type.exact != 1] or outer
    for other in long[1:]:
        may_broadcast = any(each.length.type.low <= 1 <= each.length.type.high for each in (other, long[0]))
        b.check(compare("eq", other.length, long[0].length), None if may_broadcast else ValueError)

    def item(index: Expr) -> Value:
        taken = [
            each if depth < max(depths) else each.item(ZERO if each.length.type.exact == 1 else index)
            for each, depth in zip(arrays, depths, strict=True)
        ]
        return elementwise(b, function, *taken)

    sorts = {each.sort for each in operands if isinstance(each, Vector)}
    length = min((each.length for each in long), key=lambda each: each.type.high - each.type.low)
    return mapped(b, Sort.SPREAD if sorts == {Sort.SPREAD} else Sort.ARRAY, length, item)


def transposed(table: Vector) -> Vector:
    """Return a view of a table with rows and columns swapped. A vector is returned as it is."""
    row = table.any_item()
    if not isinstance(row, Vector):
        return table

    def column(place: Expr) -> Vector:
        return Vector(table.sort, table.length, lambda index: table.item(index).item(place))

    return viewing(table, Vector(table.sort, row.length, column))


def zipped(*lists: Vector) -> Vector:
    """Return `zip(*lists)`."""
    length = lists[0].length
    for other in lists[1:]:
        length = length if other.length == length else least(length, other.length)
    return Vector(Sort.ITERATOR, length, lambda index: listed(Sort.TUPLE, [each.item(index) for each in lists]))


def _substituted(value: Value, unknown: Load, index: Expr) -> Value:
    """Return a value with `index` in place of the index `unknown`, folding what that decides."""

    def again(inner: Value) -> Value:
        return _substituted(inner, unknown, index)

    match value:
        case Vector(entries=tuple(entries)):
            return replace(listed(value.sort, [*map(again, entries)]), may_alias=value.may_alias, frozen=value.frozen)
        case Vector():
            items = Vector(value.sort, again(value.length), lambda place: again(value.item(place)))
            return replace(items, may_alias=value.may_alias, frozen=value.frozen)
        case Load(variable, inner):
            if variable is unknown.variable:
                return scalars.with_origin(index, value.type.origin)
            return replace(value, index=again(inner))
        case Op("choose", (test, chosen, other)) if (decided := again(test).type.exact) is not None:
            return scalars.with_narrowest(again(chosen if decided else other), value.type.narrowest)
        case Op(name, operands):
            parts = [*map(again, operands)]
            if name in scalars.COMPARISONS:
                return scalars.with_origin(compare(name, *parts), value.type.origin)
            if value.type.kind == Kind.INT and name in ("add", "sub", "mul", "quot", "rem"):
                return scalars.with_origin(arithmetic(name, *parts), value.type.origin)
            return replace(value, operands=tuple(parts))
    return value
