"""Lists and tables as flat arrays of the IR."""

import math
from collections.abc import Callable

from reflectrl.compiler.ir import Expr, Literal, Load, Type, Variable
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.contents import Place, Rows
from reflectrl.compiler.lowering.scalars import Unsupported, add, literal, multiply
from reflectrl.compiler.lowering.values import Sort, Value, Vector, describe

MAX_ITEMS = 100_000  # numbers in one place
WRITTEN_OUT = 2  # items that are copied one by one, without a loop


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
