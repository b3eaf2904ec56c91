"""Python's operators, attributes and indices, each for a whole batch of transitions."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from reflectrl.prof.programs import functions
from reflectrl.prof.programs.functions import Unsupported, array, items, number, whole

ARITHMETIC: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide, ast.Pow: functions.power, ast.MatMult: functions.dot, ast.USub: np.negative,
    ast.UAdd: np.positive, ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or, ast.Not: np.logical_not,
    ast.Invert: np.logical_not, ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater,
    ast.GtE: np.greater_equal, ast.Eq: np.equal, ast.NotEq: np.not_equal,
}  # fmt: skip
UNSET = object()


class OutOfRange(IndexError):
    """Its arguments are the container and the message."""


def choose(condition: np.ndarray, yes: Any, no: Any) -> Any:
    if yes is no:
        return yes
    if yes is UNSET or no is UNSET or callable(yes) or callable(no):
        return UNSET
    if isinstance(yes, list) and isinstance(no, list):
        return [choose(condition, *pair) for pair in zip(yes, no, strict=True)]
    return np.where(condition, array(yes), array(no))


def operate(operator: ast.AST, *operands: Any) -> np.ndarray:
    if isinstance(operator, ast.Is | ast.IsNot):
        return array((operands[0] is operands[1]) == isinstance(operator, ast.Is))
    if isinstance(operator, ast.In | ast.NotIn):
        found = (number(operands[0]) == number(operands[1])).any(axis=0)
        return found if isinstance(operator, ast.In) else ~found
    if isinstance(operator, ast.Eq | ast.NotEq) and all(isinstance(operand, list) for operand in operands):
        return array(np.array_equal(*operands) == isinstance(operator, ast.Eq))  # two shapes
    kinds = {"list" if isinstance(each, list) else "array" if np.ndim(each) > 1 else "number" for each in operands}
    if "list" in kinds and "array" not in kinds:
        raise Unsupported("lists are joined and repeated, not added and multiplied")
    return ARITHMETIC[type(operator)](*map(number, operands))


def attribute(holder: Any, name: str) -> Any:
    if isinstance(holder, functions.Module):
        return holder[name]
    if isinstance(holder, dict | list):
        return partial((functions.DICT_METHODS if isinstance(holder, dict) else functions.LIST_METHODS)[name], holder)
    if name in functions.PROPERTIES:
        return functions.PROPERTIES[name](array(holder))
    return partial(functions.METHODS[name], holder)


def subscript(container: Any, index: Any, name: str) -> Any:
    if isinstance(container, dict):
        return container[index]
    size = len(items(container))
    if isinstance(index, slice):
        if any(abs(bound or 0) > size for bound in (index.start, index.stop)):
            raise OutOfRange(container, f"the slice is out of range: {name} has {size} entries")
        return container[index]
    if isinstance(index, list) or array(index).ndim > 1:
        return array([subscript(container, each, name) for each in index])
    if not -size <= whole(index) < size:
        raise OutOfRange(container, f"index {whole(index)} is out of range: {name} has {size} entries")
    return container[whole(index)]
