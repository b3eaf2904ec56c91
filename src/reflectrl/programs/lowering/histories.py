"""A list in the memory that only ever grows, as models like to write a delay line.

It fits a fixed size if the program reads only its last few items. Each step then ends by dropping the others, and
its sort, HISTORY, keeps every other use of it out.
"""

from dataclasses import replace

from reflectrl.programs.ir import Expr
from reflectrl.programs.lowering.arrays import subscript
from reflectrl.programs.lowering.builder import Builder
from reflectrl.programs.lowering.contents import Items, Place
from reflectrl.programs.lowering.places import fill, held, is_bound
from reflectrl.programs.lowering.scalars import Unsupported, both, literal, negate
from reflectrl.programs.lowering.storage import MAX_ITEMS
from reflectrl.programs.lowering.values import UNBOUNDED, HistoryLength, Sort, Value, Vector, last_items, whole


def look_back(b: Builder, history: Vector, index: Value) -> Value:
    ends = [index.start, *filter(None, [index.stop])] if isinstance(index, slice) else [index]
    if ends[0] is None or any(whole(end).type.high >= 0 for end in ends):
        raise Unsupported(UNBOUNDED)
    _reach(b, -min(end.type.low for end in ends))
    return subscript(b, replace(history, sort=Sort.LIST), index)


def with_lengths(b: Builder, operands: list[Value]) -> list[Value]:
    """The operands of a comparison or of `min`, in which a history's kept length does as well as its true one."""
    others = [each for each in operands if not isinstance(each, HistoryLength)]
    if len(others) == len(operands):
        return operands
    if not others or not isinstance(others[0], Expr):
        raise Unsupported(UNBOUNDED)
    _reach(b, others[0].type.high + 1)
    return [each.kept if isinstance(each, HistoryLength) else each for each in operands]


def shorten(b: Builder, place: Place) -> None:
    content = b.state.contents.get(place)
    if not isinstance(content, Items) or content.sort not in (Sort.LIST, Sort.HISTORY):
        return

    def keep_the_last() -> None:
        last = last_items(held(b, place), literal(b.history_depth))
        b.state.contents[place] = fill(b, place, replace(last, sort=Sort.HISTORY, frozen=content.frozen))

    def forget_the_length() -> None:
        b.state.types.pop(place.length, None)
        b.state.contents.pop(place)

    b.note_bound(literal(b.history_depth))
    is_there = both(is_bound(b, place), negate(b.load(place.is_none)))
    b.branch(is_there, keep_the_last, forget_the_length)


def _reach(b: Builder, depth: float) -> None:
    if depth > MAX_ITEMS:
        raise Unsupported(UNBOUNDED)
    b.history_depth = max(b.history_depth, int(depth))
