"""The subset of Python that a reward may use, checked on the syntax tree before anything runs.

The check stands on its own, because reward.py is later imported by a full Python: every name, attribute and
import must be on a list, on all paths.
"""

import ast
import builtins
import re
import symtable
import textwrap
import warnings
from collections.abc import Iterator

from reflectrl.reward_design.programs.functions import BUILTINS, METHODS, MODULES, PROPERTIES, VIEWS, Rejection

MAX_CHARACTERS = 20_000
MAX_DEPTH = 100
SIGNATURE = "def reward(obs, action, next_obs)"
STATEMENTS = (
    ast.FunctionDef, ast.Return, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.If, ast.For, ast.Pass, ast.Expr,
    ast.Delete, ast.Assert, ast.Raise, ast.Import, ast.ImportFrom,
)  # fmt: skip
EXPRESSIONS = (
    ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Starred, ast.BinOp, ast.UnaryOp, ast.BoolOp,
    ast.Compare, ast.IfExp, ast.Call, ast.Lambda, ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.GeneratorExp,
    ast.JoinedStr, ast.FormattedValue,
)  # fmt: skip
TOP_LEVEL = (ast.FunctionDef, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom, ast.Expr)
HINT_MODULES = {
    "__future__": {"annotations"},
    "typing": {"Any", "Dict", "Final", "Iterable", "List", "Optional", "Sequence", "Tuple", "Union"},
    "collections.abc": {"Iterable", "Sequence"},
    "numpy.typing": {"ArrayLike", "NDArray"},
}
HINT_ATTRIBUTES = {"ndarray", "floating", "float32", "float64", "typing"}.union(*HINT_MODULES.values())
HINT_NODES = (ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.Constant, ast.BinOp, ast.BitOr, ast.Load)
GLOBAL_NAMES = {*BUILTINS, "dict", "str", "ValueError"}
SELF_TEST = re.compile(r"^if __name__ ?== ?.__main__.:(\n[ \t].*|\n)*\Z", re.MULTILINE)
USUAL_IMPORTS = {"np": "import numpy as np", "math": "import math"}


def printable(line: str) -> str:
    """Without control characters, which could end a comment or hide code from a reader."""
    return "".join(character if character.isprintable() or character == "\t" else " " for character in line)


def extract_program(reply: str) -> str:
    """The reply's last code block that defines `reward`, or its bare code."""
    reply = "\n".join(map(printable, reply.splitlines()))
    blocks = [block.partition("\n")[2] for block in reply.split("```")[1::2]]
    defining = [block for block in blocks if re.search(r"\bdef reward\b", block)]
    source = textwrap.dedent(defining[-1] if defining else reply).strip()[: MAX_CHARACTERS + 1]
    if not defining:
        source = _without_prose(source)
    source = SELF_TEST.sub("", source).rstrip()
    forgotten = [line for name, line in USUAL_IMPORTS.items() if _uses(name, source) and line not in source]
    return "\n".join([*forgotten, *["", ""] * bool(forgotten), source]) + "\n"


def _uses(module: str, source: str) -> bool:
    return bool(re.search(rf"\b{module}\.\w", source))


def _without_prose(text: str) -> str:
    """Bare code may stand between sentences, which start at the margin and are not Python."""
    lines = text.split("\n")
    prose = [bool(re.match(r"(?!(def|import|from|class|if|for|while|with) )[^\W\d_]+[ :,.!'][^=]*$", x)) for x in lines]
    definition = next((index for index, line in enumerate(lines) if re.match(r"def reward\b", line)), None)
    if definition is None:
        return text
    try:
        _parse(text)
    except Rejection:
        start = max((index + 1 for index in range(definition) if prose[index]), default=0)
        stop = next((index for index in range(definition, len(lines)) if prose[index]), len(lines))
        return "\n".join(lines[start:stop]).strip()
    return text


def check_program(source: str) -> ast.Module:
    """The program's syntax tree, or a `Rejection` that names the line."""
    if len(source) > MAX_CHARACTERS:
        raise Rejection(f"the program is over {MAX_CHARACTERS:,} characters long; write a short one")
    if not re.search(r"^def reward\b", source, re.MULTILINE):
        raise Rejection(f"there is no `{SIGNATURE}`; answer with that function in one Python code block")
    tree = _parse(source)
    modules = {
        alias.asname or alias.name.partition(".")[0]: alias.name if alias.asname else alias.name.partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    for node, line in _walk(tree):
        if fault := _fault(node, modules):
            raise Rejection(f"line {line}: {fault}")
    for statement in tree.body:
        if not isinstance(statement, TOP_LEVEL):
            raise Rejection(f"line {statement.lineno}: only imports, constants and functions may be at the top level")
    _check_names(source)
    rewards = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "reward"]
    if len(rewards) != 1 or not 0 <= len(rewards[0].args.args) - 3 <= len(rewards[0].args.defaults):
        raise Rejection(f"define `{SIGNATURE}` once, with these three parameters")
    return tree


