"""Finding the numbers in a program's memory that count time or grow without bound.

Such numbers work in a short episode, but in C they lose precision or overflow after hours or weeks on a plant.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from reflectrl.compiler.ir import (
    Assign,
    Expr,
    For,
    Home,
    If,
    Jump,
    Kind,
    Load,
    Op,
    Program,
    Statement,
    Variable,
    assignments,
    inputs_of,
    loads,
    walk,
)
from reflectrl.programs.subset import OutsideSubset

FLOAT_COUNTS_TO = 2**24
LARGE_FACTOR = 10**6  # a count of 1 kHz steps, times this, stays within 64 bits for over a century
TRIGONOMETRIC = {"sin", "cos", "tan"}  # their results are small, however large the argument
PERIODIC = TRIGONOMETRIC | {"fmod", "remainder"}
SUMS = {"add", "sub", "convert", "choose"}


def _parts(value: Expr, stop: Iterable[str] = ()) -> Iterator[Expr]:
    """Yield a value and the parts that its magnitude depends on, not going into operations named in `stop`."""
    if value.type.kind != Kind.BOOL:
        yield value
        if isinstance(value, Op) and value.name not in stop:
            yield from (part for operand in value.operands for part in _parts(operand, stop))


def _reads(value: Expr, stop: Iterable[str] = ()) -> set[Variable]:
    return {part.variable for part in _parts(value, stop) if isinstance(part, Load)}


def _operations(value: Expr) -> Iterator[Op]:
    if isinstance(value, Op):
        yield value
        yield from (op for operand in value.operands for op in _operations(operand))


class Clocks:
    """A data-flow analysis of one program's clocks and counters.

    `unbounded` lists the remembered numbers that are only ever added to. `timed` holds the clocks, and every variable
    whose magnitude follows from one.
    """

    def __init__(self, program: Program) -> None:
        self._body, self._assignments = program.body, assignments(program.body)
        self._sensed = self._fed_by(program.at(Home.OBSERVATION))
        large = [each for each in program.at(Home.MEMORY) if each.kind == Kind.REAL or each.largest > FLOAT_COUNTS_TO]
        self._cycles = {each: self._cycle(each) for each in large}
        self.unbounded = [each for each, cycle in self._cycles.items() if cycle and self._only_sums(cycle)]
        clocks = [each for each, cycle in self._cycles.items() if cycle and each not in self._sensed]
        clocks += [each for each in self.unbounded if self.periodic_line([each])]
        self.timed = self._fed_by(clocks, TRIGONOMETRIC)

    def is_timed(self, value: Expr) -> bool:
        """Return whether a value's magnitude follows from a clock."""
        return bool(_reads(value, TRIGONOMETRIC) & self.timed)

    def is_sensed(self, value: Expr) -> bool:
        """Return whether a value follows from the observation."""
        return bool(_reads(value) & self._sensed)

    def needing_double(self) -> set[Variable]:
        """Return the clocks, what follows from them, and the constants that scale or bound them."""
        operations = (op for each in walk(self._body) for value in inputs_of(each) for op in _operations(value))
        timed = [op for op in operations if any(map(self.is_timed, op.operands))]
        beside = {each for op in timed for operand in op.operands for each in _reads(operand)}
        found = self.timed | (self._feeding(self.timed | beside) - self._sensed)
        return {each for each in found if each.kind == Kind.REAL and each.home is not Home.ACTION}

    def periodic_line(self, clocks: Iterable[Variable]) -> int:
        """Return the first line that needs the low digits of one of these clocks, or 0 if none does.

        That is where a clock enters a sine or a remainder, or where two of its values are subtracted.
        """
        fed, line = self._fed_by(clocks, PERIODIC), 0
        is_clock = not fed & self._sensed
        for statement in walk(self._body):
            line = getattr(statement, "line", 0) or line
            for op in (op for value in inputs_of(statement) for op in _operations(value)):
                timed = [each.type.kind == Kind.REAL and bool(_reads(each, PERIODIC) & fed) for each in op.operands]
                if timed[0] and (op.name in PERIODIC or (is_clock and op.name == "sub" and timed[1])):
                    return line or 1
        return 0

    def require_lasting(self) -> None:
        """Raise `OutsideSubset` at a line that would fail in C after a long time, though Python goes on."""
        growing = self._fed_by(self.unbounded, PERIODIC | {"rem", "min"})
        for statement in walk(self._body):
            if isinstance(statement, For) and statement.while_line and self._counts_off(statement, growing):
                reason = "this `while` takes longer at every step, since it counts off a number that grows for ever"
                raise OutsideSubset(f"{reason}; use %, or remember the wrapped value", statement.while_line)
            if isinstance(statement, Assign) and any(_overflows(op, growing) for op in _operations(statement.value)):
                reason = "this product of a count that grows for ever will pass 64 bits"
                raise OutsideSubset(f"{reason}; use floats, or wrap the count with %", statement.line)

    def _counts_off(self, loop: For, growing: set[Variable]) -> bool:
        """Return whether a `while` steps a number towards one that grows, and starts over at the next step."""
        ends = [each for each in loop.body if isinstance(each, If) and Jump.BREAK in (*each.body, *each.otherwise)]
        tested = {load.variable for end in ends[:1] for load in loads(end.test)}
        changes = assignments(loop.body)
        changed = {each.variable for each in changes}
        stepped = {
            each.variable
            for each in changes
            if isinstance(each.value, Op) and each.value.name in ("add", "sub") and not each.index
            if _reads(each.value) & changed == {each.variable}
        }
        is_kept = any(tested & stepped & cycle for cycle in self._cycles.values())
        return bool(tested & stepped and tested & growing and not is_kept)

    def _fed_by(self, variables: Iterable[Variable], stop: Iterable[str] = ()) -> set[Variable]:
        """Return these variables and all whose values are computed from them."""
        return _reached(
            variables, ((one, each.variable) for each in self._assignments for one in _reads(each.value, stop))
        )

    def _feeding(self, variables: Iterable[Variable]) -> set[Variable]:
        """Return these variables and all from which their values are computed."""
        return _reached(variables, ((each.variable, one) for each in self._assignments for one in _reads(each.value)))

    def _cycle(self, variable: Variable) -> set[Variable]:
        """Return the variables through which its next value is computed from its last; none if it is only copied."""
        cycle = self._fed_by([variable]) & self._feeding([variable])
        parts = (part for each in self._assignments if each.variable in cycle for part in _parts(each.value))
        computed = (part for part in parts if isinstance(part, Op) and part.name not in ("choose", "convert"))
        return cycle if any(_reads(part) & cycle for part in computed) else set()

    def _only_sums(self, cycle: set[Variable]) -> bool:
        """Return whether the variables of a cycle are only added to, and never scaled, clamped or wrapped."""

        def is_free(statements: list[Statement], is_tested: bool) -> bool:
            for each in statements:
                tests = any(load.variable in cycle for load in loads(*inputs_of(each)))
                if isinstance(each, If) and not is_free(each.body + each.otherwise, is_tested or tests):
                    return False
                if isinstance(each, For):
                    is_wrapping = each.while_line and any(one.variable in cycle for one in assignments(each.body))
                    if is_wrapping or not is_free(each.body, is_tested):
                        return False
                if isinstance(each, Assign) and each.variable in cycle:
                    used = [op for op in _operations(each.value) if any(one.variable in cycle for one in loads(op))]
                    if is_tested or any(op.name not in SUMS for op in used):
                        return False
            return True

        return is_free(self._body, False)


def _overflows(op: Op, growing: set[Variable]) -> bool:
    """Return whether this is a product of whole numbers that will pass 64 bits as a count grows."""
    if op.name != "mul" or op.type.kind != Kind.INT:
        return False
    sizes = [max(-each.type.low, each.type.high) for each in op.operands]
    grows = [
        size == math.inf and _reads(each, {"rem"}) & growing for each, size in zip(op.operands, sizes, strict=True)
    ]
    return all(grows) or (any(grows) and LARGE_FACTOR < min(sizes) < math.inf)


def _reached(first: Iterable[Variable], edges: Iterable[tuple[Variable, Variable]]) -> set[Variable]:
    """Return the nodes of a directed graph that can be reached from `first`."""
    following = defaultdict(set)
    for start, end in edges:
        following[start].add(end)
    found, waiting = set[Variable](), list(first)
    while waiting:
        if (variable := waiting.pop()) not in found:
            found.add(variable)
            waiting += following[variable]
    return found
