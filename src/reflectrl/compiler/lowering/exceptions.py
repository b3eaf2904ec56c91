"""Lowering `try` and `raise`.

Within a `try`, a check that fails is a `Raise`, which holds Python's exception and the state at that point. The `try`
turns those that it catches into assignments to a variable, on which the rest of its body is skipped and a handler is
chosen. A failure that is the IR's own, such as a whole number that passes 64 bits, is never caught.
"""

import ast
import builtins
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import NoReturn

import numpy as np

from reflectrl.compiler.ir import Assign, Expr, For, If, Jump, Kind, Load, Statement, Type, Variable, walk
from reflectrl.compiler.lowering.builder import Arm, Builder, Error, Raise
from reflectrl.compiler.lowering.expressions import Expressions
from reflectrl.compiler.lowering.scalars import ZERO, Unsupported, compare, literal
from reflectrl.compiler.lowering.values import Named, Value, Vector

ERRORS: dict[str, Error] = {
    **{name: each for name, each in vars(builtins).items() if isinstance(each, type) and issubclass(each, Exception)},
    **{name: type(name, (BaseException,), {}) for name in ("Return", "Break", "Continue")},  # for `finally`
    "numpy.linalg.LinAlgError": np.linalg.LinAlgError,
}
Codes = dict[tuple[Error, int], int]  # a number from 1 on for each exception and line that a `try` catches


class Exceptions(Expressions):
    """A builder that can also lower `raise` and `try`, whose `finally` has been rewritten."""

    _handling: tuple[Expr, Codes] | None = None  # what the handler that is being lowered has caught

    def run(self, body: Sequence[ast.stmt]) -> None:
        raise NotImplementedError

    def fail(self, error: Error | None = None) -> NoReturn:
        """Fail here. In the prelude only a `raise` says what the function that it stands for would raise."""
        super().fail(None if self.scope.is_prelude else error)

    def raise_(self, node: ast.Raise) -> NoReturn:
        """Lower `raise`. The exception's arguments are not computed, since no handler can read them."""
        named = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        if self.scope.is_prelude and named and self._errors(named) == (NotImplementedError,):
            raise Unsupported("the function does not compile for these arguments; write it with simpler functions")
        if self.tries and named:
            Builder.fail(self, self._errors(named)[0])
        if named is None and self._handling:
            raised, codes = self._handling
            *others, (error, line) = codes
            for other in others:
                self.line = other[1]
                self.check(compare("ne", raised, literal(codes[other])), other[0])
            self.line = line
            self.fail(error)
        self.fail(RuntimeError)

    def try_(self, node: ast.Try, otherwise: Callable[[], None]) -> None:
        """Lower `try`. `otherwise` lowers its `else`."""
        self.tries += 1
        try:
            body = self.arm(partial(self.run, node.body))
        finally:
            self.tries -= 1
        raises = [each for each in walk(body.statements) if isinstance(each, Raise)]
        variable, codes = Variable("raised", kind=Kind.INT, largest=len(raises)), Codes()
        raised, arms = Load(variable, None, Type(Kind.INT, 0, len(raises))), [(0, Arm(end=body.end))]
        if body.end:
            with self.inside(arms[0][1]):
                otherwise()
        for handler in node.handlers:
            self.line, errors = handler.lineno, self._errors(handler.type) if handler.type else (Exception,)
            if own := [each for each in raises if issubclass(each.error, errors) and each.key not in codes]:
                keys = dict.fromkeys(each.key for each in own)
                codes |= (caught := {key: code for code, key in enumerate(keys, len(codes) + 1)})
                arms.append((len(codes), self._handler(handler, own, raised, caught)))

        self.statements += [Assign(variable, None, ZERO), *_skipping(body.statements, raised, codes)]
        *earlier, (_, last) = arms if body.end or not codes else arms[1:]
        chain = last.statements
        for code, arm in reversed(earlier):
            chain = [If(compare("le" if code else "eq", raised, literal(code)), arm.statements, chain)]
        self.statements += chain
        self._continue_from([arm.end for _, arm in arms])

    def _handler(self, node: ast.ExceptHandler, raises: list[Raise], raised: Expr, codes: Codes) -> Arm:
        arm, outer = Arm(end=reduce(or_, (each.state for each in raises)).copy()), self._handling
        self._handling = raised, codes
        try:
            with self.inside(arm):
                self.run(node.body)
        finally:
            self._handling = outer
        return arm

    def _errors(self, node: ast.expr) -> tuple[Error, ...]:
        """Return the exception classes that a name or a tuple stands for."""
        value = self.evaluate(node)
        listed: Sequence[Value] = (value.entries or [None]) if isinstance(value, Vector) else [value]
        if not all(isinstance(each, Named) and each.name in ERRORS for each in listed):
            raise Unsupported("this needs the name of an exception, such as ValueError")
        return tuple(ERRORS[each.name] for each in listed)


def _skipping(body: list[Statement], raised: Load, codes: Codes, is_in_loop: bool = False) -> list[Statement]:
    """Return the statements with each caught `Raise` as an assignment of its code, after which nothing more runs."""
    again, result = partial(_skipping, raised=raised, codes=codes, is_in_loop=is_in_loop), list[Statement]()
    for place, statement in enumerate(body):
        if not any(isinstance(each, Raise) and each.key in codes for each in walk([statement])):
            result.append(statement)
            continue
        match statement:
            case Raise(line):
                noted = Assign(raised.variable, None, literal(codes[statement.key]), line)
                return [*result, noted, Jump.BREAK] if is_in_loop else [*result, noted]
            case If(test, [Raise()] as failing, []) if not is_in_loop:
                return [*result, If(test, again(failing), again(body[place + 1 :]))]
            case If(test, first, second):
                result.append(If(test, again(first), again(second)))
            case For():
                result.append(replace(statement, body=again(statement.body, is_in_loop=True)))
                result += [If(compare("ne", raised, ZERO), [Jump.BREAK], [])] * is_in_loop
        if not is_in_loop:
            return [*result, If(compare("eq", raised, ZERO), again(body[place + 1 :]), [])]
    return result
