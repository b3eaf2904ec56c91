"""Running a program's top level once in Python, so that only the values which it leaves are compiled.

A *plain* statement is compiled as it is: an import, a function, or the only assignment to a name of a number, a formula
of numbers, or a list of those. So the C can still change a gain that another number follows from. Every other
statement is *computed*. It runs in a child process, where a call that is too slow or too large cannot harm the search.
"""

import ast
import atexit
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from reflectrl.base.processes.child import Child, ChildEnded
from reflectrl.compiler.ir import MATH
from reflectrl.compiler.lowering.scopes import assigned_names, declared_names, names_in
from reflectrl.programs.runtime import top_values
from reflectrl.programs.runtime.library import BUILTINS

NUMBER_FUNCTIONS = MATH | {"abs", "clip", "degrees", "float", "int", "max", "min", "radians", "round"}
LIBRARIES = {"math", "np", "numpy"}


class Computed(NamedTuple):
    """What the computed statements leave for the step. It is empty if the whole top level must be compiled."""

    text: str = ""  # assignments in which `__values__[i]` stands for each float, numbered on from the constants
    numbers: Sequence[float] = ()
    failure: str = ""  # why there are no values
    raises: bool = False  # whether the top level fails in Python too
    aliased: Sequence[str] = ()  # the variables that share a list, a dict or an array's numbers with another


class Plan(NamedTuple):
    """How one program's top level is divided."""

    body: list[ast.stmt]
    computed: list[ast.stmt]
    kept: set[ast.stmt]  # the plain statements, without the functions that only the top level calls
    wanted: list[str]  # the names that the computed statements assign or may change, and that the step reads
    feeding: set[int]  # the places of the tuned constants on which the computed statements depend

    def tree(self, text: str) -> ast.Module:
        """Return the program with the assignments of `text` in place of the computed statements."""
        if not text:
            return ast.Module(self.body, [])
        last, assignments = self.body.index(self.computed[-1]), ast.parse(text)
        for node in ast.walk(assignments):
            ast.copy_location(node, self.computed[-1])
        before, after = ([each for each in part if each in self.kept] for part in (self.body[:last], self.body[last:]))
        return ast.Module([*before, *assignments.body, *after], [])


@lru_cache(maxsize=256)
def plan_of(template: str) -> Plan:
    """Divide a checked program's top level into plain and computed statements."""
    body = ast.parse(template).body
    shared = {name for each in body for name in declared_names(each, ast.Global)}
    # `reset()` runs before the first step, so it counts as part of the top level.
    changing = {name for name, count in assigned_names(*body).items() if count > 1} | shared | {"reset"}
    numbers: set[str] = set()
    functions, lists, computed = list[ast.stmt](), list[ast.stmt](), list[ast.stmt]()
    for statement in (each for each in body if not isinstance(each, ast.Import | ast.ImportFrom)):
        value = getattr(statement, "value", None)
        is_named = isinstance(statement, ast.Assign | ast.AnnAssign) and all(map(_is_name, _targets(statement)))
        if not changing.isdisjoint(assigned_names(statement)):
            computed.append(statement)
        elif isinstance(statement, ast.FunctionDef) or (is_named and isinstance(value, ast.Lambda)):
            functions.append(statement)
        elif (is_named or isinstance(statement, ast.Expr)) and _is_number(value, numbers):
            numbers.update(assigned_names(statement))
        else:
            (lists if is_named and _is_list(value, numbers) else computed).append(statement)

    feeding = _reached(computed, body)
    computed = [each for each in body if each in computed or (each in lists and each in feeding)]  # they may change it
    plain = [each for each in body if each not in computed]
    kept = _reached([each for each in plain if each not in functions or "act" in assigned_names(each)], plain)
    wanted = {"act"}.union(*map(_reads, kept)) & {*assigned_names(*computed), *shared}
    places = {place for each in feeding for place in _places(each)}
    return Plan(body, computed, kept, sorted(wanted), places)


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _is_name(target: ast.expr) -> bool:
    return all(map(_is_name, target.elts)) if isinstance(target, ast.Tuple) else isinstance(target, ast.Name)


