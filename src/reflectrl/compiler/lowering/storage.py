"""Where values are stored: the variables behind each name, and the layout of lists and tables as flat arrays."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from reflectrl.compiler.ir import Expr, Home, Literal, Load, Type, Variable
from reflectrl.compiler.lowering.builder import Builder, Error
from reflectrl.compiler.lowering.scalars import Unsupported, add, literal, multiply
from reflectrl.compiler.lowering.values import Sort, Value, Vector, common_sort, describe

MAX_ITEMS = 100_000  # the most numbers in one place
MAX_UNROLLED_COPIES = 2  # up to this many items are copied one by one, without a loop

Rows = tuple[tuple[Sort, int], ...]  # the sort and the length of each inner level of a table


class Place:
    """The storage of one name or memory key, with a variable for each thing that it may hold."""

    def __init__(self, name: str, home: Home = Home.LOCAL, missing: Error = NameError) -> None:
        self.name, self.home = name, home
        self.missing = missing  # what Python raises on reading it before it is assigned
        self.bound, self.is_none = Variable(f"has_{name}", home), Variable(f"{name}_is_none", home)
        self.number = Variable(name, home)
        self.items, self.length = Variable(name, home, size=1), Variable(f"{name}_length", home)
        self.parts: dict[Hashable, Place] = {}

    def part(self, key: Hashable) -> "Place":
        """Return the place of one entry of a tuple or a dict."""
        if key not in self.parts:
            self.parts[key] = Place(f"{self.name}_{key}" if self.name else str(key), self.home, KeyError)
        return self.parts[key]


@dataclass(frozen=True)
class Table:
    """The memory, or a dict in it, as a value. Each key has its own place."""

    place: Place


@dataclass(frozen=True)
class Content:
    """The shape of the value in a place at one point of the program. The base class stands for a number."""

    def __or__(self, other: "Content") -> "Content":
        """Return the content where two paths meet."""
        if self == other or isinstance(self, Unusable) or isinstance(other, Unusable):
            return other if isinstance(other, Unusable) and not isinstance(self, Unusable) else self
        if isinstance(self, Items) and isinstance(other, Items):
            return self.merged(other)
        return Unusable("holds different things on different paths, such as a number and an array; give it one shape")


@dataclass(frozen=True)
class Unusable(Content):
    """Content that cannot be tracked. Reading the place refuses the program, for this reason."""

    reason: str


@dataclass(frozen=True)
class Fixed(Content):
    """Content that is known in full before the program runs."""

    value: Any  # a value that needs no storage: a function, a module or a table


@dataclass(frozen=True)
class Parts(Content):
    """A tuple, a dict or a mixed list, whose entries each have a place of their own."""

    keys: tuple[Hashable, ...]
    sort: Sort | None  # None for a dict


@dataclass(frozen=True)
class Items(Content):
    """A sequence whose items have one shape, and lie in the place's array."""

    sort: Sort
    rows: Rows | None  # None while it is empty
    limit: int | None
    frozen: bool

    def merged(self, other: "Items") -> Content:
        rows = {each.rows for each in (self, other)} - {None} or {None}
        if len(rows) > 1 or self.limit != other.limit or (Sort.DEQUE in {self.sort, other.sort} != {Sort.DEQUE}):
            return Unusable("holds lists of different shapes on different paths")
        return Items(common_sort(self.sort, other.sort), rows.pop(), self.limit, self.frozen or other.frozen)


def view(
    variable: Variable, entry: Type, rows: Rows, start: Expr, may_alias: frozenset[Place] = frozenset()
) -> Callable[[Expr], Value]:
    """Return the function that reads an item from `variable`, counting from `start`.

    A row is a view of the places in `may_alias`, or is read-only if there are none.
    """

    def item(index: Expr) -> Value:
        offset = add(multiply(index, width_of(rows)), start)
        if rows:
            (sort, length), inner = rows[0], view(variable, entry, rows[1:], offset, may_alias)
            return Vector(sort, literal(length), inner, may_alias=may_alias, frozen=not may_alias)
        is_known = offset.type.exact is not None and 0 <= offset.type.low < len(variable.values)
        return Load(variable, offset, variable.values[int(offset.type.low)].type if is_known else entry)

    return item


def width_of(rows: Rows) -> Literal:
    """Return how many numbers an item of this shape holds."""
    return literal(math.prod(length for _, length in rows))


def rows_of(item: Value) -> Rows:
    """Return the shape of an item, which is empty for a number."""
    if isinstance(item, Expr):
        return ()
    if not isinstance(item, Vector) or item.sort is Sort.ITERATOR:
        raise Unsupported(f"a list can hold numbers or rows of them, not {describe(item)}")
    return ((item.sort, item.fixed_length), *rows_of(item.any_item()))


def reserve(b: Builder, place: Place, length: float, rows: Rows) -> None:
    """Make a place's array large enough for `length` items of this shape."""
    size = length * width_of(rows).value
    if size > MAX_ITEMS:
        raise Unsupported(f"`{place.name}` may grow without bound; keep a fixed number of entries, as in line[-10:]")
    place.items.size = max(place.items.size or 0, int(size))
    b.lengths.add(place.length)


def write(b: Builder, variable: Variable, start: Expr, value: Value) -> None:
    """Emit the assignments that put a value's numbers into an array, from `start` on."""
    if isinstance(value, Expr):
        b.assign(variable, value, start)
        return
    width = width_of(rows_of(value.any_item()))

    def write_item(index: Expr) -> None:
        write(b, variable, add(multiply(index, width), start), value.item(index))

    if value.entries is not None or (value.length.type.exact or math.inf) <= MAX_UNROLLED_COPIES:
        for index in range(value.fixed_length):
            write_item(literal(index))
    else:
        b.loop(value.length, write_item)
