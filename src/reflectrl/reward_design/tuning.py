"""Tuning a program's constants against the score, which the paper leaves to the model alone."""

import ast
from collections.abc import Callable, Sequence

import numpy as np

MAX_CONSTANTS = 40
MIN_MAGNITUDE = 1e-5  # anything smaller guards a division
PULL = 0.003  # score lost for each squared e-fold that a constant moves: what the model wrote stands until refuted
POPULATION = 10


def tunable_constants(source: str) -> list[ast.Constant]:
    """Numbers written with a decimal point, unless they are exponents or indices."""
    tree = ast.parse(source)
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
        if MIN_MAGNITUDE <= node.value < np.inf
    ]
    return sorted(constants, key=lambda node: (node.lineno, node.col_offset))[:MAX_CONSTANTS]


def with_constants(source: str, constants: Sequence[ast.Constant], values: Sequence[float] | np.ndarray) -> str:
    """The same text, comments included, with other numbers. Three digits keep it readable."""
    lines = source.encode().split(b"\n")  # the tree counts columns in bytes
    for node, value in reversed(list(zip(constants, values, strict=True))):
        line = lines[node.lineno - 1]
        text = repr(float(value if value == node.value else f"{value:.3g}")).encode()
        lines[node.lineno - 1] = line[: node.col_offset] + text + line[node.end_col_offset :]
    return b"\n".join(lines).decode()


def tune(source: str, objective: Callable[[str], float], evaluations: int, seed: int) -> str:
    """Scale the constants by CMA-ES so as to raise `objective`. No sign changes, so each term keeps its meaning."""
    from cmaes import CMA

    constants = tunable_constants(source)
    if not constants:
        return source
    written = np.array([node.value for node in constants])
    optimiser = CMA(np.zeros(max(2, len(written))), sigma=0.7, seed=seed, population_size=POPULATION)
    best, best_value = source, objective(source)
    for _ in range(evaluations // POPULATION):
        tried = []
        for _ in range(POPULATION):
            point = optimiser.ask()
            logs = point[: len(written)]
            variant = with_constants(source, constants, written * np.exp(logs))
            value = objective(variant) - PULL * float(logs @ logs)
            tried.append((point, -value))
            if value > best_value:
                best, best_value = variant, value
        optimiser.tell(tried)
    return best
