"""Runs a reward that was written for one transition on a whole batch of them.

Where a condition depends on the inputs, both branches run and each transition takes its own branch's result.
"""

import ast
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from reflectrl.reward_design.programs import functions
from reflectrl.reward_design.programs.functions import Rejection, array, items, number, truth, whole

MAX_OPERATIONS = 100_000
ARITHMETIC: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide, ast.Pow: functions.power, ast.MatMult: functions.dot, ast.USub: np.negative,
    ast.UAdd: np.positive, ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or, ast.Not: np.logical_not,
    ast.Invert: np.logical_not, ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater,
    ast.GtE: np.greater_equal, ast.Eq: np.equal, ast.NotEq: np.not_equal,
}  # fmt: skip
UNSET = object()
ALWAYS = array(True)


@dataclass
class Frame:
    """One call of a function."""

    names: ChainMap[str, Any]
    returns: list[tuple[np.ndarray, Any]] = field(default_factory=list)  # on which transitions, and what


def run_program(tree: ast.Module, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """The rewards of a batch. Each input has shape (entries, transitions)."""
    interpreter, module = _Interpreter(), Frame(ChainMap({}, functions.BUILTINS))
    try:
        with np.errstate(all="ignore"):
            interpreter.block(tree.body, module, ALWAYS)
            rewards = number(module.names["reward"](obs, action, next_obs))
    except RecursionError:
        raise Rejection(f"line {interpreter.line}: a function may not call itself") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise Rejection(f"line {interpreter.line}: {error}") from None
    if rewards.ndim > 1:
        raise Rejection(f"reward returns an array of shape {rewards.shape[:-1]}; return one number")
    return np.broadcast_to(rewards, obs.shape[1])


def _choose(condition: np.ndarray, yes: Any, no: Any) -> Any:
    if yes is no:
        return yes
    if yes is UNSET or no is UNSET or callable(yes) or callable(no):
        return UNSET
    if isinstance(yes, list) and isinstance(no, list):
        return [_choose(condition, *pair) for pair in zip(yes, no, strict=True)]
    return np.where(condition, array(yes), array(no))


def _operate(operator: ast.AST, *operands: Any) -> np.ndarray:
    if isinstance(operator, ast.Is | ast.IsNot):
        return array((operands[0] is operands[1]) == isinstance(operator, ast.Is))
    if isinstance(operator, ast.In | ast.NotIn):
        found = (number(operands[0]) == number(operands[1])).any(axis=0)
        return found if isinstance(operator, ast.In) else ~found
    if isinstance(operator, ast.Eq | ast.NotEq) and all(isinstance(operand, list) for operand in operands):
        return array(np.array_equal(*operands) == isinstance(operator, ast.Eq))  # two shapes
    if type(operator) not in ARITHMETIC:
        raise Rejection(f"the operator {type(operator).__name__} is not allowed")
    values = [number(operand) for operand in operands]
    try:
        return ARITHMETIC[type(operator)](*values)
    except ValueError:
        raise Rejection(f"the shapes {' and '.join(str(value.shape[:-1]) for value in values)} do not fit") from None


def _index(container: Any, index: Any, name: str) -> Any:
    if isinstance(container, dict):
        return container[index]
    size = len(items(container))
    if isinstance(index, slice):
        if any(abs(bound or 0) > size for bound in (index.start, index.stop)):
            raise Rejection(f"the slice is out of range: {name} has {size} entries")
        return container[index]
    if isinstance(index, list) or array(index).ndim > 1:
        return array([_index(container, each, name) for each in index])
    if not -size <= whole(index) < size:
        raise Rejection(f"index {whole(index)} is out of range: {name} has {size} entries")
    return container[whole(index)]


class _Interpreter:
    def __init__(self) -> None:
        self.line = 0
        self._operations = 0

    def block(self, statements: list[ast.stmt], frame: Frame, path: np.ndarray) -> bool:
        """Run the statements for the transitions on `path`, and say whether all of them have returned."""
        return any(self._statement(statement, frame, path) for statement in statements)

    def _count(self, node: ast.stmt | ast.expr) -> None:
        self.line = node.lineno
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Rejection(f"the program takes over {MAX_OPERATIONS:,} operations; use shorter loops")

    def _statement(self, node: ast.stmt, frame: Frame, path: np.ndarray) -> bool:
        self._count(node)
        match node:
            case ast.Return(value=value):
                frame.returns.append((path, value and self._value(value, frame)))
                return True
            case ast.If():
                return self._branch(node, frame, path)
            case ast.For(target=target, iter=values, body=body, orelse=after):
                for item in items(self._value(values, frame)):
                    self._assign(target, item, frame)
                    if self.block(body, frame, path):
                        return True
                return self.block(after, frame, path)
            case ast.Assign(targets=targets, value=value):
                result = self._value(value, frame)
                for each in targets:
                    self._assign(each, result, frame)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value, frame), frame)
            case ast.AugAssign(target=target, op=operator, value=value):
                self._assign(target, _operate(operator, self._value(target, frame), self._value(value, frame)), frame)
            case ast.FunctionDef(name=name, args=parameters, body=body):
                frame.names[name] = self._function(parameters, body, frame)
            case ast.Import(names=aliases):
                for alias in aliases:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.names[alias.asname or module] = functions.MODULES.get(module)
            case ast.ImportFrom(module=str(module), names=aliases):
                for alias in aliases:
                    frame.names[alias.asname or alias.name] = functions.MODULES.get(module, {}).get(alias.name)
            case ast.Expr(value=value):
                self._value(value, frame)
            case ast.Assert(test=test) if (path & ~truth(self._value(test, frame))).any():
                raise Rejection("the assertion fails; return a number for every input")
            case ast.Raise():
                if path.any():
                    raise Rejection("the program raises an error; return a number for every input")
        return False

    def _branch(self, node: ast.If, frame: Frame, path: np.ndarray) -> bool:
        condition = truth(self._value(node.test, frame))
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
                local[name] = _choose(condition, yes.get(name, UNSET), local.get(name, UNSET))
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
                    raise Rejection(f"cannot unpack {len(values)} entries into {len(targets)} variables")
                for each, item in zip(targets, values, strict=True):
                    self._assign(each, item, frame)

    def _function(self, parameters: ast.arguments, body: list[ast.stmt], outer: Frame) -> Callable[..., Any]:
        names = [parameter.arg for parameter in parameters.args]
        defaults = dict(zip(names[::-1], [self._value(d, outer) for d in parameters.defaults[::-1]], strict=False))

        def call(*arguments: Any, **keywords: Any) -> Any:
            frame = Frame(outer.names.new_child(defaults | dict(zip(names, arguments, strict=False)) | keywords))
            if len(arguments) > len(names) or frame.names.maps[0].keys() != set(names):
                raise Rejection(f"the arguments do not match the parameters ({', '.join(names)})")
            if not self.block(body, frame, ALWAYS):
                raise Rejection("a function can end without `return`; return a value on every path")
            result = frame.returns[-1][1]
            for path, value in frame.returns[-2::-1]:
                result = _choose(path, value, result)
            return result

        return call

    def _value(self, node: ast.expr, frame: Frame) -> Any:
        self._count(node)
        value = partial(self._value, frame=frame)
        match node:
            case ast.Name(id=name):
                if (found := frame.names.get(name, UNSET)) is UNSET:
                    raise Rejection(f"`{name}` has no value on some paths; set it first")
                return found
            case ast.Constant(value=constant):
                return constant if constant is None or isinstance(constant, str) else array(constant)
            case ast.BinOp(left=left, op=operator, right=right):
                return _operate(operator, value(left), value(right))
            case ast.Subscript(value=container, slice=index):
                return _index(value(container), value(index), getattr(container, "id", "the array"))
            case ast.Call(func=function, args=arguments, keywords=keywords):
                given = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                return value(function)(*self._values(arguments, frame), **given)
            case ast.Attribute(value=owner, attr=name):
                if isinstance(holder := value(owner), dict):
                    return (lambda: functions.VIEWS[name](holder)) if name in functions.VIEWS else holder[name]
                if name in functions.PROPERTIES:
                    return functions.PROPERTIES[name](array(holder))
                if name in functions.VIEWS:
                    raise Rejection(f"only a dict has .{name}()")
                return partial(functions.METHODS[name], holder)
            case ast.UnaryOp(op=operator, operand=operand):
                return _operate(operator, value(operand))
            case ast.Compare(left=left, ops=comparisons, comparators=others):
                pairs = zip(comparisons, pairwise(map(value, [left, *others])), strict=True)
                return reduce(np.logical_and, [_operate(comparison, *pair) for comparison, pair in pairs])
            case ast.BoolOp(op=connective, values=[first, *others]):
                result = value(first)
                for other in others:
                    decided = truth(result) == isinstance(connective, ast.Or)
                    if len(decided) > 1 or not decided[0]:
                        result = _choose(decided, result, value(other))
                return result
            case ast.IfExp(test=test, body=yes, orelse=no):
                if len(condition := truth(value(test))) == 1:
                    return value(yes if condition[0] else no)
                return _choose(condition, value(yes), value(no))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(bound and whole(value(bound)) for bound in (lower, upper, step)))
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                return self._values(elements, frame)
            case ast.Dict(keys=keys, values=values):
                return {key and value(key): value(item) for key, item in zip(keys, values, strict=True)}
            case ast.ListComp(elt=element, generators=loops) | ast.GeneratorExp(elt=element, generators=loops):
                return list(self._comprehension(element, loops, Frame(frame.names.new_child())))
            case ast.Lambda(args=parameters, body=body):
                return self._function(parameters, [ast.copy_location(ast.Return(body), body)], frame)
        raise Rejection(f"`{type(node).__name__}` is not allowed here")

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
            conditions = [truth(self._value(test, frame)) for test in loops[0].ifs]
            if any(len(condition) > 1 for condition in conditions):
                raise Rejection("a comprehension cannot filter on the inputs; use `x if condition else 0.0`")
            if all(conditions):
                yield from self._comprehension(element, loops[1:], frame)
