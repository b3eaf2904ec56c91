"""Python's scopes, and what the syntax tree shows about names, returns and generators."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from reflectrl.compiler.lowering.builder import Builder
from reflectrl.compiler.lowering.places import read, unbind
from reflectrl.compiler.lowering.storage import Place
from reflectrl.compiler.lowering.values import Named, Value

OWN_SCOPE = ast.FunctionDef | ast.Lambda | ast.ListComp | ast.GeneratorExp


class Scope:
    """The names of the module, of one inlined call, or of one comprehension."""

    def __init__(self, b: Builder, outer: "Scope | None", assigned: Iterable[str]) -> None:
        self.outer = outer
        self.is_prelude: bool = bool(outer and outer.is_prelude)
        self.places = {name: Place(name) for name in assigned}
        # Names that need no storage, since they stand for a value or for another name's place.
        self.direct: dict[str, Value] = {}
        self.owners: dict[str, Scope] = {}  # the scope of each name that is declared `global` or `nonlocal`
        for place in self.places.values():
            unbind(b, place)

    def look_up(self, b: Builder, name: str) -> Value:
        """Return a name's value from the innermost scope that has it. Any other name is a built-in."""
        if name in self.owners:
            return self.owners[name].look_up(b, name)
        if name in self.direct or name in self.places:
            found = self.direct[name] if name in self.direct else self.places[name]
            return read(b, found) if isinstance(found, Place) else found
        return self.outer.look_up(b, name) if self.outer else Named(name.removeprefix("__"))

    def place_of(self, name: str) -> Place:
        """Return the place that an assignment to this name changes."""
        return self.owners.get(name, self).places[name]

    def declare(self, statement: ast.Global | ast.Nonlocal) -> None:
        """Make the statement's names those of the top level, or of the nearest enclosing function that has them."""
        for name in statement.names:
            owner = self
            while owner.outer and (isinstance(statement, ast.Global) or name not in owner.places):
                owner = owner.outer
            self.owners[name] = owner


@dataclass(frozen=True, eq=False)
class Closure:
    """A program's own function, with the scope and the default values with which it was defined."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and all below them, but not the insides of nested functions and comprehensions."""
    for node in nodes:
        yield node
        if not isinstance(node, OWN_SCOPE):
            yield from own_nodes(ast.iter_child_nodes(node))


@lru_cache(maxsize=1024)
def assigned_names(*nodes: ast.AST) -> Counter[str]:
    """Count how often each name is bound in this scope."""
    names: Counter[str] = Counter()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=name):
                names[name] += 1
            case ast.alias(name=name, asname=other):
                names[other or name.partition(".")[0]] += 1
    return names


@lru_cache(maxsize=1024)
def declarations(*nodes: ast.AST) -> list[ast.Global | ast.Nonlocal]:
    """Return the `global` and `nonlocal` statements of this scope."""
    return [node for node in own_nodes(nodes) if isinstance(node, ast.Global | ast.Nonlocal)]


def declared_names(tree: ast.AST, kinds: Any = ast.Global | ast.Nonlocal) -> set[str]:
    """Return the names that any function within the tree declares `global` or `nonlocal`."""
    return {name for node in ast.walk(tree) if isinstance(node, kinds) for name in node.names}


@lru_cache(maxsize=1024)
def has_return(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes([statement]))


@lru_cache(maxsize=1024)
def makes_functions(*nodes: ast.AST) -> bool:
    return any(isinstance(each, ast.Lambda | ast.FunctionDef) for node in nodes for each in ast.walk(node))


def names_in(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def unshared_dicts(tree: ast.Module) -> set[str]:
    """Return the names that only ever hold a dict made for them, and that are only indexed or have methods called."""
    made: set[str] = set()
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name() as target], value=ast.Dict() | ast.Call(func=ast.Name(id="dict"))):
                made.add(target.id)
                harmless.add(target)
            case ast.Subscript(value=owner) | ast.Attribute(value=owner):
                harmless.add(owner)
    others = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in harmless}
    return made - others - {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


def captured_names(node: ast.expr) -> set[str]:
    """Return the names that the lambdas in an expression look up only when they are called."""
    lambdas = [each for each in ast.walk(node) if isinstance(each, ast.Lambda)]
    return {name for each in lambdas for name in names_in(each.body) - {given.arg for given in each.args.args}}


def lazy_parts(*nodes: ast.expr) -> list[ast.expr]:
    """Return the generators and the calls of `map` and `filter` among these nodes, or in their `zip` and `enumerate`.

    Python runs those item by item, whereas the IR computes them whole.
    """
    parts: list[ast.expr] = []
    for node in nodes:
        match node:
            case ast.GeneratorExp() | ast.Call(func=ast.Name(id="map" | "filter")):
                parts.append(node)
            case ast.Call(func=ast.Name(id="zip" | "enumerate"), args=inner):
                parts += lazy_parts(*inner)
    return parts


def always_returns(body: list[ast.stmt]) -> bool:
    """Return whether every path through these statements ends in `return` or `raise`."""
    match body:
        case [*_, ast.Return() | ast.Raise()]:
            return True
        case [*_, ast.If(body=first, orelse=second)]:
            return always_returns(first) and always_returns(second)
    return False
