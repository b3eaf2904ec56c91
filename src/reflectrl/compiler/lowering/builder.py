"""Emitting the IR's statements, while keeping the `State` up to date through branches and loops."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NoReturn

from reflectrl.compiler.ir import (
    Assign,
    Assumptions,
    Derived,
    Expr,
    For,
    If,
    Jump,
    Kind,
    Literal,
    Load,
    Op,
    Return,
    Statement,
    Type,
    Variable,
)
from reflectrl.compiler.lowering.scalars import Unsupported, folded, literal, negate
from reflectrl.compiler.lowering.state import State, Unreachable

MAX_SINGLE_PASSES = 256  # the most passes of a loop that has to be compiled pass by pass
MAX_ROUNDS = 100  # the most rounds for the types in a loop to reach a fixed point
MAX_EFFORT = 50_000  # the most statements and calls that are compiled, over all attempts

Error = type[BaseException]


@dataclass(eq=False)
class Raise(Return):
    """A failure within a `try`, with what Python raises there and what is known at that point."""

    error: Error = Exception
    state: State = field(default_factory=State)

    @property
    def key(self) -> tuple[Error, int]:
        return self.error, self.line


@dataclass
class Arm:
    """One side of a branch, or a loop's body. `end` is the state after it, or None if it never reaches its end."""

    statements: list[Statement] = field(default_factory=list)
    end: State | None = None
    value: Any = None


