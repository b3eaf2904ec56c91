"""Finds a reward program in a reply, checks it against the subset that controllers use too, and tunes its constants.

The tuning is our addition: the paper leaves the constants to the model alone.
"""

import ast
import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import numpy as np

from reflectrl.models.chat import BadReply
from reflectrl.models.replies import read_program
from reflectrl.programs.constants import Constant, named_numbers, replace_nodes
from reflectrl.programs.subset import OutsideSubset, check, tidy

SIGNATURE = "def reward(obs, action, next_obs)"


class Rejection(ValueError):
    """A reward program cannot be used. The message says why, for the model that wrote it."""


def extract_program(reply: str, known: Iterable[str] = ()) -> str:
    """Return the program in a reply, passing over any that is already `known`.

    A reply without a program is returned whole, so that it is rejected and listed like any other.
    """
    try:
        return tidy(read_program(reply, "reward", known)[0])
    except BadReply:
        return tidy(reply.strip())


def check_program(source: str) -> ast.Module:
    """Return the program's syntax tree, or raise a `Rejection` that names the line."""
    if not re.search(r"^def reward\b", source, re.MULTILINE):
        raise Rejection(f"there is no `{SIGNATURE}`; answer with that function in one Python code block")
    try:
        return check(source, SIGNATURE)
    except OutsideSubset as error:
        raise Rejection(str(error)) from None


def entries_read(tree: ast.Module) -> list[set[int] | None]:
    """Return the indices that `reward` reads of obs, action and next_obs, or None for one that it uses whole."""
    function = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "reward")
    indices: dict[ast.AST, int] = {}
    for node in ast.walk(function):
        match node:
            case ast.Subscript(value=array, slice=ast.Constant(value=int(index))):
                indices[array] = index
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    uses = [
        [node for node in names if node.id == parameter.arg]
        for parameter in [*function.args.posonlyargs, *function.args.args][:3]
    ]
    return [{indices[node] for node in nodes} if indices.keys() >= set(nodes) else None for nodes in uses]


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
