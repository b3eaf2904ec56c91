"""The abstract state: what is known at one point of a program, whichever path led there."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from reflectrl.compiler.ir import Expr, Home, Kind, Load, Op, Type, Variable
from reflectrl.compiler.lowering.scalars import COMPARISONS

MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
SLACK = 3  # a list that outgrows every bound in the program by more entries than this is taken to grow for ever


class Content(Protocol):
    """What `State` needs of `storage.Content`: that two can be merged."""

    def __or__(self, other: Any) -> "Content": ...


class Unreachable(Exception):
    """No path goes on from here."""


@dataclass
class State:
    """The type of each variable, the content of each place, and which places alias each other.

    Whatever has no entry has not been assigned on any path.
    """

    types: dict[Variable, Type] = field(default_factory=dict)  # the type of each variable, or of an array's entries
    contents: dict[Any, Content] = field(default_factory=dict)
    must_alias: frozenset[frozenset[Any]] = frozenset()  # pairs of places that surely hold the same list
    may_alias: frozenset[frozenset[Any]] = frozenset()  # pairs of places that may hold the same list, or parts of it

    def copy(self) -> "State":
        return replace(self, types=dict(self.types), contents=dict(self.contents))

    def __or__(self, other: "State") -> "State":
        """Return the state where two paths meet."""
        types, contents = _merged(self.types, other.types), _merged(self.contents, other.contents)
        return State(types, contents, self.must_alias & other.must_alias, self.may_alias | other.may_alias)

    def covers(self, wider: "State") -> bool:
        """Return whether `wider` differs only in variables and places that this state does not know."""
        new_pairs = wider.may_alias - self.may_alias
        return (
            self.types.items() <= wider.types.items()
            and all(wider.contents[place] == content for place, content in self.contents.items())
            and self.must_alias == wider.must_alias
            and not any(pair <= self.contents.keys() for pair in new_pairs)
        )

    def widened(self, wider: "State", lengths: Collection[Variable], thresholds: Collection[float]) -> "State":
        """Return `wider` with each growing range pushed to its next threshold, so that a fixed point comes soon."""
        result = wider.copy()
        for variable, old in self.types.items():
            new = wider.types[variable]
            if new.kind != Kind.INT or new == old:
                continue
            low, high = (new.low if new.low == old.low else -math.inf), (new.high if new.high == old.high else math.inf)
            if variable in lengths:
                beyond = new.high if new.high <= max(thresholds, default=0) + SLACK else math.inf
                stop = min((each for each in thresholds if each >= new.high), default=beyond)
                low, high = max(low, 0), min(high, stop)
            result.types[variable] = replace(new, low=0 if low < 0 <= new.low else low, high=high)
        return result

    def remembered(self) -> "State":
        """Return the part that describes the memory, which outlives a step."""
        contents = {place: content for place, content in self.contents.items() if place.home is Home.MEMORY}
        types = {variable: known for variable, known in self.types.items() if variable.home is Home.MEMORY}
        must_alias, may_alias = (
            frozenset(filter(set(contents).issuperset, pairs)) for pairs in (self.must_alias, self.may_alias)
        )
        return State(types, contents, must_alias, may_alias)

    def assume(self, test: Expr, holds: bool) -> None:
        """Narrow the ranges by the outcome of a test."""
        if test.type.exact == (not holds):
            raise Unreachable
        match test:
            case Load():
                self._narrow(test, "eq", Type(Kind.INT, holds, holds))
            case Op("not", (inner,)):
                self.assume(inner, not holds)
            case Op("and" | "or" as name, parts) if holds == (name == "and"):
                for part in parts:
                    self.assume(part, holds)
            case Op(name, (left, right)) if name in COMPARISONS and left.type.kind != Kind.REAL:
                relation = name if holds else COMPARISONS[name]
                self._narrow(left, relation, right.type)
                self._narrow(right, MIRRORED[relation], left.type)

    def _narrow(self, value: Expr, relation: str, other: Type) -> None:
        if not isinstance(value, Load) or value.index or value.variable not in self.types:
            return
        known = self.types[value.variable]
        low, high = known.low, known.high
        if relation in ("lt", "le", "eq"):
            high = min(high, other.high - (relation == "lt"))
        if relation in ("gt", "ge", "eq"):
            low = max(low, other.low + (relation == "gt"))
        if relation == "ne":
            low, high = low + (low == other.exact), high - (high == other.exact)
        if low > high:
            raise Unreachable
        self.types[value.variable] = replace(known, low=low, high=high)
        for lengths in ({place.length for place in pair} for pair in self.must_alias):
            if value.variable in lengths:  # the length of one list that has two names
                self.types |= dict.fromkeys(lengths, self.types[value.variable])


def _merged(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
    differing = {key: first[key] | value for key, value in second.items() if first.get(key, value) is not value}
    return first | second | differing
