"""Lowering the methods of the memory, dicts, lists, deques and arrays."""

from dataclasses import replace
from functools import partial

from reflectrl.compiler.ir import Expr, Kind, Load, Op, Origin
from reflectrl.compiler.lowering.arrays import offset, position
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.functions import FUNCTIONS, NO_DEFAULT, Function, copied
from reflectrl.compiler.lowering.lists import append_item, mutable_place, rewrite, set_item
from reflectrl.compiler.lowering.operators import contains, key_of, on_numbers
from reflectrl.compiler.lowering.places import conditional, freeze, is_bound, read, snapshot, store, store_all, unbind
from reflectrl.compiler.lowering.scalars import (
    ONE,
    ZERO,
    Unsupported,
    add,
    arithmetic,
    compare,
    convert,
    literal,
    negate,
    subtract,
    with_origin,
)
from reflectrl.compiler.lowering.storage import Place, Table
from reflectrl.compiler.lowering.values import (
    Maybe,
    Named,
    Sort,
    Value,
    Vector,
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
    "prod", "ravel", "reshape", "round", "squeeze", "std", "sum", "transpose", "var",
}  # fmt: skip
LIBRARY_METHODS = {"argsort", "nonzero", "trace"}


def method(owner: Value, name: str) -> Function:
    """Return the function that lowers `owner.name(...)`. It takes the builder, the owner and the arguments."""
    sort = owner.sort if isinstance(owner, Vector) else None
    is_numpy = sort is Sort.ARRAY or (isinstance(owner, Expr) and owner.type.origin == Origin.NUMPY)
    if is_numpy and name in ARRAY_METHODS:
        return FUNCTIONS[f"numpy.{name}"]
    if is_numpy and name in LIBRARY_METHODS:
        return lambda b, *arguments, **keywords: b.call(Named(f"numpy.{name}"), arguments, keywords)
    methods = _OF_ARRAYS if is_numpy else _OF_SORT.get(sort) if sort else _OF_TYPE.get(type(owner))
    if name not in (methods or {}):
        raise Unsupported(f"`.{name}` is not available for {describe(owner)}")
    return (methods or {})[name]


# Dicts


def _get(b: Builder, table: Table, key: Value, default: Value = None) -> Value:
    place = table.place.part(key_of(b, key))
    value = conditional(b, is_bound(b, place), partial(read, b, place), lambda: default)
    inner = optional(value).value
    if isinstance(inner, Vector) and place in inner.may_alias:  # changing an absent key's storage is harmless
        inner = replace(inner, must_alias=inner.must_alias | {place})
        return Maybe(value.present, inner) if isinstance(value, Maybe) else inner
    match value:
        # An absent key holds 0 already.
        case Op("choose", (_, Load(place.number) as held, other)) if other.type.exact == 0:
            b.state.types[place.number] = value.type
            return replace(held, type=value.type)
    return value


def _setdefault(b: Builder, table: Table, key: Value, default: Value = None) -> Value:
    place = table.place.part(key_of(b, key))
    b.branch(negate(is_bound(b, place)), lambda: store(b, place, default))
    return read(b, place)


def _pop_key(b: Builder, table: Table, key: Value, default: Value = NO_DEFAULT) -> Value:
    place = table.place.part(key_of(b, key))
    value = snapshot(b, read(b, place) if default is NO_DEFAULT else _get(b, table, key, default))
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
    """Return an entry of a dict whose keys are fixed, by a key that may be known only at run time."""
    key, choices = b.once(key), list(entries.items())
    if default is NO_DEFAULT:
        b.check(contains(b, entries, key), KeyError)
        default = choices.pop()[1]
    for name, value in choices:
        found = contains(b, {name: value}, key)
        default = value if found.type.exact else default if found.type.exact == 0 else choose(found, value, default)
    return default


# Lists


def _append(b: Builder, items: Vector, entry: Value) -> None:
    if items.limit is None:
        append_item(b, mutable_place(b, items), entry)
    else:
        _extend(b, items, listed(Sort.LIST, [entry]))
    freeze(b, entry)


def _extend(b: Builder, items: Vector, more: Value) -> None:
    longer = joined(items.sort, items, vector(more))
    rewrite(b, mutable_place(b, items), longer if items.limit is None else last_items(longer, literal(items.limit)))


def _insert(b: Builder, items: Vector, index: Value, entry: Value) -> None:
    before = b.once(offset(items, whole(index)))
    start = joined(items.sort, first_items(items, before), listed(items.sort, [entry]))
    longer = replace(joined(items.sort, start, items_from(items, before)), length=add(items.length, ONE))
    rewrite(b, mutable_place(b, items), longer if items.limit is None else first_items(longer, literal(items.limit)))
    freeze(b, entry)


def pop(b: Builder, items: Vector, index: Value = literal(-1)) -> Value:  # noqa: B008 (a literal never changes)
    """Lower `items.pop(index)`."""
    place, at = mutable_place(b, items), b.copy(position(b, items, index), "index")
    b.check(compare("gt", items.length, ZERO), IndexError)
    items, entry = read(b, place), snapshot(b, items.item(at), "popped")

    def item(index: Expr) -> Value:
        return items.item(add(index, convert(compare("ge", index, at), Kind.INT)))

    rewrite(b, place, Vector(items.sort, subtract(items.length, ONE), item))
    return entry


def _rotate(b: Builder, items: Vector, steps: Value = ONE) -> None:
    last = b.once(on_numbers(b, "mod", whole(steps), arithmetic("max", items.length, ONE)))
    turned = joined(items.sort, last_items(items, last), items)
    rewrite(b, mutable_place(b, items), replace(turned, length=items.length, entries=None))


def _remove_item(b: Builder, items: Vector, wanted: Value) -> None:
    pop(b, items, b.helper("index", items, wanted))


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
    "clear": lambda b, items: rewrite(b, mutable_place(b, items), listed(items.sort, [])),
    "copy": lambda b, items: replace(copied(items, items.sort), limit=items.limit),
    "extend": _extend,
    "remove": _remove_item,
    "reverse": lambda b, items: rewrite(b, mutable_place(b, items), backwards(items)),
}
_OF_LISTS: dict[str, Function] = {
    "insert": _insert,
    "pop": pop,
    "sort": lambda b, items: rewrite(b, mutable_place(b, items), FUNCTIONS["sorted"](b, items)),
}
_OF_DEQUES: dict[str, Function] = {
    "appendleft": lambda b, items, entry: _insert(b, items, ZERO, entry),
    "pop": lambda b, items: pop(b, items),
    "popleft": lambda b, items: pop(b, items, ZERO),
    "rotate": _rotate,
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
    Sort.HISTORY: {"append": _append, "extend": _extend},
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
