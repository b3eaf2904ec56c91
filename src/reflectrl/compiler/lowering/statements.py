"""Lowering Python's statements: assignments, branches, loops, and calls, which are inlined."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reflectrl.compiler.ir import Expr, Home, Jump, Load, Origin, Return, Variable, assignments, variables_of, walk
from reflectrl.compiler.lowering import methods, operators
from reflectrl.compiler.lowering.arrays import sliced
from reflectrl.compiler.lowering.exceptions import Exceptions
from reflectrl.compiler.lowering.expressions import LAZY_ITERATOR, LIBRARY, OPERATORS, has_effects
from reflectrl.compiler.lowering.functions import CONSTANTS, FUNCTIONS, items_of
from reflectrl.compiler.lowering.lists import assign_all, invalidate_aliases, set_item
from reflectrl.compiler.lowering.operators import key_of
from reflectrl.compiler.lowering.places import is_bound, protected, snapshot, store, store_all, unbind, value_in
from reflectrl.compiler.lowering.scalars import FALSE, TRUE, Unsupported, compare, literal, negate, subtract
from reflectrl.compiler.lowering.scopes import (
    Closure,
    Scope,
    always_returns,
    assigned_names,
    declarations,
    has_return,
    lazy_parts,
    makes_functions,
    names_in,
    own_nodes,
)
from reflectrl.compiler.lowering.storage import Place, Table
from reflectrl.compiler.lowering.values import ANY_INDEX, Named, Sort, Value, Vector, listed, loads_in, vector
from reflectrl.programs.runtime.guards import MAX_TICKS

MAX_CALL_DEPTH = 20
# The passes that a `while` must have room for, and the passes that it is assumed to make when the loops inside it are
# sized.
WHILE_PASSES = 100, 1000


class Assignments(Exceptions):
    """A builder that can also lower assignments: to names, keys and items, by unpacking, and in place."""

    own_dicts: set[str]  # the names of dicts that nothing else can refer to

    def name(self, name: str, value: Value) -> None:
        """Assign a value to a name of the current scope."""
        store(self, self.scope.place_of(name), value)

    def bind(self, target: ast.expr, value: Value) -> None:
        """Assign a value to any target of `=` or `for`."""
        match target:
            case ast.Name(id=name):
                self.name(name, value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                items = items_of(self, self.definite(value, TypeError))
                parts = self._unpacked_parts(targets, items)
                inner = [each.value if isinstance(each, ast.Starred) else each for each in targets]
                store_all(self, [partial(self.bind, each) for each in inner], parts)
            case ast.Subscript():
                mark = len(self.statements)
                owner, indices = self._subscripts(target)
                [value] = protected(self, [value], mark)
                self._set(target, owner, indices, value)

    def _unpacked_parts(self, targets: list[ast.expr], items: Vector) -> list[Value]:
        """Return the value that each target of an unpacking gets."""
        star = next((place for place, each in enumerate(targets) if isinstance(each, ast.Starred)), len(targets))
        after = max(len(targets) - star - 1, 0)
        self.check(compare("eq" if star == len(targets) else "ge", items.length, literal(star + after)), ValueError)
        parts = [items.item(literal(index)) for index in range(star)]
        if star < len(targets):
            parts.append(
                sliced(self, FUNCTIONS["list"](self, items), slice(literal(star), literal(-after) if after else None))
            )
        return parts + [items.item(subtract(items.length, literal(back))) for back in range(after, 0, -1)]

    def _subscripts(self, target: ast.Subscript) -> tuple[Value, list[Value]]:
        """Return the dict or the named list that `target` is an item of, and the indices that lead there."""
        if not isinstance(target.value, ast.Subscript):
            owner, index = self.operands([target.value, target.slice])
            return owner, [index]
        owner, indices = self._subscripts(target.value)
        if isinstance(owner, Table):
            owner, indices = self.definite(self.item(owner, indices[0])), []
        mark, index = len(self.statements), self.operand(target.slice)
        owner, *indices = protected(self, [owner, *indices], mark)
        return owner, [*indices, index]

    def _set(self, target: Any, owner: Value, indices: list[Value], value: Value) -> None:
        if isinstance(owner, Table):
            store(self, owner.place.part(key_of(self, indices[0])), value)
        elif isinstance(owner, dict):
            if (name := getattr(target.value, "id", "")) not in self.own_dicts or name not in self.scope.places:
                raise Unsupported("a dict that is passed on can be changed only if it is in the memory, or a global")
            self.name(name, owner | {key_of(self, indices[0]): value})
        else:
            set_item(self, vector(owner), indices, self.definite(value))

    def update(self, node: ast.AugAssign) -> None:
        """Lower an augmented assignment such as `+=`, which changes a list or an array in place."""
        if isinstance(node.target, ast.Subscript):
            owner, indices = self._subscripts(node.target)
            old = owner
            for index in indices:
                old = self.definite(self.item(old, index), TypeError)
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
            self.require_no_self_reference(node.target, lazy_parts(node.value))
            return methods.method(old, "extend")(self, old, change)
        if self.has_scalar_array and not indices and isinstance(old, Expr) and Origin.NUMPY in old.type.origin:
            raise Unsupported("this may change an array of no dimensions in place; write it as x = x + y")
        new = operators.binary(self, OPERATORS[type(node.op)], old, change)
        if sort is Sort.ARRAY:
            return assign_all(self, old, new)
        # This may or may not change the value in place, so its aliases become unusable.
        if sort not in (None, Sort.TUPLE):
            invalidate_aliases(self, old)
        return self._set(node.target, owner, indices, new) if indices else self.bind(node.target, new)

    def delete(self, target: ast.expr) -> None:
        """Lower `del` of one target."""
        match target:
            case ast.Name(id=name) if name in self.scope.places and self.scope.outer:
                self.check(is_bound(self, self.scope.places[name]), NameError)
                unbind(self, self.scope.places[name])
            case ast.Subscript():
                owner, index = self.operands([target.value, target.slice])
                if isinstance(index, slice):
                    self._set(target, owner, [index], FUNCTIONS["list"](self))
                else:
                    is_deque = getattr(owner, "sort", None) is Sort.DEQUE
                    (methods.pop if is_deque else methods.method(owner, "pop"))(self, owner, index)
            case _:
                raise Unsupported("`del` takes a function's own names, and entries; assign None instead")


@dataclass
class Call:
    """The bookkeeping of one call of a program's own function, while it is being inlined."""

    result: Place = field(default_factory=lambda: Place("result"))
    returned: Variable = field(default_factory=lambda: Variable("returned"))
    loops: int = 0


