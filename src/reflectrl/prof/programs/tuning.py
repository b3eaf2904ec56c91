"""Tuning a reward program's constants against its score, which the paper leaves to the model alone."""

import ast
import math
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from reflectrl.programs.constants import Constant, named_numbers, replace_nodes

MAX_CONSTANTS = 40
MIN_MAGNITUDE = 1e-5  # a smaller constant is taken to guard a division, and is not tuned
CHANGE_PENALTY = 0.003  # score lost per squared log of the factor by which a constant changes
POPULATION = 10


def tunable_constants(source: str) -> list[ast.Constant]:
    """Return the program's float literals, but not exponents, indices or constants marked `# fixed`."""
    tree, named = ast.parse(source), _named(source)
    fixed = set()
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(op=ast.Pow(), right=part) | ast.Subscript(slice=part) | ast.FormattedValue(value=part):
                fixed |= set(ast.walk(part))
            case ast.Call(func=function, args=[_, part]) if ast.unparse(function).endswith(("pow", "power", "norm")):
                fixed |= set(ast.walk(part))
    constants = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, float) and node not in fixed
        if MIN_MAGNITUDE <= node.value < np.inf and named.get(_end(node), True)
    ]
    return sorted(constants, key=lambda node: (node.lineno, node.col_offset))[:MAX_CONSTANTS]


def with_constants(source: str, constants: Sequence[ast.Constant], values: Sequence[float] | np.ndarray) -> str:
    """Return the source with these values for its constants, each kept within its marked range.

    A changed value is rounded to three digits, so that the program stays readable.
    """
    named, texts = _named(source), []
    for node, value in zip(constants, values, strict=True):
        size = float(value if value == node.value else f"{value:.3g}")
        if constant := named.get(_end(node)):
            size = abs(min(max(math.copysign(size, constant.value), constant.low), constant.high))
        texts.append((node, repr(size)))
    return replace_nodes(source, texts)


def _named(source: str) -> dict[tuple[int, int | None], Constant | None]:
    return {_end(node): constant for constant, node in named_numbers(source)}


def _end(node: ast.expr) -> tuple[int, int | None]:
    """Return where a number ends in the text, which is the same with or without its sign."""
    return node.lineno, node.end_col_offset


def tune(source: str, objective: Callable[[str], float], evaluations: int, seed: int) -> str:
    """Return the source with its constants scaled by CMA-ES so as to raise `objective`.

    No sign changes, so each term keeps its meaning. Large changes are penalised.
    """
    from reflectrl.base.cma import CmaEs  # slow to import, and the sandbox never tunes

    constants = tunable_constants(source)
    if not constants:
        return source
    written = np.array([node.value for node in constants])
    optimiser = CmaEs(max(2, len(written)), sigma=0.7, seeds=count(seed), population=POPULATION)
    best, best_value = source, objective(source)
    for _ in range(evaluations // POPULATION):
        losses = []
        for logs in optimiser.ask()[:, : len(written)]:
            variant = with_constants(source, constants, written * np.exp(logs))
            value = objective(variant) - CHANGE_PENALTY * float(logs @ logs)
            losses.append(-value)
            if value > best_value:
                best, best_value = variant, value
        optimiser.tell(losses)
    return best
