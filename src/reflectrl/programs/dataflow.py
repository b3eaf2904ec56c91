"""Find what a controller's result is computed from, by reading its text. Nothing is run.

One step of `act` becomes a graph of `Value`s. Helper functions and methods are inlined, both arms of a branch are
taken, and a loop's body is read twice. Dict keys and attributes are identified by their names alone, whatever object
holds them.
"""

import ast
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from reflectrl.programs.constants import named_numbers
from reflectrl.programs.runtime.library import MODULES

MAX_VALUES = 200_000
CLAMPS = {"min", "max", "minimum", "maximum", "fmin", "fmax", "clip"}
# Calls that pass a value on. COPIES keep NaN and infinity as they are; the other CONVERSIONS may round or raise.
COPIES = {"float", "float32", "float64", "array", "asarray", "list", "tuple", "tolist", "copy", "ravel", "astype"}
CONVERSIONS = COPIES | {"int", "bool", "round", "rint", "item", "atleast_1d", "flatten", "squeeze"}
ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv}

Kind = Literal[
    "reading", "number", "remembered", "passthrough", "choice", "clamp", "entries", "item_assignment", "formula"
]
Scope = dict[str, "Value"]  # a variable under "depth:name", a dict's entry under "['key']", an attribute under ".name"


@dataclass(eq=False)
class Value:
    """A node of the graph: one quantity in one step.

    The `parts` of a "choice" are its two arms. Those of an "item_assignment" are the sequence and the item, and its
    label is the index, or empty if it may be any. A "passthrough" only converts its one part.
    """

    kind: Kind
    node: ast.AST
    parts: tuple["Value", ...] = ()  # what it is computed from
    tests: tuple["Value", ...] = ()  # a branch's condition, or the initial value of something remembered
    label: str = ""  # the reading's index, the tuned constant, the remembered place, or the operation
    number: float | None = None  # if it is the same in every step
    scope: Scope | None = None  # the variables at that point, if the node is in `act` itself and outside loops
    whole: "Value | None" = None  # the sequence that the node computes, if this is one entry of it
    signals: frozenset[str] = field(init=False)  # the readings that it is computed from
    readings: frozenset[str] = field(init=False)  # those, and the readings that its conditions test
    constants: frozenset[str] = field(init=False)  # the tuned constants that it depends on

    def __post_init__(self) -> None:
        own, inputs = frozenset([self.label] if self.label else []), (*self.parts, *self.tests)
        self.signals = own if self.kind == "reading" else frozenset().union(*(each.signals for each in self.parts))
        self.readings = self.signals.union(*(each.readings for each in inputs if self.kind != "remembered"))
        self.constants = own if self.kind == "number" else frozenset().union(*(each.constants for each in inputs))

    @property
    def plain(self) -> "Value":
        """The same value without the conversions and calls that only pass it on."""
        return self.parts[0].plain if self.kind == "passthrough" else self

    def ingredients(self) -> set["Value"]:
        """Return all the values that this one is computed from, directly or not."""
        waiting, found = list(self.parts), set[Value]()
        while waiting:
            if (part := waiting.pop()) not in found:
                found.add(part)
                waiting += part.parts
        return found


FALLS_THROUGH = Value("formula", ast.Pass())  # the outcome of a block that does not return


