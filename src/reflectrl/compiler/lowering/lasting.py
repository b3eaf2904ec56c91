"""Keeping the variables that a step changes outside `memory`: globals, and those of a function made at the top level.

In Python they last for an episode, as the memory does. So each moves to a place of the memory's kind, and gets what the
top level left in it at the first step.
"""

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial

from reflectrl.compiler.ir import Home
from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.places import is_bound, store
from reflectrl.compiler.lowering.scalars import Unsupported, negate
from reflectrl.compiler.lowering.scopes import Scope, assigned_names, makes_functions, names_in
from reflectrl.compiler.lowering.storage import Place
from reflectrl.compiler.lowering.values import NewDict, Value, Vector, listed

CHANGING_METHODS = {
    "append", "appendleft", "clear", "extend", "fill", "insert", "pop", "popleft", "remove", "reverse", "rotate",
    "setdefault", "sort", "update",
}  # fmt: skip


@dataclass
class Lasting:
    """The variables that last from step to step. Those that are `aliased` may share a list with another name."""

    names: Collection[str] = ()
    aliased: Collection[str] = ()

    def __post_init__(self) -> None:
        self.root, self._first_values = Place("", Home.MEMORY), dict[Place, Value]()

    def move(self, b: Builder, scopes: Iterable[Scope]) -> None:
        """Give the variables of these scopes their new places, once the top level has run."""
        for number, scope in enumerate(scopes):
            for name in sorted(scope.places.keys() & self.names):
                place = self.root.parts[number, name] = Place(
                    name if scope.outer is None else f"own_{name}", Home.MEMORY
                )
                if name in scope.direct or is_bound(b, scope.places[name]).type.exact != 0:
                    self._first_values[place] = _own_copy(scope.look_up(b, name), name, name in self.aliased)
                scope.places[name] = place
                scope.direct.pop(name, None)

    def begin_step(self, b: Builder) -> None:
        """Emit what gives each variable its first value."""
        for place, value in self._first_values.items():
            b.branch(negate(is_bound(b, place)), partial(store, b, place, value))


def _own_copy(value: Value, name: str, is_aliased: bool) -> Value:
    """Return a value that may be changed in place, unless another name would have to see that."""
    again = partial(_own_copy, name=name, is_aliased=is_aliased)
    if isinstance(value, dict):
        if is_aliased:
            raise Unsupported(f"`{name}` shares its entries with another name; give each its own")
        return NewDict({key: again(entry) for key, entry in value.items()})
    if not isinstance(value, Vector):
        return value
    items = listed(value.sort, [*map(again, value.entries)]) if value.entries else value
    return Vector(value.sort, value.length, items.item, items.entries, value.limit, frozen=is_aliased)


def plainly_aliased(tree: ast.Module) -> set[str]:
    """Return the names whose values are also a parameter's default, or another name's as in `a = b = []`."""
    given = [node for node in ast.walk(tree) if isinstance(node, ast.arguments)]
    defaults = [value for each in given for value in (*each.defaults, *each.kw_defaults) if value]
    chains = [each.targets for each in tree.body if isinstance(each, ast.Assign) and len(each.targets) > 1]
    return names_in(*defaults, *(target for targets in chains for target in targets))


def changed_in_place(tree: ast.Module) -> set[str]:
    """Return the lasting names whose lists, arrays or dicts a function may change. It may include a few more."""
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    nodes, changed = [node for each in functions.values() for node in ast.walk(each)], set[str]()
    while True:
        known = len(changed)
        for node in nodes:
            match node:
                case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                    changed |= _holders(owner)
                case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in CHANGING_METHODS:
                    changed |= _holders(owner)
                case ast.Call(func=ast.Name(id=name), args=values, keywords=named) if name in functions:
                    parameters = [each.arg for each in functions[name].args.args]
                    pairs = [*zip(parameters, values, strict=False), *((each.arg, each.value) for each in named)]
                    changed.update(*(_holders(value) for parameter, value in pairs if parameter in changed))
                case ast.Assign(targets=[target], value=value) | ast.For(target=target, iter=value):
                    changed |= _holders(value) if changed & assigned_names(target).keys() else set()
        if len(changed) == known:
            makers = [each for each in tree.body if isinstance(each, ast.FunctionDef) and makes_functions(*each.body)]
            own = [name for each in makers if each.name != "act" for name in names_in(each)]
            return changed & {*assigned_names(*tree.body), *own} - {"memory"}


def _holders(node: ast.expr) -> set[str]:
    """Return the names that may hold the object which an expression gives, or a container of it."""
    match node:
        case ast.Name(id=name):
            return {name}
        case ast.Subscript(value=owner) | ast.Call(func=ast.Attribute(value=owner, attr="get" | "setdefault")):
            return _holders(owner)
        case ast.Tuple(elts=entries) | ast.Call(func=ast.Name(id="zip" | "enumerate"), args=entries):
            return set().union(*map(_holders, entries))
    return set()
