"""Names: which function each belongs to, and what it stands for."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from reflectrl.programs.lowering.builder import Builder
from reflectrl.programs.lowering.contents import Place
from reflectrl.programs.lowering.places import read, unbind
from reflectrl.programs.lowering.values import Named, Value

OWN_SCOPE = ast.FunctionDef | ast.Lambda | ast.ListComp | ast.GeneratorExp


class Scope:
    """The module, one inlined call, or one comprehension."""

    def __init__(self, b: Builder, outer: "Scope | None", assigned: Iterable[str]) -> None:
        self.outer = outer
        self.is_prelude: bool = bool(outer and outer.is_prelude)
        self.places = {name: Place(name) for name in assigned}
        self.direct: dict[str, Value] = {}  # names that need no storage: for a value, or for another name's place
        for place in self.places.values():
            unbind(b, place)

    def look_up(self, b: Builder, name: str) -> Value:
        if name in self.direct or name in self.places:
            found = self.direct[name] if name in self.direct else self.places[name]
            return read(b, found) if isinstance(found, Place) else found
        return self.outer.look_up(b, name) if self.outer else Named(name)


@dataclass(frozen=True, eq=False)
class Closure:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for what lies in a scope of its own."""
    for node in nodes:
        yield node
        if not isinstance(node, OWN_SCOPE):
            yield from own_nodes(ast.iter_child_nodes(node))


@lru_cache(maxsize=1024)
def assigned_names(*nodes: ast.AST) -> Counter[str]:
    """How often each name is bound."""
    names: Counter[str] = Counter()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=name):
                names[name] += 1
            case ast.alias(name=name, asname=other):
                names[other or name.partition(".")[0]] += 1
    return names


@lru_cache(maxsize=1024)
def has_return(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes([statement]))


def always_returns(body: list[ast.stmt]) -> bool:
    match body:
        case [*_, ast.Return() | ast.Raise()]:
            return True
        case [*_, ast.If(body=first, orelse=second)]:
            return always_returns(first) and always_returns(second)
    return False