def _is_number(node: ast.AST | None, numbers: set[str]) -> bool:
    """Return whether an expression is a number, a text, a tuple of those, or a formula of these named `numbers`."""
    match node:
        case ast.Constant(value=value):
            return isinstance(value, int | float | str | None)
        case ast.Name(id=name):
            return name in numbers
        case ast.Subscript(value=ast.Name(id="__values__")) | ast.Attribute(attr="pi" | "tau" | "e" | "inf" | "nan"):
            return True
        case ast.Call(func=function, args=parts, keywords=[]):
            library, _, name = ast.unparse(function).rpartition(".")
            is_known = library in LIBRARIES if library else name in BUILTINS
            return is_known and name in NUMBER_FUNCTIONS and all(_is_number(part, numbers) for part in parts)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.FloorDiv() | ast.Mod() | ast.Pow()):
            return _is_number(node.left, numbers) and _is_number(node.right, numbers)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()) | ast.Tuple() | ast.IfExp() | ast.Compare():
            return all(_is_number(part, numbers) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
    return False


def _is_list(node: ast.AST | None, numbers: set[str]) -> bool:
    """Return whether an expression writes out a list, a dict or an array, entry by entry."""
    match node:
        case ast.List(elts=entries) | ast.Tuple(elts=entries):
            return all(_is_list(entry, numbers) for entry in entries)
        case ast.Dict(keys=keys, values=entries):
            return all(_is_list(entry, numbers) for entry in (*keys, *entries))
        case ast.Call(
            func=ast.Attribute(attr="array" | "asarray" | "diag"), args=[ast.List() as entries], keywords=more
        ):
            return _is_list(entries, numbers) and all(ast.unparse(each) == "dtype=float" for each in more)
    return _is_number(node, numbers)


def _places(statement: ast.stmt) -> Iterator[int]:
    """Yield the place of each tuned constant in a statement."""
    for node in ast.walk(statement):
        match node:
            case ast.Subscript(value=ast.Name(id="__values__"), slice=ast.Constant(value=int(place))):
                yield place


def _reads(statement: ast.stmt) -> set[str]:
    """Return the global names that a statement may use. For a function, that is when it is defined or called."""
    if not isinstance(statement, ast.FunctionDef):
        return names_in(statement)
    own = {each.arg for each in statement.args.args} | set(assigned_names(*statement.body))
    return names_in(*statement.body) - own | names_in(statement.args) | declared_names(statement, ast.Global)


def _reached(first: Iterable[ast.stmt], body: list[ast.stmt]) -> set[ast.stmt]:
    """Return these statements, and those of `body` that assign what they use, and so on."""
    found, waiting = set[ast.stmt](), list(first)
    while waiting:
        if (statement := waiting.pop()) not in found:
            found.add(statement)
            used = _reads(statement)
            waiting += [each for each in body if not used.isdisjoint(assigned_names(each))]
    return found


def computed_values(template: str, constants: Sequence[float]) -> Computed:
    """Return what a checked program's computed statements leave, given its constants."""
    return _computed(template, tuple(constants), *map(type, constants)) if plan_of(template).computed else Computed()


@lru_cache(maxsize=1024)
def _computed(template: str, constants: tuple[float, ...], *types: type) -> Computed:
    try:
        return Computed(**_RUNNER.ask([template, constants, plan_of(template).wanted]))
    except ChildEnded:
        return Computed(failure=f"the top level takes over {top_values.MAX_SECONDS} seconds, or too much memory")


class _Runner:
    """The one child process that runs top levels. It starts when it is first needed, and again after it has ended."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def ask(self, request: Any) -> Any:
        with self._lock:
            self._child = self._child or Child(f"{top_values.__name__}:serve", os.environ)
            try:
                self._child.send(request)
                return self._child.receive()
            except BaseException:  # after a Ctrl-C too, or the next request would get this one's answer
                self.close()
                raise

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()


_RUNNER = _Runner()
