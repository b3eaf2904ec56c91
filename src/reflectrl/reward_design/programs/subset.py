"""Reward code: finding it in a reply, and checking it against the subset that controllers use too."""

import ast
import re
import textwrap

from reflectrl.programs.subset import OutsideSubset, check, parse, printable, tidy
from reflectrl.reward_design.programs.functions import Rejection

SIGNATURE = "def reward(obs, action, next_obs)"


def extract_program(reply: str) -> str:
    """The reply's last code block that defines `reward`, or its bare code."""
    reply = "\n".join(map(printable, reply.splitlines()))
    blocks = [block.partition("\n")[2] for block in reply.split("```")[1::2]]
    defining = [block for block in blocks if re.search(r"\bdef reward\b", block)]
    source = textwrap.dedent(defining[-1] if defining else reply).strip()
    return tidy(source if defining else _without_prose(source))


def _without_prose(text: str) -> str:
    """Bare code may stand between sentences, which start at the margin and are not Python."""
    lines = text.split("\n")
    prose = [bool(re.match(r"(?!(def|import|from|class|if|for|while|with) )[^\W\d_]+[ :,.!'][^=]*$", x)) for x in lines]
    definition = next((index for index, line in enumerate(lines) if re.match(r"def reward\b", line)), None)
    if definition is None:
        return text
    try:
        parse(text)
    except OutsideSubset:
        start = max((index + 1 for index in range(definition) if prose[index]), default=0)
        stop = next((index for index in range(definition, len(lines)) if prose[index]), len(lines))
        return "\n".join(lines[start:stop]).strip()
    return text


def check_program(source: str) -> ast.Module:
    """The program's syntax tree, or a `Rejection` that names the line."""
    if not re.search(r"^def reward\b", source, re.MULTILINE):
        raise Rejection(f"there is no `{SIGNATURE}`; answer with that function in one Python code block")
    try:
        return check(source, SIGNATURE)
    except OutsideSubset as error:
        raise Rejection(str(error)) from None


def entries_read(tree: ast.Module) -> list[set[int] | None]:
    """For obs, action and next_obs: the entries that `reward` can read, or None if it takes the array whole."""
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