class Statements(Assignments):
    """A builder that can lower every statement of the subset that the IR can hold."""

    calls: list[Call]
    declared: set[str]  # the names that are `global` or `nonlocal` anywhere, so that a call may assign them
    makers: list[Scope]  # the scope of each call so far that may have made a function

    def emit_result(self, value: Value) -> None:
        raise NotImplementedError

    def run(self, body: Sequence[ast.stmt]) -> None:
        """Lower a block. An inlined function cannot return early, so what follows a `return` goes under a test."""
        for place, statement in enumerate(body):
            rest = list(body[place + 1 :])
            if not (self.calls and has_return(statement)):
                self.execute(statement)
                continue
            call = self.calls[-1]
            if isinstance(statement, ast.If) and not call.loops and always_returns(statement.body):
                whole = ast.If(statement.test, statement.body, statement.orelse + rest)
                return self.execute(ast.copy_location(whole, statement))
            self.execute(statement)
            if not call.loops:
                return self._unless_returned(rest)
            self.branch(self.load(call.returned), partial(self.jump, Jump.BREAK))
        return None

    def _unless_returned(self, body: Sequence[ast.stmt]) -> None:
        self.branch(negate(self.load(self.calls[-1].returned)), partial(self.run, body))

    def execute(self, node: ast.stmt) -> None:
        """Lower one statement."""
        if not self.scope.is_prelude:
            self.line = node.lineno
        match node:
            case (
                ast.Pass() | ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None) | ast.Global() | ast.Nonlocal()
            ):
                pass
            case ast.Expr(value=value):
                self.evaluate(value)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                self.bind(target, self.evaluate(value))
            case ast.Assign(
                [ast.Name() as name, ast.Subscript(ast.Name(), ast.Constant()) as key], ast.Dict() as value
            ):
                self.bind(key, self.evaluate(value))  # a dict in the memory must be made there
                self.bind(name, self.evaluate(key))
            case ast.Assign(targets=targets, value=value):
                store_all(
                    self,
                    [partial(self.bind, each) for each in targets],
                    [snapshot(self, self.evaluate(value))] * len(targets),
                )
            case ast.AugAssign():
                self.update(node)
            case ast.Delete(targets=targets):
                for each in targets:
                    self.delete(each)
            case ast.If(test=test, body=body, orelse=other):
                self.branch(self.test(test), partial(self.run, body), partial(self.run, other))
            case ast.For(orelse=[]):
                self._for(node)
            case ast.While(orelse=[]):
                self._while(node)
            case ast.Break() | ast.Continue():
                self.jump(Jump.BREAK if isinstance(node, ast.Break) else Jump.CONTINUE)
            case ast.Return(value=value):
                self._return(self.evaluate(value))
            case ast.Assert(test=test):
                self.check(self.test(test), AssertionError)
            case ast.Raise():
                self.raise_(node)
            case ast.Try(body=body, orelse=otherwise):
                may_have_returned = self.calls and not self.calls[-1].loops and any(map(has_return, body))
                self.try_(node, partial(self._unless_returned if may_have_returned else self.run, otherwise))
            case ast.FunctionDef():
                self.name(node.name, self.closure(node))
            case ast.Import(names=aliases):
                for alias in aliases:
                    first = alias.name.partition(".")[0]
                    self.name(alias.asname or first, Named(alias.name if alias.asname else first))
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                names = [*CONSTANTS, *(name[5:] for name in FUNCTIONS | LIBRARY if name.startswith("math."))]
                self.scope.direct |= {
                    name: self.attribute(Named("math"), name) for name in {*names} - {*self.scope.places}
                }
            case ast.ImportFrom(module=module, names=aliases):
                for alias in aliases:
                    self.name(alias.asname or alias.name, self.attribute(Named(str(module)), alias.name))
            case _:
                first_line = ast.unparse(node).partition("\n")[0][:40]
                raise Unsupported(f"`{first_line}` is not supported; use `if`, `for`, `while` and the memory")

    # Loops

    def _for(self, node: ast.For) -> None:
        start, known = len(self.statements), set(self.state.types)
        items, scope = items_of(self, self.operand(node.iter)), self.scope
        lazy, early = lazy_parts(node.iter), self.statements[start:]
        first = node.target.elts[0] if isinstance(node.target, ast.Tuple) and node.target.elts else node.target
        name = getattr(first, "id", "i")

        def body(index: Expr) -> None:
            item = items.item(index)
            self.bind(node.target, item)
            mark, direct = len(self.statements), dict(scope.direct)
            is_assigned = name in assigned_names(*node.body) or name in self.declared
            if (item if first is node.target else item.item(literal(0))) == index and not is_assigned:
                scope.direct[name] = index  # the name is the loop's counter
            try:
                self._run_in_loop(node.body)
            finally:
                scope.direct = direct
                self._require_untouched(items, index, mark)

        jumps = (ast.Break, ast.Continue, ast.Return) if self.calls else (ast.Break, ast.Continue)
        may_jump = any(isinstance(each, jumps) for each in own_nodes(node.body))
        is_counter = items.sort is Sort.RANGE and items.any_item() == ANY_INDEX
        self.repeat(items.length, body, name if is_counter else "i", may_jump)
        if lazy:
            written = {each.variable for each in assignments(self.statements[start + len(early) :])}
            is_disturbed = written & set(variables_of(early)) or names_in(*lazy) & set(assigned_names(*node.body))
            may_fail_unread = (may_jump or self.tries) and any(isinstance(each, Return) for each in walk(early))
            if is_disturbed or may_fail_unread or has_effects(early, known):
                self.line = node.lineno
                raise Unsupported(LAZY_ITERATOR)

    def _require_untouched(self, items: Vector, index: Expr, mark: int) -> None:
        """Refuse a loop whose body changes other items of the sequence that it goes through."""
        for load in loads_in(items, index):
            for assignment in assignments(self.statements[mark:]):
                if assignment.variable is load.variable and not (load.index and assignment.index == load.index):
                    raise Unsupported("this loop changes what it goes through; loop over range(len(...)) instead")

    def _while(self, node: ast.While) -> None:
        if self.passes_left < WHILE_PASSES[0]:
            raise Unsupported("this `while` lies within too many other passes; use `for`")

        def body(index: Expr) -> None:
            self.line = node.lineno
            self.branch(negate(self.test(node.test)), partial(self.jump, Jump.BREAK))
            self.check(compare("lt", index, literal(MAX_TICKS - 1)))
            self._run_in_loop(node.body)

        self.loop(literal(MAX_TICKS), body, "tries", usual=min(self.passes_left, WHILE_PASSES[1]))

    def _run_in_loop(self, body: list[ast.stmt]) -> None:
        call = self.calls[-1] if self.calls else Call()
        call.loops += 1
        try:
            self.run(body)
        finally:
            call.loops -= 1

    # Calls

    def inline(self, function: Closure, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        """Lower the body of a program's own function at the call, and return its result."""
        if len(self.calls) >= MAX_CALL_DEPTH:
            raise Unsupported("a function calls itself; use a loop")
        node, outer, line = function.node, self.scope, self.line
        body: list[ast.stmt] = (
            node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
        )
        self.calls.append(call := Call())
        try:
            self.scope = self.enter(function, body, arguments, keywords)
            if isinstance(last := body[-1], ast.Return) and not any(map(has_return, body[:-1])):
                self.run(body[:-1])
                self.line = self.line if self.scope.is_prelude else last.lineno
                result = self.evaluate(last.value)
            else:
                self.assign(call.returned, FALSE)
                self.run(body if always_returns(body) else [*body, ast.copy_location(ast.Return(None), last)])
                result = value_in(self, call.result)
        finally:
            self.calls.pop()
            self.scope = outer
        self.line = line
        return result

    def enter(
        self, function: Closure, body: list[ast.stmt], arguments: Sequence[Value], keywords: dict[str, Value]
    ) -> Scope:
        """Return the scope of one call, with its parameters bound."""
        signature, is_prelude = function.node.args, function.scope.is_prelude
        names = [parameter.arg for parameter in signature.args]
        given, more = dict(zip(names, arguments, strict=False)), arguments[len(names) :]
        given |= {signature.vararg.arg: listed(Sort.TUPLE, more)} if signature.vararg else {}
        names += [parameter.arg for parameter in filter(None, [signature.vararg, *signature.kwonlyargs])]
        is_complete = {*given, *keywords, *function.defaults} == {*names}
        if (more and not signature.vararg) or given.keys() & keywords or not is_complete:
            self.fail(TypeError)
        values, outer_names = function.defaults | given | keywords, [*declarations(*body)]
        assigned = [name for name in assigned_names(*body) if not any(name in each.names for each in outer_names)]
        # A function that it returns reads the parameters later, and a call may assign what an argument reads.
        may_change = not is_prelude and (makes_functions(*body) or self.declared)
        direct = {
            name: value.place if isinstance(value, Vector) and value.place and not is_prelude else value
            for name, value in values.items()
            if name not in assigned
            and _needs_no_copy(value, is_prelude)
            and not (may_change and (isinstance(value, Vector | dict) or name in self.declared or any(loads_in(value))))
        }
        scope = Scope(self, function.scope, [*(name for name in names if name not in direct), *assigned])
        scope.direct = direct
        self.makers += [scope] * bool(may_change and makes_functions(*body))
        for statement in outer_names:
            scope.declare(statement)
        for name in names:
            if name not in direct:
                store(self, scope.places[name], values[name])
        return scope

    def _return(self, value: Value) -> None:
        if not self.calls:
            return self.emit_result(value)
        call = self.calls[-1]
        store(self, call.result, value)
        self.assign(call.returned, TRUE)
        return self.jump(Jump.BREAK) if call.loops else None


def _needs_no_copy(value: Value, is_pure: bool) -> bool:
    """Return whether an argument can be passed as it is, since the function cannot change what it reads."""
    if isinstance(value, Vector):
        if value.sort is Sort.ITERATOR:
            return is_pure
        return is_pure or (value.place.home is Home.LOCAL if value.place else value.frozen and _is_read_only(value))
    if isinstance(value, Load):
        return is_pure or _is_read_only(value) or (value.variable.home is Home.LOCAL and not value.index)
    return not any(loads_in(value))


def _is_read_only(value: Value) -> bool:
    return all(load.variable.home in (Home.CONSTANT, Home.OBSERVATION) or load is ANY_INDEX for load in loads_in(value))
