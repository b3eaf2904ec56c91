"""Countdown: reach a target with arithmetic on given numbers, each used exactly once."""

import ast
import operator
import random
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from reflectrl.base.errors import InputError
from reflectrl.r3l.tasks.protocol import tagged

OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
ARITHMETIC = re.compile(r"[0-9+\-*/() ]{1,200}")
SPELLINGS = str.maketrans("\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}\n", "*/- ")
DRAWS = 20_000
MAX_TARGET = 100

Puzzle = tuple[tuple[int, ...], int]  # the numbers and the target


def evaluate(expression: str) -> tuple[Fraction, list[int]] | None:
    """Return the exact value and the numbers used, or None unless it is whole-number arithmetic.

    Nothing is executed.
    """
    used: list[int] = []

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int(number)):
                used.append(number)
                return Fraction(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
                return Fraction(OPERATIONS[type(operation)](value(left), value(right)))
        raise SyntaxError

    expression = expression.translate(SPELLINGS).strip()
    try:
        return (value(ast.parse(expression, mode="eval").body), used) if ARITHMETIC.fullmatch(expression) else None
    except (SyntaxError, ZeroDivisionError):
        return None


def _draw(rng: random.Random, count: int, largest: int) -> Puzzle | None:
    """Draw a puzzle, or None if its target is unsuitable.

    The target comes from random operations, so it is solvable.
    """
    numbers = [rng.randint(1, largest) for _ in range(count)]
    target = Fraction(numbers[0])
    for number in numbers[1:]:
        target = rng.choice(list(OPERATIONS.values()))(target, number)
    return (tuple(sorted(numbers)), int(target)) if target.denominator == 1 and 0 < target <= MAX_TARGET else None


class Countdown:
    """A text task of one turn, whose puzzles are drawn once from a fixed seed."""

    rules = (
        "Reach the target with +, -, * and / on the given numbers, using each exactly once. "
        "End your reply with the expression, as in <answer>(1 + 2) * 3</answer>."
    )
    max_turns = 1

    def __init__(self, numbers: int | None = None, largest: int = 50) -> None:
        """Draw puzzles of `numbers` numbers (by default 3 or 4), each from 1 to `largest`."""
        if numbers not in (None, *range(2, 9)) or largest not in range(3, 1001):
            raise InputError("Countdown takes 2 to 8 `numbers`, the `largest` of them 3 to 1,000. Fix --task-kwargs.")
        rng = random.Random(0)
        drawn = (_draw(rng, numbers or rng.choice((3, 4)), largest) for _ in range(DRAWS))
        puzzles = sorted(set(filter(None, drawn)))
        rng.shuffle(puzzles)
        self.heldout_problems, self.train_problems = puzzles[: len(puzzles) // 5], puzzles[len(puzzles) // 5 :]

    def reset(self, problem: Puzzle) -> tuple[Puzzle, str]:
        return problem, f"Numbers: {', '.join(map(str, problem[0]))}. Target: {problem[1]}."

    def step(self, state: Puzzle, reply: str) -> tuple[str, float, bool]:
        numbers, target = state
        result = evaluate((tagged(reply, "answer") or "").partition("=")[0])
        if result is None:
            return "There is no valid expression between <answer> and </answer>.", 0.0, False
        if tuple(sorted(result[1])) != numbers:
            return "That does not use each number exactly once.", 0.0, False
        return ("That is right.", 1.0, True) if result[0] == target else (f"That makes {result[0]}.", 0.0, False)
