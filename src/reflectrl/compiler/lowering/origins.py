"""Tracking whether a number is NumPy's where only the running program can tell, as for `max(0.0, obs[0])`.

A division by zero raises for Python's numbers and gives infinity for NumPy's. Lowering asks with `is_numpy`, and
`resolve_origins` then adds a flag beside each variable that the answer depends on.
"""

from dataclasses import replace
from functools import reduce

from reflectrl.compiler.ir import Assign, Expr, For, Home, If, Kind, Load, Op, Origin, Statement, Type, Variable, loads
from reflectrl.compiler.lowering.scalars import FALSE, choose_number, compare, either, literal, with_origin

EITHER, FLAG = Origin.PYTHON | Origin.NUMPY, Type(Kind.BOOL, 0, 1)


def is_numpy(*operands: Expr) -> Expr:
    """Return the test of whether NumPy carries out an operation on these operands."""
    tests = [
        Op("is_numpy", (each,), FLAG) if each.type.origin == EITHER else literal(each.type.origin == Origin.NUMPY)
        for each in operands
    ]
    return next((test for test in tests if test.type.exact), None) or reduce(either, tests, FALSE)


def as_result_of(result: Expr, *operands: Expr) -> Expr:
    """Return the result, marked as NumPy's whenever one of the operands is."""
    return choose_number(is_numpy(*operands), with_origin(result, Origin.NUMPY), with_origin(result, Origin.PYTHON))


def resolve_origins(body: list[Statement]) -> list[Statement]:
    """Return the statements with each `is_numpy` test replaced by flags that are kept up to date."""
    flags: dict[Variable, Variable] = {}

    def flag_of(value: Expr) -> Expr:
        match value:
            case _ if value.type.origin != EITHER:
                return literal(value.type.origin == Origin.NUMPY)
            case Load(variable, index) if variable.home is not Home.CONSTANT:
                flag = Variable(f"{variable.name}_is_numpy", variable.home, variable.size)
                return Load(flags.setdefault(variable, flag), index and plain(index), FLAG)
            case Op("choose", (test, chosen, other)):
                return choose_number(plain(test), flag_of(chosen), flag_of(other))
            case Op("min" | "max" as name, (first, second)):
                takes_second = compare("lt" if name == "min" else "gt", plain(second), plain(first))
                return choose_number(takes_second, flag_of(second), flag_of(first))
            case Op(_, operands):
                return reduce(either, map(flag_of, operands))
        return FALSE

    def plain(value: Expr) -> Expr:
        match value:
            case Op("is_numpy", (inner,)):
                return flag_of(inner)
            case Op("choose", (_, chosen, other)) if with_origin(chosen, other.type.origin) == other:
                return plain(other)
            case Op(_, operands):
                return replace(value, operands=tuple(map(plain, operands)))
            case Load(_, index) if index:
                return replace(value, index=plain(index))
        return value

    def rewritten(statements: list[Statement]) -> list[Statement]:
        result: list[Statement] = []
        for statement in statements:
            match statement:
                case Assign(variable, index, value):
                    own = replace(statement, index=index and plain(index), value=plain(value))
                    if variable not in flags:
                        result.append(own)
                        continue
                    flag, was = flags[variable], flag_of(value)
                    # The assignment must still read the old flag.
                    if any(load.variable is flag for load in loads(own.value)):
                        saved = Variable(flag.name)
                        result += [Assign(saved, None, was), own, Assign(flag, own.index, Load(saved, None, FLAG))]
                    else:
                        result += [Assign(flag, own.index, was), own]
                case If(test, first, second):
                    result.append(If(plain(test), rewritten(first), rewritten(second)))
                case For():
                    result.append(replace(statement, count=plain(statement.count), body=rewritten(statement.body)))
                case _:
                    result.append(statement)
        return result

    while True:
        known, result = len(flags), rewritten(body)
        if len(flags) == known:
            return result
