"""The methods of the memory, lists, deques and arrays, and assignment to their items."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from reflectrl.programs.ir import Expr, Kind, Load, Op, Origin
from reflectrl.programs.lowering.arrays import elementwise, offset, position, sliced, subscript
from reflectrl.programs.lowering.builder import Builder
from reflectrl.programs.lowering.functions import FUNCTIONS, Function, copied
from reflectrl.programs.lowering.operators import contains, key_of
from reflectrl.programs.lowering.places import (
    Place,
    Table,
    after_change,
    changeable,
    conditional,
    extend_by,
    freeze,
    is_bound,
    kept,
    read,
    rewrite,
    rows_of,
    store,
    store_all,
    unbind,
    width_of,
    write,
)
from reflectrl.programs.lowering.scalars import (
    ONE,
    ZERO,
    Unsupported,
    add,
    compare,
    convert,
    literal,
    multiply,
    negate,
    subtract,
    with_origin,
)
from reflectrl.programs.lowering.values import (
    Maybe,
    Sort,
    Value,
    Vector,
    as_array,
    backwards,
    choose,
    describe,
    first_items,
    flattened,
    items_from,
    joined,
    last_items,
    listed,
    number,
    optional,
    transformed,
    vector,
    whole,
)

ARRAY_METHODS = {
    "all", "any", "argmax", "argmin", "astype", "clip", "copy", "cumsum", "dot", "flatten", "max", "mean", "min",
    "prod", "ravel", "reshape", "round", "std", "sum", "transpose", "var",
}  # fmt: skip
NO_DEFAULT = object()


def method(owner: Value, name: str) -> Function:
    """A function of the builder, the owner and the arguments."""
    sort = owner.sort if isinstance(owner, Vector) else None
    is_numpy = sort is Sort.ARRAY or (isinstance(owner, Expr) and owner.type.origin == Origin.NUMPY)
    if is_numpy and name in ARRAY_METHODS:
        return FUNCTIONS[f"numpy.{name}"]
    methods = _OF_ARRAYS if is_numpy else _OF_SORT.get(sort) if sort else _OF_TYPE.get(type(owner))
    if name not in (methods or {}):
        raise Unsupported(f"`.{name}` is not available for {describe(owner)}")
    return (methods or {})[name]


# Dicts


def _get(b: Builder, table: Table, key: Value, default: Value = None) -> Value:
    place = table.place.part(key_of(b, key))
    value = conditional(b, is_bound(b, place), partial(read, b, place), lambda: default)
    inner = optional(value).value
    if isinstance(inner, Vector) and place in inner.shared:  # a change that reaches an absent key does no harm
        inner = replace(inner, same=inner.same | {place})
        return Maybe(value.present, inner) if isinstance(value, Maybe) else inner
    match value:
        case Op("choose", (_, Load(place.number) as held, other)) if other.type.exact == 0:  # as an absent key holds
            b.state.types[place.number] = value.type
            return replace(held, type=value.type)
    return value


def _setdefault(b: Builder, table: Table, key: Value, default: Value = None) -> Value:
    place = table.place.part(key_of(b, key))
    b.branch(negate(is_bound(b, place)), lambda: store(b, place, default))
    return read(b, place)


def _pop_key(b: Builder, table: Table, key: Value, default: Value = NO_DEFAULT) -> Value:
    place = table.place.part(key_of(b, key))
    value = kept(b, read(b, place) if default is NO_DEFAULT else _get(b, table, key, default))
    _remove(b, place)
    return value


def _remove(b: Builder, place: Place) -> None:
    if any(isinstance(key, str) for key in place.parts):
        raise Unsupported("a dict in the memory cannot be removed; change its entries instead")
    unbind(b, place)


def _update(b: Builder, table: Table, entries: Value = None, /, **named: Value) -> None:
    if not isinstance(entries, dict | None):
        raise Unsupported("update() takes a dict or keywords here")
    entries = (entries or {}) | named
    store_all(b, [partial(store, b, table.place.part(key)) for key in entries], [*entries.values()])


def _clear_keys(b: Builder, table: Table) -> None:
    for place in table.place.parts.values():
        _remove(b, place)


def look_up(b: Builder, entries: dict[Value, Value], key: Value, default: Value = NO_DEFAULT) -> Value:
    """In a dict that never changes, by a key that may."""
    key, choices = b.once(key), list(entries.items())
    if default is NO_DEFAULT:
        b.check(contains(b, entries, key))
        default = choices.pop()[1]
    for name, value in choices:
        found = contains(b, {name: value}, key)
        default = value if found.type.exact else default if found.type.exact == 0 else choose(found, value, default)
    return default


# Lists


def _append(b: Builder, items: Vector, entry: Value) -> None:
    if items.limit is None:
        extend_by(b, changeable(b, items), entry)
    else:
        _extend(b, items, listed(Sort.LIST, [entry]))
    freeze(b, entry)


def _extend(b: Builder, items: Vector, more: Value) -> None:
    longer = joined(items.sort, items, vector(more))
    rewrite(b, changeable(b, items), longer if items.limit is None else last_items(longer, literal(items.limit)))


def _insert(b: Builder, items: Vector, index: Value, entry: Value) -> None:
    before = b.once(offset(items, whole(index)))
    start = joined(items.sort, first_items(items, before), listed(items.sort, [entry]))
    longer = replace(joined(items.sort, start, items_from(items, before)), length=add(items.length, ONE))
    rewrite(b, changeable(b, items), longer if items.limit is None else first_items(longer, literal(items.limit)))
    freeze(b, entry)


def pop(b: Builder, items: Vector, index: Value = literal(-1)) -> Value:  # noqa: B008 (a literal never changes)
    place, at = changeable(b, items), b.copy(position(b, items, index), "index")
    b.check(compare("gt", items.length, ZERO))
    items, entry = read(b, place), kept(b, items.item(at), "popped")

    def item(index: Expr) -> Value:
        return items.item(add(index, convert(compare("ge", index, at), Kind.INT)))

    rewrite(b, place, Vector(items.sort, subtract(items.length, ONE), item))
    return entry


def set_item(b: Builder, items: Vector, indices: Sequence[Value], value: Value) -> None:
    """`items[i] = value`, or `items[i][j] = value` for an array."""
    place, index = changeable(b, items), indices[-1]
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
        write(b, place.items, b.copy(start) if rows else start, kept(b, value) if rows else value)
        freeze(b, value)
    return after_change(b, place)


def _set_in_array(b: Builder, place: Place, target: Value, value: Value) -> None:
    """`target` is what the same subscript reads, and so tells where each number goes."""

    def put(held: Value, new: Value) -> None:
        if not isinstance(held, Load) or held.variable is not place.items:
            raise Unsupported("an array can be assigned to by numbers and slices")
        if number(new).type.kind > held.type.kind:
            raise Unsupported("this array of whole numbers would drop the fraction; make it of floats")
        b.assign(place.items, as_array(new, held.type.kind), held.index)

    if not isinstance(target, Vector):
        return put(target, value)
    spread = flattened(elementwise(b, lambda _, new: new, target, value))
    slots, numbers = flattened(target), kept(b, spread, "values")
    b.check(compare("eq", slots.length, numbers.length))
    return b.loop(slots.length, lambda index: put(slots.item(index), numbers.item(index)))


def assign_all(b: Builder, items: Vector, new: Value) -> None:
    """What `+=` does to an array."""
    if flattened(new).any_item().type.kind > flattened(items).any_item().type.kind:
        b.fail()
    b.check(compare("eq", items.length, new.length))
    b.check(literal(rows_of(items.any_item()) == rows_of(new.any_item())))
    rewrite(b, changeable(b, items), new)


def disown(b: Builder, items: Vector) -> None:
    """Spoil every other name of a list."""
    place = changeable(b, items)
    b.state.same = frozenset(pair for pair in b.state.same if place not in pair)
    after_change(b, place)


def _to_python(b: Builder, value: Value) -> Value:
    if isinstance(value, Vector):
        return transformed(Sort.LIST, value, partial(_to_python, b))
    return with_origin(value, Origin.PYTHON)


def _only_item(b: Builder, value: Value) -> Value:
    b.check(compare("eq", flattened(value).length, ONE))
    return _to_python(b, flattened(value).item(ZERO))


_OF_TUPLES: dict[str, Function] = {
    "count": lambda b, items, wanted: b.helper("count", items, wanted),
    "index": lambda b, items, wanted: b.helper("index", items, wanted),
}
_OF_BOTH: dict[str, Function] = _OF_TUPLES | {
    "append": _append,
    "clear": lambda b, items: rewrite(b, changeable(b, items), listed(items.sort, [])),
    "copy": lambda b, items: replace(copied(items, items.sort), limit=items.limit),
    "extend": _extend,
    "reverse": lambda b, items: rewrite(b, changeable(b, items), backwards(items)),
}
_OF_LISTS: dict[str, Function] = {
    "insert": _insert,
    "pop": pop,
    "sort": lambda b, items: rewrite(b, changeable(b, items), FUNCTIONS["sorted"](b, items)),
}
_OF_DEQUES: dict[str, Function] = {
    "appendleft": lambda b, items, entry: _insert(b, items, ZERO, entry),
    "pop": lambda b, items: pop(b, items),
    "popleft": lambda b, items: pop(b, items, ZERO),
}
_OF_ARRAYS: dict[str, Function] = {
    "fill": lambda b, items, value: set_item(b, vector(items), [slice(None)], number(value)),
    "item": _only_item,
    "tolist": _to_python,
}
_OF_SORT: dict[Sort, dict[str, Function]] = {
    Sort.LIST: _OF_BOTH | _OF_LISTS,
    Sort.DEQUE: _OF_BOTH | _OF_DEQUES,
    Sort.TUPLE: _OF_TUPLES,
}
_OF_TYPE: dict[type, dict[str, Function]] = {
    Table: {"get": _get, "setdefault": _setdefault, "pop": _pop_key, "update": _update, "clear": _clear_keys},
    dict: {
        "get": lambda b, entries, key, default=None: look_up(b, entries, key, default),
        "keys": lambda b, entries: listed(Sort.ITERATOR, [*map(b.value_of, entries)]),
        "values": lambda b, entries: listed(Sort.ITERATOR, [*entries.values()]),
        "items": lambda b, entries: listed(
            Sort.ITERATOR, [listed(Sort.TUPLE, [b.value_of(key), value]) for key, value in entries.items()]
        ),
    },
}
