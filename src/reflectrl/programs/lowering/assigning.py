"""Python's assignments: to names, keys and items, by unpacking, and in place."""

import ast
from functools import partial

from reflectrl.programs.ir import Expr, Origin
from reflectrl.programs.lowering import methods, operators
from reflectrl.programs.lowering.arrays import sliced
from reflectrl.programs.lowering.changes import assign_all, disown, set_item
from reflectrl.programs.lowering.contents import Table
from reflectrl.programs.lowering.expressions import OPERATORS, Expressions
from reflectrl.programs.lowering.functions import FUNCTIONS, items_of
from reflectrl.programs.lowering.operators import key_of
from reflectrl.programs.lowering.places import protected, store, store_all
from reflectrl.programs.lowering.scalars import Unsupported, compare, literal, subtract
from reflectrl.programs.lowering.scopes import lazy_parts
from reflectrl.programs.lowering.values import Sort, Value, Vector, vector


class Assignments(Expressions):
    def name(self, name: str, value: Value) -> None:
        store(self, self.scope.places[name], value)

    def bind(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                self.name(name, value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                items = items_of(self, self.definite(value))
                parts = self._shares(targets, items)
                inner = [each.value if isinstance(each, ast.Starred) else each for each in targets]
                store_all(self, [partial(self.bind, each) for each in inner], parts)
            case ast.Subscript():
                mark = len(self.statements)
                owner, indices = self._subscripts(target)
                [value] = protected(self, [value], mark)
                self._set(owner, indices, value)

    def _shares(self, targets: list[ast.expr], items: Vector) -> list[Value]:
        """What each target of an unpacking gets."""
        star = next((place for place, each in enumerate(targets) if isinstance(each, ast.Starred)), len(targets))
        after = max(len(targets) - star - 1, 0)
        self.check(compare("eq" if star == len(targets) else "ge", items.length, literal(star + after)))
        parts = [items.item(literal(index)) for index in range(star)]
        if star < len(targets):
            parts.append(
                sliced(self, FUNCTIONS["list"](self, items), slice(literal(star), literal(-after) if after else None))
            )
        return parts + [items.item(subtract(items.length, literal(back))) for back in range(after, 0, -1)]

    def _subscripts(self, target: ast.Subscript) -> tuple[Value, list[Value]]:
        """The dict or the named list that `target` is an item of, and the indices that lead there."""
        if not isinstance(target.value, ast.Subscript):
            owner, index = self.operands([target.value, target.slice])
            return owner, [index]
        owner, indices = self._subscripts(target.value)
        if isinstance(owner, Table):
            owner, indices = self.definite(self.item(owner, indices[0])), []
        mark, index = len(self.statements), self.operand(target.slice)
        owner, *indices = protected(self, [owner, *indices], mark)
        return owner, [*indices, index]

    def _set(self, owner: Value, indices: list[Value], value: Value) -> None:
        if isinstance(owner, Table):
            store(self, owner.place.part(key_of(self, indices[0])), value)
        else:
            set_item(self, vector(owner), indices, self.definite(value))

    def update(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):
            owner, indices = self._subscripts(node.target)
            old = owner
            for index in indices:
                old = self.definite(self.item(old, index))
        else:
            owner, indices, old = None, [], self.operand(ast.Name(getattr(node.target, "id", "")))
        mark, change = len(self.statements), self.operand(node.value)
        old, *indices = protected(self, [old, *indices], mark)
        sort = (
            old.sort
            if isinstance(old, Vector) and not (isinstance(owner, Vector) and owner.sort is Sort.ARRAY)
            else None
        )
        if sort in (Sort.LIST, Sort.DEQUE, Sort.HISTORY) and isinstance(node.op, ast.Add):
            self.require_apart(node.target, lazy_parts(node.value))
            return methods.method(old, "extend")(self, old, change)
        if self.has_scalar_array and not indices and isinstance(old, Expr) and Origin.NUMPY in old.type.origin:
            raise Unsupported("this may change an array of no dimensions in place; write it as x = x + y")
        new = operators.binary(self, OPERATORS[type(node.op)], old, change)
        if sort is Sort.ARRAY:
            return assign_all(self, old, new)
        if sort not in (None, Sort.TUPLE):  # in place or not, depending on the case: no other name may notice
            disown(self, old)
        return self._set(owner, indices, new) if indices else self.bind(node.target, new)

    def delete(self, owner: Value, index: Value) -> None:
        if isinstance(index, slice):
            self._set(owner, [index], FUNCTIONS["list"](self))
        else:
            methods.method(owner, "pop" if getattr(owner, "sort", None) is not Sort.DEQUE else "del")(
                self, owner, index
            )