class Builder:
    """Collects statements and tracks what is known after them. Its subclasses add Python's syntax."""

    def __init__(self, max_passes: int) -> None:
        self.statements: list[Statement] = []
        self.state = State()
        self.line = 0
        self.passes_left = max_passes  # the most passes that a loop may make, given the loops around it
        self.returns: list[State] = []  # the state at each point where the step ends without an error
        self.lengths: set[Variable] = set()
        self.thresholds: set[float] = set()  # numbers at which a list may stop growing
        self.history_depth = 1  # how far back the program reads in lists that only grow
        self.constants: Sequence[float] | None = None  # the constants' values, if results of them may be compiled in
        self.assumptions: Assumptions = {}
        self.texts: list[str] = []
        self.tries = 0  # how many `try` statements enclose this point
        self._jumps: dict[Jump, list[State]] = {}
        self._effort = 0

    def helper(self, name: str, *arguments: Any) -> Any:
        """Inline a function of the prelude."""
        raise NotImplementedError

    def call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Lower a call of a program's own function or of a library function, and return its value."""
        raise NotImplementedError

    def value_of(self, constant: Any) -> Expr:
        """Return a Python number or string as a literal. Strings are numbered in order of first use."""
        if isinstance(constant, int | float):
            return literal(constant)
        if not isinstance(constant, str):
            raise Unsupported("a key must be a text or a number here")
        if constant not in self.texts:
            self.texts.append(constant)
        number = self.texts.index(constant)
        return Literal(number, Type(Kind.TEXT, number, number))

    def count_effort(self) -> None:
        """Count one unit of work, and refuse a program that takes too many."""
        self._effort += 1
        if self._effort > MAX_EFFORT:
            raise Unsupported("the program is too large once its calls and loops are written out")

    def rounded_constant(self, value: Expr, rounding: str) -> Expr | None:
        """Return a real rounded to a literal, if only the tuned constants decide it, or else None.

        The value is recorded as an assumption. This is done only when `constants` is set.
        """
        if self.constants is None or not value.type.formula:
            return None
        formula = Derived(rounding, (value.type.formula,))
        known = self.assumptions[formula] = formula.value(self.constants)
        return None if known is None else literal(int(known))

    def add_threshold(self, bound: Expr) -> None:
        """Note a number that the program compares with, since a growing list may stop at that length."""
        if bound.type.kind <= Kind.REAL and bound.type.exact is not None and math.isfinite(bound.type.exact):
            self.thresholds.update(abs(int(bound.type.exact)) + offset for offset in (-1, 0, 1))

    # Variables

    def load(self, variable: Variable) -> Load:
        return Load(variable, None, self.state.types[variable])

    def assign(self, variable: Variable, value: Expr, index: Expr | None = None) -> None:
        """Emit an assignment, and widen the variable's storage to fit the value."""
        self.count_effort()
        self.statements.append(Assign(variable, index, value, self.line))
        stored = value.type
        variable.kind = max(variable.kind, Kind.INT if stored.kind > Kind.REAL else stored.kind)
        variable.largest = max(variable.largest, -stored.low, stored.high)
        self.state.types[variable] = self.state.types.get(variable, stored) | stored if index else stored

    def copy(self, value: Expr, name: str = "value") -> Expr:
        """Return an expression that keeps the value's present result, whatever is assigned later."""
        if isinstance(value, Literal) or (isinstance(value, Load) and value.variable.values and not value.index):
            return value
        variable = Variable(name)
        self.assign(variable, value)
        return self.load(variable)

    def once(self, value: Any, name: str = "value") -> Any:
        """Return the value in a form that can be used twice without being computed twice."""
        return self.copy(value, name) if isinstance(value, Op) else value

    # Control

    def check(self, test: Expr, error: Error | None = None) -> None:
        """Emit a test that fails at the current line unless it holds. A `try` can catch that only as `error`."""
        if test.type.exact == 0:
            self.fail(error)
        if test.type.exact is None:
            failing = self.arm(lambda: self.fail(error), test, False) if self.tries else Arm([Return(self.line)])
            self.statements.append(If(negate(test), failing.statements, []))
            self.state.assume(test, True)

    def fail(self, error: Error | None = None) -> NoReturn:
        """Fail at the current line, where Python would raise. That ends the step, unless a `try` catches `error`."""
        self.statements.append(
            Raise(self.line, error, self.state.copy()) if self.tries and error else Return(self.line)
        )
        raise Unreachable

    def finish(self) -> NoReturn:
        """End the step with success."""
        self.statements.append(Return())
        self.returns.append(self.state)
        raise Unreachable

    def jump(self, jump: Jump) -> NoReturn:
        self.statements.append(jump)
        self._jumps[jump].append(self.state)
        raise Unreachable

    def arm(self, body: Callable[[], Any], test: Expr | None = None, holds: bool = True) -> Arm:
        """Lower `body` into a separate list of statements, on a copy of the state in which `test` equals `holds`."""
        arm = Arm(end=self.state.copy())
        with self.inside(arm):
            if test:
                self.state.assume(test, holds)
            arm.value = body()
        return arm

    @contextmanager
    def inside(self, arm: Arm) -> Iterator[None]:
        """Send further statements to the end of an arm."""
        assert arm.end
        outer = self.statements, self.state
        self.statements, self.state = arm.statements, arm.end
        try:
            yield
            arm.end = self.state
        except Unreachable:
            arm.end = None
        finally:
            self.statements, self.state = outer

    def branch(self, test: Expr, body: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> None:
        """Emit an `if`, or only one of its sides if the test is already decided."""
        if test.type.exact is None:
            self.join(test, self.arm(body, test, True), self.arm(otherwise, test, False))
        else:
            (body if test.type.exact else otherwise)()

    def join(self, test: Expr, first: Arm, second: Arm) -> None:
        """Emit an `if` of two lowered arms, and merge their states."""
        self.statements.append(If(test, first.statements, second.statements))
        self._continue_from([first.end, second.end])

    def repeat(self, count: Expr, body: Callable[[Expr], Any], name: str = "i", may_jump: bool = False) -> None:
        """Emit a loop. If its passes differ in shape, as when each lengthens a list, lower them one by one."""
        returns = len(self.returns)
        try:
            self.loop(count, body, name)
        except Unsupported:
            if count.type.high > min(MAX_SINGLE_PASSES, self.passes_left):
                raise
            del self.returns[returns:]
            if may_jump or count.type.exact is None:
                return self.loop(count, body, name, widens=False)
            with self._nested(int(count.type.exact), {}):
                for number in range(int(count.type.exact)):
                    body(literal(number))
        return None

    def loop(
        self, count: Expr, body: Callable[[Expr], Any], name: str = "i", usual: int = 0, widens: bool = True
    ) -> None:
        """Emit a loop of `count` passes, lowering its body until the state reaches a fixed point.

        With `widens`, growing ranges jump ahead so that this comes soon. A `while` gives its `usual` number of passes,
        and fails before it reaches `count`.
        """
        most, line = usual or count.type.high, self.line
        if most <= 0:
            return
        if most > self.passes_left:
            raise Unsupported("this loop has no small bound; give it a fixed number of passes")
        count, counter = self.copy(folded(count), "count"), Variable(name, kind=Kind.INT, largest=count.type.high)
        number, entry = Load(counter, None, Type(Kind.INT, 0, int(count.type.high) - 1)), self.state
        try:
            for _ in range(MAX_ROUNDS if widens else int(most)):  # after `most` rounds the state covers every pass
                jumps: dict[Jump, list[State]] = {Jump.BREAK: [], Jump.CONTINUE: []}
                with self._nested(int(most), jumps):
                    arm = self.arm(lambda: body(number))
                ends = [*filter(None, [arm.end]), *jumps[Jump.CONTINUE]]
                wider = reduce(or_, ends, self.state)
                if self.state.covers(wider):
                    break
                self.state = self.state.widened(wider, self.lengths, self.thresholds) if widens else wider
            else:
                if widens:
                    raise Unsupported("this loop passes lists from name to name; use an index instead")
        finally:
            self.state = entry
        self.statements.append(For(counter, count, arm.statements, line if usual else 0))
        self._continue_from([*jumps[Jump.BREAK], *ends * (not usual), entry if count.type.low <= 0 else None])

    @contextmanager
    def _nested(self, passes: int, jumps: dict[Jump, list[State]]) -> Iterator[None]:
        outer = self.passes_left, self._jumps
        self.passes_left, self._jumps = self.passes_left // max(passes, 1), jumps
        try:
            yield
        finally:
            self.passes_left, self._jumps = outer

    def _continue_from(self, ends: list[State | None]) -> None:
        if not any(ends):
            raise Unreachable
        self.state = reduce(or_, filter(None, ends)).copy()
