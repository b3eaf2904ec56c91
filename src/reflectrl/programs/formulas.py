"""A real number that follows from a program's constants alone, such as DELAY / DT."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_FUNCTIONS: dict[str, Callable[..., float]] = {"div": operator.truediv, "min": min, "max": max, "rint": round}


class Tuned(NamedTuple):
    place: int  # among the constants

    def value(self, constants: Sequence[float]) -> float | None:
        return constants[self.place]

    def places(self) -> set[int]:
        return {self.place}


class Derived(NamedTuple):
    name: str  # of an operation of the IR
    operands: tuple["Formula | float", ...]

    def value(self, constants: Sequence[float]) -> float | None:
        known = [each.value(constants) if isinstance(each, Formula) else each for each in self.operands]
        return computed(self.name, known)

    def places(self) -> set[int]:
        return {place for each in self.operands if isinstance(each, Formula) for place in each.places()}


Formula = Tuned | Derived
Assumptions = dict[Formula, float | None]  # values that were compiled in, such as the length of a delay line


def computed(name: str, operands: Sequence[float | None]) -> float | None:
    """The result of an operation on reals; None if an operand is unknown, or if it has to be left to run time."""
    function = _FUNCTIONS.get(name) or getattr(math, name, None) or getattr(operator, name, None) or getattr(np, name)
    try:
        return None if None in operands else float(function(*operands))
    except (ArithmeticError, ValueError):
        return None


def all_hold(assumptions: Assumptions, constants: Sequence[float]) -> bool:
    return all(formula.value(constants) == value for formula, value in assumptions.items())
