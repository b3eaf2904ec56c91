"""Reward code: finding it in a reply, and checking it against the subset that controllers use too."""

import ast
import re
from collections.abc import Iterable

from reflectrl.models.chat import BadReply
from reflectrl.models.replies import read_program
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
