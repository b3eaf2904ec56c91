"""Runs a reward that was written for one transition on a whole batch of them.

Where a condition depends on the inputs, both branches run and each transition takes its own branch's result.
That cannot be done if a branch may change a list or leave a loop: then the batch is split, and each part starts again.
"""

import ast
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from reflectrl.prof.programs import functions
from reflectrl.prof.programs.functions import Rejection, Unsupported, array, items, number, truth, whole
from reflectrl.prof.programs.operators import UNSET, OutOfRange, attribute, choose, operate, subscript

MAX_OPERATIONS = 100_000
MAX_SPLITS = 200
ALWAYS = array(True)


@dataclass
class Frame:
    """One call of a function."""

    names: ChainMap[str, Any]
    returns: list[tuple[np.ndarray, Any]] = field(default_factory=list)  # on which transitions, and what


class _Split(Exception):
    """The transitions of a batch part ways here. Its argument says which go each way."""


class _Break(Exception): ...


class _Continue(Exception): ...


def run_program(tree: ast.Module, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """The rewards of a batch, or `Unsupported`. Each input has shape (entries, transitions)."""
    merges = not any(map(_has_effects, ast.walk(tree)))
    rewards, waiting = np.empty(obs.shape[1]), [(np.arange(obs.shape[1]), [obs, action, next_obs])]
    for _ in range(2 * MAX_SPLITS + 1):
        rows, inputs = waiting.pop()
        try:
            result = _Interpreter(inputs, merges).run(tree)
            if len(rows) == len(rewards):
                return np.broadcast_to(result, len(rows))
            rewards[rows] = result
        except _Split as split:
            waiting += [(rows[side], [part[:, side] for part in inputs]) for side in (split.args[0], ~split.args[0])]
        if not waiting:
            return rewards
    raise Unsupported("the program has too many paths")


def _has_effects(node: ast.AST) -> bool:
    match node:
        case ast.Break() | ast.Continue() | ast.Try() | ast.Subscript(ctx=ast.Store()):
            return True
    return isinstance(node, ast.Attribute) and node.attr in functions.LIST_METHODS


class _Interpreter:
    def __init__(self, inputs: list[np.ndarray], merges: bool) -> None:
        self._inputs, self._merges = inputs, merges
        self._line = self._operations = 0

    def run(self, tree: ast.Module) -> np.ndarray:
        module = Frame(ChainMap({}, functions.BUILTINS))
        try:
            with np.errstate(all="ignore"):
                self.block(tree.body, module, ALWAYS)
                rewards = number(module.names["reward"](*self._inputs))
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
            # Reading past an input is a mistake even on a branch that the data never takes.
            if isinstance(error, OutOfRange) and self._merges and any(error.args[0] is x for x in self._inputs):
                raise Rejection(f"line {self._line}: {error.args[1]}") from None
            raise Unsupported(str(error)) from None
        if rewards.ndim > 1:
            raise Unsupported("the reward is an array")
        return rewards

    def _decide(self, value: Any) -> np.ndarray:
        """A condition. Unless branches are merged, it is the same for the whole batch."""
        condition = truth(value)
        if not self._merges and condition.any() != condition.all():
            raise _Split(condition)
        return condition if self._merges else condition[:1]

    def block(self, statements: list[ast.stmt], frame: Frame, path: np.ndarray) -> bool:
        """Run the statements for the transitions on `path`, and say whether all of them have returned."""
        return any(self._statement(statement, frame, path) for statement in statements)

    def _count(self, node: ast.stmt | ast.expr) -> None:
        self._line = node.lineno
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Unsupported(f"the program takes over {MAX_OPERATIONS:,} operations")

    def _statement(self, node: ast.stmt, frame: Frame, path: np.ndarray) -> bool:
        self._count(node)
        match node:
            case ast.Return(value=value):
                frame.returns.append((path, value and self._value(value, frame)))
                return True
            case ast.If():
                return self._branch(node, frame, path)
            case ast.For(target=target, iter=values, body=body, orelse=[]):
                with suppress(_Break):
                    for item in items(self._value(values, frame)):
                        self._assign(target, item, frame)
                        with suppress(_Continue):
                            if self.block(body, frame, path):
                                return True
            case ast.Break() | ast.Continue():
                raise _Break if isinstance(node, ast.Break) else _Continue
            case ast.Try(body=body, orelse=[], finalbody=[]):
                with np.errstate(all="raise", under="ignore"):  # whatever Python might catch is left to Python
                    return self.block(body, frame, path)
            case ast.Assign(targets=targets, value=value):
                result = self._value(value, frame)
                for each in targets:
                    self._assign(each, result, frame)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value, frame), frame)
            case ast.AugAssign(target=target, op=operator, value=value):
                self._assign(target, operate(operator, self._value(target, frame), self._value(value, frame)), frame)
            case ast.FunctionDef(name=name, args=parameters, body=body):
                frame.names[name] = self._function(parameters, body, frame)
            case ast.Import(names=aliases):
                for alias in aliases:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.names[alias.asname or module] = functions.MODULES.get(module)
            case ast.ImportFrom(module=str(module), names=aliases):
                members = functions.MODULES.get(module, functions.Module())
                frame.names.update({alias.asname or alias.name: members.get(alias.name) for alias in aliases})
            case ast.Expr(value=value):
                self._value(value, frame)
            case ast.Assert(test=test):
                if (path & ~truth(self._value(test, frame))).any():
                    raise Unsupported("the assertion fails")
            case ast.Raise():
                if path.any():
                    raise Unsupported("the program raises an error")
            case ast.Pass() | ast.AnnAssign():
                pass
            case ast.Delete(targets=targets) if all(isinstance(each, ast.Name) for each in targets):
                pass
            case _:
                raise Unsupported(type(node).__name__)
        return False

    def _branch(self, node: ast.If, frame: Frame, path: np.ndarray) -> bool:
        condition = self._decide(self._value(node.test, frame))
        if len(condition) == 1:
            return self.block(node.body if condition[0] else node.orelse, frame, path)
        local = frame.names.maps[0]
        before = dict(local)
        yes_returned = self.block(node.body, frame, path & condition)
        yes = dict(local)
        local.clear()
        local.update(before)
        no_returned = self.block(node.orelse, frame, path & ~condition)
        if no_returned:
            local.update(yes)
        elif not yes_returned:
            for name in yes.keys() | local.keys():
                local[name] = choose(condition, yes.get(name, UNSET), local.get(name, UNSET))
        return yes_returned and no_returned

    def _assign(self, target: ast.expr, value: Any, frame: Frame) -> None:
        match target:
            case ast.Name(id=name) | ast.Starred(value=ast.Name(id=name)):
                frame.names[name] = value
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                values = items(value)
                for position, each in enumerate(targets):
                    if isinstance(each, ast.Starred) and (extra := len(values) - len(targets) + 1) >= 0:
                        values[position : position + extra] = [values[position : position + extra]]
                if len(values) != len(targets):
                    raise Unsupported(f"cannot unpack {len(values)} entries into {len(targets)} variables")
                for each, item in zip(targets, values, strict=True):
                    self._assign(each, item, frame)
            case ast.Subscript(value=owner, slice=index) if isinstance(
                holder := self._value(owner, frame), dict | list
            ):
                key = self._value(index, frame)
                holder[key if isinstance(holder, dict) else whole(key)] = value
            case _:
                raise Unsupported("an array's entries cannot be changed")

    def _function(self, parameters: ast.arguments, body: list[ast.stmt], outer: Frame) -> Callable[..., Any]:
        if parameters.posonlyargs or parameters.vararg or parameters.kwonlyargs or parameters.kwarg:
            raise Unsupported("only plain parameters")
        names = [parameter.arg for parameter in parameters.args]
        defaults = dict(zip(names[::-1], [self._value(d, outer) for d in parameters.defaults[::-1]], strict=False))

        def call(*arguments: Any, **keywords: Any) -> Any:
            frame = Frame(outer.names.new_child(defaults | dict(zip(names, arguments, strict=False)) | keywords))
            if len(arguments) > len(names) or frame.names.maps[0].keys() != set(names):
                raise Unsupported(f"the arguments do not match the parameters ({', '.join(names)})")
            if not self.block(body, frame, ALWAYS):
                raise Unsupported("a function can end without `return`")
            result = frame.returns[-1][1]
            for path, value in frame.returns[-2::-1]:
                result = choose(path, value, result)
            return result

        return call

    def _value(self, node: ast.expr, frame: Frame) -> Any:
        self._count(node)
        value = partial(self._value, frame=frame)
        match node:
            case ast.Name(id=name):
                if (found := frame.names.get(name, UNSET)) is UNSET:
                    raise Unsupported(f"`{name}` has no value on some paths")
                return found
            case ast.Constant(value=constant):
                return constant if constant is None or isinstance(constant, str) else array(constant)
            case ast.BinOp(left=left, op=operator, right=right):
                return operate(operator, value(left), value(right))
            case ast.Subscript(value=container, slice=index) if not isinstance(index, ast.Tuple):
                return subscript(value(container), value(index), getattr(container, "id", "the array"))
            case ast.Call(func=function, args=arguments, keywords=keywords):
                given = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                return value(function)(*self._values(arguments, frame), **given)
            case ast.Attribute(value=owner, attr=name):
                return attribute(value(owner), name)
            case ast.UnaryOp(op=operator, operand=operand):
                return operate(operator, value(operand))
            case ast.Compare(left=left, ops=comparisons, comparators=others):
                pairs = zip(comparisons, pairwise(map(value, [left, *others])), strict=True)
                return reduce(np.logical_and, [operate(comparison, *pair) for comparison, pair in pairs])
            case ast.BoolOp(op=connective, values=[first, *others]):
                result = value(first)
                for other in others:
                    decided = self._decide(result) == isinstance(connective, ast.Or)
                    if len(decided) > 1 or not decided[0]:
                        result = choose(decided, result, value(other))
                return result
            case ast.IfExp(test=test, body=yes, orelse=no):
                if len(condition := self._decide(value(test))) == 1:
                    return value(yes if condition[0] else no)
                return choose(condition, value(yes), value(no))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(bound and whole(value(bound)) for bound in (lower, upper, step)))
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                return self._values(elements, frame)
            case ast.Dict(keys=keys, values=values) if all(keys):
                return {key and value(key): value(item) for key, item in zip(keys, values, strict=True)}
            case ast.ListComp(elt=element, generators=loops) | ast.GeneratorExp(elt=element, generators=loops):
                return list(self._comprehension(element, loops, Frame(frame.names.new_child())))
            case ast.Lambda(args=parameters, body=body):
                return self._function(parameters, [ast.copy_location(ast.Return(body), body)], frame)
        raise Unsupported(type(node).__name__)

    def _values(self, nodes: list[ast.expr], frame: Frame) -> list[Any]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += items(self._value(node.value, frame))
            else:
                values.append(self._value(node, frame))
        functions.require_size(len(values))
        return values

    def _comprehension(self, element: ast.expr, loops: list[ast.comprehension], frame: Frame) -> Iterator[Any]:
        if not loops:
            yield self._value(element, frame)
            return
        for item in items(self._value(loops[0].iter, frame)):
            self._assign(loops[0].target, item, frame)
            conditions = [self._decide(self._value(test, frame)) for test in loops[0].ifs]
            if any(len(condition) > 1 for condition in conditions):
                raise Unsupported("a comprehension cannot filter on the inputs")
            if all(conditions):
                yield from self._comprehension(element, loops[1:], frame)
