"""A place is a name or a memory key. Its content says, at each point of the program, what shape of value it holds."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from reflectrl.compiler.ir import Home, Variable
from reflectrl.compiler.lowering.values import Sort, common_sort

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
