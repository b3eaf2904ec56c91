"""The typed intermediate representation (IR) of one step of a program.

It has numbers and arrays of fixed size, and no calls or allocation. An operation never fails: wherever Python would
raise, there is an explicit test followed by `Return(line)`.

A `Formula` is a number that follows from the program's tuned constants alone, such as DELAY / DT. Where one decides a
size, its value is compiled in and listed among the program's `assumptions`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, IntEnum, auto
from typing import NamedTuple

import numpy as np

_FUNCTIONS: dict[str, Callable[..., float]] = {"div": operator.truediv, "min": min, "max": max, "rint": round}


class Tuned(NamedTuple):
    """A formula that is one of the tuned constants."""

    place: int  # the index among the program's constants

    def value(self, constants: Sequence[float]) -> float | None:
        return constants[self.place]

    def places(self) -> set[int]:
        return {self.place}


class Derived(NamedTuple):
    """A formula that applies an operation to other formulas and numbers."""

    name: str  # the name of an operation of the IR
    operands: tuple["Formula | float", ...]

    def value(self, constants: Sequence[float]) -> float | None:
        known = [each.value(constants) if isinstance(each, Formula) else each for each in self.operands]
        return computed(self.name, known)

    def places(self) -> set[int]:
        return {place for each in self.operands if isinstance(each, Formula) for place in each.places()}


Formula = Tuned | Derived
Assumptions = dict[Formula, float | None]  # values that were compiled in, such as the length of a delay line


def computed(name: str, operands: Sequence[float | None]) -> float | None:
    """Return the result of an operation on reals, or None if an operand is unknown or the operation raises."""
    function = _FUNCTIONS.get(name) or getattr(math, name, None) or getattr(operator, name, None) or getattr(np, name)
    try:
        return None if None in operands else float(function(*operands))
    except (ArithmeticError, ValueError):
        return None


def all_hold(assumptions: Assumptions, constants: Sequence[float]) -> bool:
    """Return whether code that was compiled under these assumptions is valid for these constants."""
    return all(formula.value(constants) == value for formula, value in assumptions.items())


class Kind(IntEnum):
    """The kind of a scalar. A number converts to any later kind up to REAL. A string is stored as its number."""

    BOOL = auto()
    INT = auto()
    REAL = auto()
    TEXT = auto()
    MIXED = auto()  # a text on one path and a number on another


class Origin(Flag):
    """Whether Python would hold a number as its own type or as NumPy's.

    NumPy's numbers do not raise on division by zero, and its truth values add as `or`.
    """

    PYTHON = auto()
    NUMPY = auto()


@dataclass(frozen=True)
class Type:
    """A kind, and the range of its values. A real is either known exactly or has no bounds, since it may be NaN."""

    kind: Kind
    low: float = -math.inf
    high: float = math.inf
    origin: Origin = Origin.PYTHON
    formula: Formula | None = None  # set for a real that depends only on the tuned constants
    narrower: Kind | None = None  # a kind that Python may hold instead of `kind`, as INT for `max(0, obs[0])`

    @property
    def narrowest(self) -> Kind:
        """The narrowest kind that Python may hold here. It decides the dtype of an array made of such values."""
        return self.narrower or self.kind

    @property
    def exact(self) -> float | None:
        """The value, if only one is possible."""
        return self.low if self.low == self.high else None

    def __or__(self, other: "Type") -> "Type":
        """Return the type of a value that has either of the two types."""
        kinds = {self.kind, other.kind}
        kind = Kind.MIXED if Kind.TEXT in kinds and len(kinds) > 1 else max(kinds)
        low, high = min(self.low, other.low), max(self.high, other.high)
        if kind == Kind.REAL and low != high:
            low, high = -math.inf, math.inf
        formula = self.formula if self.formula == other.formula else None
        narrowest = min(self.narrowest, other.narrowest)
        return Type(kind, low, high, self.origin | other.origin, formula, narrowest if narrowest < kind else None)


class Home(Enum):
    """Where a variable is stored."""

    LOCAL = auto()
    MEMORY = auto()  # kept from step to step, and zero at the start of an episode
    CONSTANT = auto()
    OBSERVATION = auto()
    ACTION = auto()


@dataclass(eq=False)
class Variable:
    """Storage for one number, or for `size` of them. An emitter makes its name legal and unique."""

    name: str
    home: Home = Home.LOCAL
    size: int | None = None
    kind: Kind = Kind.BOOL  # BOOL, INT or REAL: the widest that is ever stored
    largest: float = 0  # the largest magnitude that is ever stored
    values: list["Literal"] = field(default_factory=list)  # the entries, if the variable is a constant


@dataclass(frozen=True)
class Literal:
    """A number that is written in the program."""

    value: float
    type: Type
    parameter: int | None = None  # its place among the policy's parameters, if it may change without compiling again


@dataclass(frozen=True)
class Load:
    """The value of a variable, or of one of its entries."""

    variable: Variable
    index: "Expr | None"  # always within the array
    type: Type  # the type at this point of the program, which may be narrower than the variable's kind


@dataclass(frozen=True)
class Op:
    """An operation. Its operands have one kind, but for the test of `choose`.

    - choose, which evaluates only the side that it chooses; convert; single, which rounds to 32 bits
    - add, sub, mul, neg, abs; div for reals; quot and rem for whole numbers, towards zero
    - bitand, bitor, bitxor for whole numbers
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
    """Stores a value in a variable, or in one of its entries."""

    variable: Variable
    index: Expr | None
    value: Expr
    line: int = 0


