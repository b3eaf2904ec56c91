"""The typed IR: one step of a controller, as numbers and arrays of fixed size."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, IntEnum, auto
from typing import NamedTuple

import numpy as np

from reflectrl.programs.readings import ReadingTests

# A real number that follows from a program's constants alone, such as DELAY / DT.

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


# The typed IR: one step of a controller, as numbers and arrays of fixed size, with no calls and no allocation.
#
# Whatever Python would raise on is an explicit test, followed by `Return(line)`. An operation itself never fails.


class Kind(IntEnum):
    """A number converts to any later kind up to REAL. A text, such as the name of a mode, is held as its number."""

    BOOL = auto()
    INT = auto()
    REAL = auto()
    TEXT = auto()
    MIXED = auto()  # a text on one path and a number on another


class Origin(Flag):
    """Whose number it may be in Python. NumPy's do not raise on division by zero, and add truth values as `or`."""

    PYTHON = auto()
    NUMPY = auto()


@dataclass(frozen=True)
class Type:
    """A kind, and the range of its values. A real is either known exactly or has no bounds, since it may be NaN."""

    kind: Kind
    low: float = -math.inf
    high: float = math.inf
    origin: Origin = Origin.PYTHON
    formula: Formula | None = None  # of a real that only the tuned constants decide
    narrower: Kind | None = None  # that Python may hold instead of `kind`, as INT for `max(0, obs[0])`

    @property
    def narrowest(self) -> Kind:
        """The narrowest kind that Python may hold here. It decides the dtype of an array made of such values."""
        return self.narrower or self.kind

    @property
    def exact(self) -> float | None:
        return self.low if self.low == self.high else None

    def __or__(self, other: "Type") -> "Type":
        """The type of a value that is one or the other."""
        kinds = {self.kind, other.kind}
        kind = Kind.MIXED if Kind.TEXT in kinds and len(kinds) > 1 else max(kinds)
        low, high = min(self.low, other.low), max(self.high, other.high)
        if kind == Kind.REAL and low != high:
            low, high = -math.inf, math.inf
        formula = self.formula if self.formula == other.formula else None
        narrowest = min(self.narrowest, other.narrowest)
        return Type(kind, low, high, self.origin | other.origin, formula, narrowest if narrowest < kind else None)


class Home(Enum):
    LOCAL = auto()
    MEMORY = auto()  # kept from step to step, and zero at the start of an episode
    CONSTANT = auto()
    OBSERVATION = auto()
    ACTION = auto()


@dataclass(eq=False)
class Variable:
    """Storage for one number, or for `size` of them. Its name is only a wish: an emitter makes it legal and unique."""

    name: str
    home: Home = Home.LOCAL
    size: int | None = None
    kind: Kind = Kind.BOOL  # BOOL, INT or REAL: the widest that is ever stored
    largest: float = 0  # magnitude that is ever stored
    values: list["Literal"] = field(default_factory=list)  # of a constant


@dataclass(frozen=True)
class Literal:
    value: float
    type: Type
    parameter: int | None = None  # its place among the policy's parameters, if it may change without compiling again


@dataclass(frozen=True)
class Load:
    variable: Variable
    index: "Expr | None"  # always within the array
    type: Type  # at this point of the program, which may be narrower than the variable's kind


@dataclass(frozen=True)
class Op:
    """The operands have one kind, but for `convert` and the test of `choose`, which evaluates only what it chooses.

    - add, sub, mul, neg, abs; div for reals; quot and rem for whole numbers, towards zero
    - min and max as in Python; minimum and maximum as in NumPy, where a NaN wins
    - lt, le, gt, ge, eq, ne; not, and, or; isfinite
    - the functions of math.h that are in `MATH`
    """

    name: str
    operands: tuple["Expr", ...]
    type: Type


Expr = Literal | Load | Op

MATH = frozenset([
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign", "cos", "cosh", "erf",
    "erfc", "exp", "exp2", "expm1", "floor", "fmod", "hypot", "log", "log10", "log1p", "log2", "pow", "remainder",
    "rint", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
])  # fmt: skip


@dataclass
class Assign:
    variable: Variable
    index: Expr | None
    value: Expr
    line: int = 0


@dataclass
class If:
    test: Expr
    body: list["Statement"]
    otherwise: list["Statement"]


@dataclass
class For:
    """`counter` goes from 0 up to `count`. The body changes neither."""

    counter: Variable
    count: Expr
    body: list["Statement"]
    while_line: int = 0  # of the `while` that it stands for, whose test is its first `If` that breaks


class Jump(Enum):
    BREAK = "break"
    CONTINUE = "continue"


@dataclass
class Return:
    line: int = 0  # at which Python would have raised; 0 once the action is written


Statement = Assign | If | For | Jump | Return


@dataclass(frozen=True)
class Program:
    body: list[Statement]
    variables: list[Variable]  # that the body uses, in order of first use
    texts: list[str]  # by their numbers
    assumptions: Assumptions  # it holds for all constants that keep these
    reading_tests: ReadingTests | None = None  # of an exported program that handles bad readings itself

    def at(self, home: Home) -> list[Variable]:
        return [variable for variable in self.variables if variable.home is home]


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, If | For):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


def inputs_of(statement: Statement) -> list[Expr]:
    """The expressions that a statement itself evaluates."""
    match statement:
        case Assign(_, index, value):
            return [value, index] if index else [value]
        case If(test=evaluated) | For(count=evaluated):
            return [evaluated]
    return []


def loads(*expressions: Expr) -> Iterator[Load]:
    for expression in expressions:
        if isinstance(expression, Op):
            yield from loads(*expression.operands)
        elif isinstance(expression, Load):
            yield expression
            if expression.index:
                yield from loads(expression.index)


def assignments(statements: Iterable[Statement]) -> list[Assign]:
    return [statement for statement in walk(statements) if isinstance(statement, Assign)]


def variables_of(statements: Iterable[Statement]) -> list[Variable]:
    """Every variable that is read, assigned or counted with, in order of first use."""
    found: list[Variable] = []
    for statement in walk(statements):
        found += [load.variable for load in loads(*inputs_of(statement))]
        if isinstance(statement, Assign | For):
            found.append(statement.variable if isinstance(statement, Assign) else statement.counter)
    return list(dict.fromkeys(found))