class Dataflow:
    """The graph of one step of a program. Building it raises RecursionError if the program is too large."""

    def __init__(self, source: str, inputs: int, modules: Iterable[str] = ()) -> None:
        """`inputs` is the observation's size, and `modules` are the texts of those that the program imports."""
        self.tree = ast.parse(source)
        self.values: list[Value] = []
        self.writes: dict[str, list[Value]] = defaultdict(list)  # the values written to each place that outlasts a step
        self.unseen_calls: list[Value] = []  # calls into code whose source is not available
        spans = {_span(node): constant.name for constant, node in named_numbers(source) if constant}
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, ast.Constant | ast.UnaryOp)]
        self._tuned = {node: spans[_span(node)] for node in nodes if _span(node) in spans}
        trees = [*map(ast.parse, modules), self.tree]
        self._functions = _functions(trees)
        self._foreign = {name for tree in trees for name in _imported_names(tree)}
        globals_ = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Global)]
        self._globals = {name for node in globals_ for name in node.names}
        self._entries: dict[tuple[Value, int], Value] = {}
        self._scope: Scope = {}
        self._calls: list[ast.AST] = []
        self._tests: tuple[Value, ...] = ()  # the conditions of the branches around the present statement
        self._is_editable = False
        for tree in trees:
            self._block(tree.body)
        self.act = self._functions.get("act")
        for place, value in list(self._scope.items()):
            if not place.startswith("0:") or place[2:] in self._globals:
                self._scope[place] = self._remembered(place, value.node, value)
            elif value.number is None:  # a list may be changed in place
                self._scope[place] = self._new(
                    "passthrough", value.node, [value], [self._remembered(place, value.node)]
                )
        self.observation = self._new(
            "entries", self.tree, [self._new("reading", self.tree, label=str(index)) for index in range(inputs)]
        )
        arguments = [self.observation, self._new("formula", self.tree)]
        self.result = self._inline(self.act, arguments, {}) if self.act else self._unseen(self.tree, arguments, "act")

    def entry(self, value: Value, index: int) -> Value:
        """Return one entry of a sequence. A scalar is returned as it is, since it broadcasts."""
        if (value, index) not in self._entries:
            self._entries[value, index] = self._entry(value, index)
        return self._entries[value, index]

    def sources(self, values: Iterable[Value], stops: Iterable[Value] = ()) -> Iterator[Value]:
        """Yield these values and all that they depend on, in earlier steps too, without passing through `stops`."""
        waiting, seen = list(values), set(stops)
        while waiting:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                yield value
                waiting += [*value.parts, *value.tests, *(self.writes[value.label] * (value.kind == "remembered"))]

    def _entry(self, value: Value, index: int) -> Value:
        if value.kind == "entries" and -len(value.parts) <= index < len(value.parts):
            return value.parts[index]
        if value.kind == "item_assignment":
            sequence, item = value.parts
            return item if value.label in ("", str(index)) else self.entry(sequence, index)
        if value.number is not None:
            return value
        if value.kind not in ("passthrough", "choice", "clamp"):
            return replace(value, whole=value)
        parts = tuple(self.entry(part, index) for part in value.parts)
        if value.kind == "choice" and parts[0] is parts[1]:
            return parts[0]
        is_copy = value.kind == "passthrough" and not value.tests
        return replace(value, parts=parts, whole=value, number=parts[0].number if is_copy else None)

    def _new(
        self, kind: Kind, node: ast.AST, parts: Iterable[Value] = (), tests: Iterable[Value] = (), label: str = ""
    ) -> Value:
        if len(self.values) > MAX_VALUES:
            raise RecursionError
        value = Value(kind, node, tuple(parts), tuple(tests), label, scope=self._scope if self._is_editable else None)
        numbers = [each.number for each in value.parts]
        if numbers and None not in numbers:
            with suppress(KeyError, TypeError, ZeroDivisionError):
                operations = {**ARITHMETIC, "USub": operator.neg}
                value.number = numbers[0] if kind == "passthrough" else operations[label](*numbers)  # type: ignore[operator]
        self.values.append(value)
        return value

    def _remembered(self, place: str, node: ast.AST, *origins: Value) -> Value:
        return self._new("remembered", node, tests=origins, label=place)

    def _unseen(self, node: ast.AST, arguments: Sequence[Value], name: str) -> Value:
        self.unseen_calls.append(value := self._new("formula", node, arguments, label=name))
        return value

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> Value:
        """Return what the block returns, with FALLS_THROUGH for the paths through it that do not return."""
        for place, statement in enumerate(statements):
            outcome = self._statement(statement)
            if outcome is not FALLS_THROUGH:
                return self._then(outcome, self._block(statements[place + 1 :])) if _falls_through(outcome) else outcome
        return FALLS_THROUGH

    def _then(self, outcome: Value, rest: Value) -> Value:
        """Return `outcome` with `rest` in the place of each path that has not returned yet."""
        if outcome is FALLS_THROUGH:
            return rest
        if not _falls_through(outcome):
            return outcome
        self.values.append(joined := replace(outcome, parts=tuple(self._then(arm, rest) for arm in outcome.parts)))
        return joined

    def _statement(self, statement: ast.stmt) -> Value:
        match statement:
            case ast.Return(value=value):
                return self._value(value) if value else self._new("formula", statement)
            case ast.Raise():
                return self._new("formula", statement)
            case ast.Assign(targets=targets, value=value):
                assigned = self._value(value)
                for target in targets:
                    self._assign(target, assigned)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target=target, op=op, value=value):
                self._assign(target, self._operation(statement, op, self._value(target), self._value(value)))
            case ast.Expr(value=value) | ast.Assert(test=value):
                self._value(value)
            case ast.If(test=test, body=body, orelse=orelse) if "__name__" not in ast.unparse(test):
                return self._branch(statement, self._value(test), body, orelse)
            case ast.For() | ast.While() | ast.Try() | ast.With() | ast.Match():
                was_editable, self._is_editable = self._is_editable, False
                outcome, self._is_editable = self._compound(statement), was_editable
                return outcome
        return FALLS_THROUGH

    def _compound(self, statement: ast.For | ast.While | ast.Try | ast.With | ast.Match) -> Value:
        match statement:
            case ast.For(target=target, iter=sequence):
                self._assign(target, self._value(sequence))
            case ast.While(test=test):
                self._value(test)
            case ast.With():
                return self._block(statement.body)
            case ast.Try(handlers=handlers):
                handling: list[ast.stmt] = []
                for handler in reversed(handlers):  # any of them may run
                    handling = (
                        [ast.If(handler.type or ast.Constant(True), handler.body, handling)]
                        if handling
                        else handler.body
                    )
                failed = self._new("formula", statement, label="except")
                outcome = self._branch(statement, failed, handling, statement.body + statement.orelse)
                return self._then(outcome, self._block(statement.finalbody))
            case ast.Match(subject=subject, cases=cases):
                chain: list[ast.stmt] = []
                for case in reversed(cases):
                    test = ast.copy_location(ast.BoolOp(ast.And(), [subject, *filter(None, [case.guard])]), subject)
                    chain = [ast.copy_location(ast.If(test, case.body, chain), case.pattern)]
                return self._block(chain)
        return self._block(statement.body * 2)

    def _branch(self, node: ast.stmt, test: Value, *arms: Sequence[ast.stmt]) -> Value:
        before, around, outcomes, ends = self._scope, self._tests, [], []
        for arm in arms:
            self._scope, self._tests = before, (*around, test)
            outcomes.append(self._block(arm))
            ends += [self._scope] if _falls_through(outcomes[-1]) else []
        self._scope, self._tests = before, around
        outcome = FALLS_THROUGH if outcomes == [FALLS_THROUGH] * 2 else self._new("choice", node, outcomes, [test])
        merged = {place: value for end in ends for place, value in end.items()}
        for place in merged if len(ends) == 2 else ():
            if ends[0].get(place) is not ends[1].get(place):
                values = [end.get(place) or self._remembered(place, node) for end in ends]
                merged[place] = self._new("choice", node, values, [test], place)
        self._scope = merged or before
        return outcome

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                starred = next((at for at, each in enumerate(targets) if isinstance(each, ast.Starred)), len(targets))
                for at, each in enumerate(targets):
                    self._assign(each, self.entry(value, at if at < starred else at - len(targets)))
            case ast.Starred(value=inner):
                self._assign(inner, value)
            case _ if place := self._place(target):
                self._store(place, value)
            case ast.Subscript(value=owner, slice=index):
                self._store_entry(owner, value, self._value(index).number)

    def _store(self, place: str, value: Value) -> None:
        self._scope = {**self._scope, place: value}
        self.writes[place].append(self._new("formula", value.node, [value], self._tests))

    def _store_entry(self, owner: ast.expr, item: Value, index: float | None) -> None:
        sequence = self._value(owner)
        stored = self._new(
            "item_assignment", owner, [sequence, item], label="" if index is None or index < 0 else f"{index:g}"
        )
        self._assign(owner, stored)
        for each in self.sources([sequence]):  # the owner may be another name for something that is remembered
            if each.kind == "remembered":
                self.writes[each.label].append(self._new("formula", owner, [item], self._tests))

    def _place(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(id=name):
                return f"{0 if name in self._globals else len(self._calls)}:{name}"
            case ast.Subscript(slice=ast.Constant(value=str(key))):
                return f"[{key!r}]"
            case ast.Attribute(attr=name):
                return f".{name}"
        return None

    # Expressions

    def _value(self, node: ast.expr) -> Value:
        if node in self._tuned or (isinstance(node, ast.Constant) and isinstance(node.value, int | float)):
            number = self._new("number", node, label=self._tuned.get(node, ""))
            number.number = ast.literal_eval(node)
            return number
        match node:
            case ast.Name(id=name):
                for depth in range(len(self._calls), -1, -1):
                    if found := self._scope.get(f"{depth}:{name}"):
                        return found if depth else self._new("passthrough", node, [found])
            case ast.Attribute(value=owner) | ast.Subscript(value=owner) if place := self._place(node):
                return self._recall(place, node, self._value(owner))
            case ast.Subscript(value=owner, slice=index):
                return self._subscript(node, self._value(owner), index)
            case ast.List(elts=entries) | ast.Tuple(elts=entries):
                return self._new("entries", node, map(self._value, entries))
            case ast.Dict(keys=keys, values=entries):
                for key, entry in zip(keys, entries, strict=True):
                    self._assign(ast.Subscript(ast.Dict([], []), key or node), self._value(entry))
                return self._new("formula", node)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self._new("choice", node, [self._value(body), self._value(orelse)], [self._value(test)])
            case ast.BinOp(left=left, op=op, right=right):
                return self._operation(node, op, self._value(left), self._value(right))
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, self._value(value))
                return self._value(target)
            case ast.ListComp() | ast.GeneratorExp():
                was_editable, self._is_editable = self._is_editable, False
                for generator in node.generators:
                    self._assign(generator.target, self._value(generator.iter))
                item, self._is_editable = self._value(node.elt), was_editable
                return self._new("passthrough", node, [item])
            case ast.Call():
                return self._call(node)
        parts = [self._value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        return self._new(
            "formula", node, parts, label=type(node.op if isinstance(node, ast.UnaryOp) else node).__name__
        )

    def _recall(self, place: str, node: ast.AST, owner: Value, *default: Value) -> Value:
        if place in self._scope:
            return self._scope[place]
        if owner.plain is getattr(self, "observation", None) and place.startswith("["):
            return self._new("reading", node, label=place)
        return self._new("formula", node, [owner]) if owner.signals else self._remembered(place, node, *default)

    def _subscript(self, node: ast.expr, sequence: Value, index: ast.expr) -> Value:
        if isinstance(index, ast.Slice) and sequence.plain.kind == "entries":
            with suppress(ValueError, TypeError):
                ends: list[Any] = [each and ast.literal_eval(each) for each in (index.lower, index.upper, index.step)]
                return self._new("entries", node, sequence.plain.parts[slice(*ends)])
        place = self._value(index)
        if place.number is None:
            return self._new("formula", node, [sequence, place])
        return self._new("passthrough", node, [self.entry(sequence, int(place.number))])

    def _operation(self, node: ast.AST, op: ast.operator, left: Value, right: Value) -> Value:
        for flag, other in (left, right), (right, left):
            if isinstance(op, ast.Mult) and _is_flag(flag) and other.signals:  # as in `u * (T < 90)`
                return self._new("choice", node, [other, self._value(ast.Constant(0.0))], [flag])
        return self._new("formula", node, [left, right], label=type(op).__name__)

    def _call(self, node: ast.Call) -> Value:
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        name = ast.unparse(node.func).rpartition(".")[2]
        given: list[Value] = []
        for each in node.args:
            value = self._value(each.value if isinstance(each, ast.Starred) else each)
            given += value.plain.parts if isinstance(each, ast.Starred) and value.plain.kind == "entries" else [value]
        named = {each.arg or "": self._value(each.value) for each in node.keywords}
        is_library = bool(owner) and ast.unparse(node.func).partition(".")[0] in ("np", "numpy", "math")
        subject = [self._value(owner)] if owner and not is_library else []
        # A global object may be called like a function, as in `pid(x)`.
        is_object = not owner and self._value(node.func).kind == "passthrough"
        function = self._functions.get("__call__" if is_object and name not in self._functions else name)
        if function and not is_library and function not in self._calls:
            is_method = [each.arg for each in function.args.args[:1]] == ["self"]
            return self._new(
                "passthrough", node, [self._inline(function, [self._new("formula", node)] * is_method + given, named)]
            )
        arguments = [*subject, *given, *named.values()]
        match name, node.args:
            case "get" | "setdefault" | "pop", [ast.Constant(value=str(key)), *_] if subject:
                self.writes[f"[{key!r}]"] += given[1:]
                return self._recall(f"[{key!r}]", node, subject[0], *given[1:])
            case "update", _ if subject and all(isinstance(each, ast.Dict) for each in node.args):
                for key, value in named.items():
                    self._store(f"[{key!r}]", value)
            case "append" | "appendleft" | "extend", [_] if owner and subject:
                self._store_entry(owner, given[0], None)
            case "where", [_, _, _]:
                return self._new("choice", node, given[1:], given[:1])
            case _ if name in CLAMPS and len(arguments) > 1 and "key" not in named:
                return self._new("clamp", node, arguments, label=name)
            case _ if name in CONVERSIONS and arguments:
                return self._new("passthrough", node, arguments[:1])
            case _ if not is_library and (is_object or ast.unparse(node.func).partition(".")[0] in self._foreign):
                return self._unseen(node, arguments, name)
            case _ if subject and any(each in self.unseen_calls for each in self.sources(subject)):
                return self._unseen(node, arguments, name)
        return self._new("formula", node, arguments, label=name)

    def _inline(self, function: ast.FunctionDef, given: Sequence[Value], named: Mapping[str, Value]) -> Value:
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        defaults = zip(reversed(names), map(self._value, reversed(function.args.defaults)), strict=False)
        arguments = {**dict(defaults), **dict(zip(names, given, strict=False)), **named}
        self._calls.append(function)
        depth, was_editable = f"{len(self._calls)}:", self._is_editable
        self._scope = self._scope | {depth + name: value for name, value in arguments.items()}
        self._is_editable = function.name == "act" and len(self._calls) == 1
        outcome = self._then(self._block(function.body), self._new("formula", function))
        self._scope = {place: value for place, value in self._scope.items() if not place.startswith(depth)}
        self._is_editable = was_editable
        self._calls.pop()
        return outcome


def _falls_through(outcome: Value) -> bool:
    return outcome is FALLS_THROUGH or (
        outcome.kind == "choice" and not outcome.label and any(map(_falls_through, outcome.parts))
    )


def _is_flag(value: Value) -> bool:
    """Return whether the value is a truth value, or a choice between 0 and 1."""
    value = value.plain
    is_switch = value.kind == "choice" and {each.number for each in value.parts} == {0, 1}
    return is_switch or value.label in ("Compare", "BoolOp", "Not")


def _span(node: ast.expr) -> tuple[int, int, int | None]:
    return node.lineno, node.col_offset, node.end_col_offset


def _functions(trees: Sequence[ast.Module]) -> dict[str, ast.FunctionDef]:
    """Return the functions and methods by name. A class's name gives its `__init__`."""
    found = {}
    for node in (node for tree in trees for node in reversed([*ast.walk(tree)])):
        match node:
            case ast.FunctionDef(name=name):
                found[name] = node
            case ast.ClassDef(name=name, body=body):
                found.update(
                    (name, each) for each in body if isinstance(each, ast.FunctionDef) and each.name == "__init__"
                )
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda(args=arguments, body=body)):
                found[name] = ast.FunctionDef(name, arguments, [ast.Return(body)], [])
    return found


def _imported_names(tree: ast.Module) -> Iterator[str]:
    """Yield the names that are imported from modules outside the subset's library."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (getattr(node, "module", None) or alias.name).partition(".")[0] not in MODULES:
                yield alias.asname or alias.name.partition(".")[0]