def entries_read(tree: ast.Module) -> list[set[int] | None]:
    """For obs, action and next_obs: the entries that `reward` can read, or None if it takes the array whole."""
    function = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "reward")
    indices: dict[ast.AST, int] = {}
    for node in ast.walk(function):
        match node:
            case ast.Subscript(value=array, slice=ast.Constant(value=int(index))):
                indices[array] = index
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    uses = [[node for node in names if node.id == parameter.arg] for parameter in function.args.args[:3]]
    return [{indices[node] for node in nodes} if indices.keys() >= set(nodes) else None for nodes in uses]


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "reward.py", "exec", optimize=0)
            return ast.parse(source)
    except SyntaxError as error:
        raise Rejection(f"line {error.lineno}: {error.msg}") from None
    except (RecursionError, MemoryError, ValueError):
        raise Rejection("the program is nested too deeply; write a simpler one") from None


def _walk(node: ast.AST, line: int = 1, depth: int = 0) -> Iterator[tuple[ast.AST, int]]:
    """Every node outside the type hints, which are checked here."""
    line = getattr(node, "lineno", line)
    if depth > MAX_DEPTH:
        raise Rejection(f"line {line}: the program is nested too deeply; write a simpler one")
    yield node, line
    hint = getattr(node, "annotation", None) or getattr(node, "returns", None)
    for part in ast.walk(hint) if hint else ():
        if not isinstance(part, HINT_NODES) or "__" in getattr(part, "id", "") or _is_unknown_type(part):
            raise Rejection(f"line {line}: use plain type hints, such as float and np.ndarray")
    for child in ast.iter_child_nodes(node):
        if child is not hint:
            yield from _walk(child, line, depth + 1)


def _is_unknown_type(part: ast.AST) -> bool:
    return isinstance(part, ast.Attribute) and part.attr not in HINT_ATTRIBUTES


def _fault(node: ast.AST, modules: dict[str, str]) -> str | None:
    match node:
        case ast.While():
            return "`while` is not allowed, since it may never end; use `for` over a fixed range"
        case ast.stmt() | ast.expr() if not isinstance(node, STATEMENTS + EXPRESSIONS):
            return f"`{type(node).__name__}` is not allowed; use arithmetic, `if`, `for` and local variables"
        case (
            ast.Name(id=name) | ast.Attribute(attr=name) | ast.FunctionDef(name=name) | ast.alias(asname=str(name))
        ) if name.startswith("__"):
            return f"`{name}` is not allowed, nor any name that starts with two underscores"
        case ast.Import(names=aliases):
            refused = [alias.name for alias in aliases if alias.name not in MODULES | HINT_MODULES]
            return f"cannot import {refused[0]}; only numpy and math are allowed" if refused else None
        case ast.ImportFrom(module=module, names=aliases, level=level):
            offered = () if level else (MODULES | HINT_MODULES).get(module or "", ())
            refused = [alias.name for alias in aliases if alias.name not in offered]
            return f"cannot import {refused[0]} from {module}; use the listed functions" if refused else None
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return "entries and attributes cannot be changed; assign to a new local variable"
        case ast.Attribute(value=owner, attr=name):
            root, dot, rest = ast.unparse(owner).partition(".")
            offered = MODULES.get(modules.get(root, "") + dot + rest, METHODS | PROPERTIES | VIEWS)
            return None if name in offered else f"`{ast.unparse(node)[-60:]}` is not among the listed functions"
        case ast.Subscript(slice=ast.Tuple()):
            return "index one axis at a time, as in matrix[i][j]"
        case ast.FunctionDef(decorator_list=[_, *_]):
            return "decorators are not allowed"
        case ast.arguments() if node.vararg or node.kwarg or node.kwonlyargs or node.posonlyargs:
            return "a function takes plain parameters only, without * or /"
    return None


def _check_names(source: str) -> None:
    with warnings.catch_warnings(action="ignore"):
        module = symtable.symtable(source, "reward.py", "exec")
    # A global that shadows a built-in would be that built-in until it is assigned, or after it is deleted.
    own = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    known = GLOBAL_NAMES | {name for name in own if not hasattr(builtins, name)}
    scopes = [module]
    for scope in scopes:
        scopes.extend(scope.get_children())
        for symbol in scope.get_symbols():
            name = symbol.get_name()
            if symbol.is_global() and symbol.is_referenced() and name not in known and not name.startswith("__"):
                fault = "not allowed" if hasattr(builtins, name) else "not defined"
                raise Rejection(f"`{name}` is {fault}; use only obs, action, next_obs and the listed functions")