@dataclass
class If:
    """Runs `body` if the test holds, and `otherwise` if not."""

    test: Expr
    body: list["Statement"]
    otherwise: list["Statement"]


@dataclass
class For:
    """A loop in which `counter` goes from 0 up to `count`. The body changes neither."""

    counter: Variable
    count: Expr
    body: list["Statement"]
    while_line: int = 0  # the line of the `while` that this stands for, whose test is its first `If` that breaks


class Jump(Enum):
    """Leaves the innermost loop, or goes on to its next pass."""

    BREAK = "break"
    CONTINUE = "continue"


@dataclass
class Return:
    """Ends the step."""

    line: int = 0  # the line at which Python would have raised; 0 once the action is written


Statement = Assign | If | For | Jump | Return


@dataclass(frozen=True)
class Program:
    """One step of a program in the IR."""

    body: list[Statement]
    variables: list[Variable]  # the variables that the body uses, in order of first use
    texts: list[str]  # the program's strings, which the body refers to by index
    assumptions: Assumptions  # the compiled program is valid for all constants that satisfy these

    def at(self, home: Home) -> list[Variable]:
        """Return the variables that are stored there."""
        return [variable for variable in self.variables if variable.home is home]


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Yield every statement, including those inside branches and loops."""
    for statement in statements:
        yield statement
        if isinstance(statement, If | For):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


def inputs_of(statement: Statement) -> list[Expr]:
    """Return the expressions that a statement evaluates itself, without those of its body."""
    match statement:
        case Assign(_, index, value):
            return [value, index] if index else [value]
        case If(test=evaluated) | For(count=evaluated):
            return [evaluated]
    return []


def loads(*expressions: Expr) -> Iterator[Load]:
    """Yield every read of a variable within these expressions."""
    for expression in expressions:
        if isinstance(expression, Op):
            yield from loads(*expression.operands)
        elif isinstance(expression, Load):
            yield expression
            if expression.index:
                yield from loads(expression.index)


def assignments(statements: Iterable[Statement]) -> list[Assign]:
    """Return every assignment, including those inside branches and loops."""
    return [statement for statement in walk(statements) if isinstance(statement, Assign)]


def variables_of(statements: Iterable[Statement]) -> list[Variable]:
    """Return every variable that is read, assigned or used as a counter, in order of first use."""
    found: list[Variable] = []
    for statement in walk(statements):
        found += [load.variable for load in loads(*inputs_of(statement))]
        if isinstance(statement, Assign | For):
            found.append(statement.variable if isinstance(statement, Assign) else statement.counter)
    return list(dict.fromkeys(found))
