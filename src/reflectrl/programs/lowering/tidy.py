"""Dropping what cannot change the action: lowering assigns many flags and copies that nothing goes on to read."""

from dataclasses import replace

from reflectrl.programs.ir import (
    Assign,
    For,
    Home,
    If,
    Jump,
    Load,
    Statement,
    Variable,
    inputs_of,
    loads,
    walk,
)
from reflectrl.programs.lowering.scalars import negate


def tidied(body: list[Statement], kept: set[Variable]) -> list[Statement]:
    while True:
        read = kept | {
            load.variable
            for statement in walk(body)
            for load in loads(*inputs_of(statement))
            if not (isinstance(statement, Assign) and statement.variable is load.variable)
        }
        shorter = _pruned(body, read)
        if len(list(walk(shorter))) == len(list(walk(body))):
            return shorter
        body = shorter


def _pruned(body: list[Statement], read: set[Variable]) -> list[Statement]:
    kept: list[Statement] = []
    for statement in body:
        match statement:
            case Assign(variable, index, Load(source, at)) if (variable, index) == (source, at):
                pass
            case Assign(variable) if variable not in read and variable.home is not Home.ACTION:
                pass
            case If(test, first, second):
                first, second = _pruned(first, read), _pruned(second, read)
                if first or second:
                    kept.append(If(test, first, second) if first else If(negate(test), second, []))
            case For(body=inner):
                inner = _pruned(inner, read)
                if not all(isinstance(each, If | Jump) for each in walk(inner)):
                    kept.append(replace(statement, body=inner))
            case _:
                kept.append(statement)
    return kept
