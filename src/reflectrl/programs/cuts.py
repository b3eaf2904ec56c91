"""List the ways to shorten a program by removing a constant, a term or a branch, with the code that is then dead."""

import ast
import textwrap
from collections.abc import Container, Iterator
from itertools import islice
from typing import NamedTuple

from reflectrl.programs.constants import find_constants
from reflectrl.programs.editing import segment, spliced, without_dead_code

MAX_WORK = 200_000  # a cap on the cuts considered times the program's characters
MAX_QUOTED = 60  # the most characters of code that a reason quotes


class Cut(NamedTuple):
    """A shorter program, and a sentence that says what was removed."""

    source: str
    reason: str
    constant: str = ""  # the name of the constant that the cut sets to zero, if any


class Size(NamedTuple):
    """Measures of a program's length."""

    nodes: int
    statements: int
    constants: int  # how many times a constant is read
    empty_blocks: int

    @classmethod
    def of(cls, source: str) -> "Size":
        nodes = [*ast.walk(ast.parse(source))]
        return cls(
            len(nodes),
            sum(isinstance(node, ast.stmt) for node in nodes),
            sum(isinstance(node, ast.Name) and node.id.isupper() for node in nodes),
            sum(isinstance(node, ast.Pass) for node in nodes),
        )


def cuts(source: str, tried: Container[str] = ()) -> Iterator[Cut]:
    """Yield the cuts that remove a constant or a statement, except those whose reason is among the `tried`.

    Those that zero a constant come first, and then the others from the outermost code inwards. Each is worked out only
    when it is asked for, since a search has episodes for few.
    """
    clean, tidied = without_dead_code(source), "Removed code that had no effect."
    before, seen = Size.of(clean), set[str]()
    if before != Size.of(source) and tidied not in tried:
        yield Cut(clean, tidied)
    untried = (each for each in _rough_cuts(clean) if each.reason not in tried)
    for cut in islice(untried, MAX_WORK // len(source)):
        after = Size.of(text := without_dead_code(cut.source))
        is_shorter = after.statements < before.statements or after.constants < before.constants
        if is_shorter and after.empty_blocks <= before.empty_blocks and text not in seen:
            seen.add(text)
            yield cut._replace(source=text)


def _rough_cuts(source: str) -> Iterator[Cut]:
    """Yield every cut, before its dead code is removed."""
    for constant in reversed(find_constants(source)):  # a program's main terms tend to be written first
        if constant.low <= 0 <= constant.high and not constant.integer:
            yield Cut(_folded(source, constant.name), f"Dropped {constant.name}.", constant.name)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as operator, right=right):
                yield Cut(spliced(source, node, segment(source, left)), f"Dropped {_quoted(right)}.")
                rest = _negated(source, right) if isinstance(operator, ast.Sub) else segment(source, right)
                yield Cut(spliced(source, node, rest), f"Dropped {_quoted(left)}.")
            case ast.AugAssign():
                yield Cut(spliced(source, node, "pass"), f"Dropped {_quoted(node)}.")
            case ast.IfExp(test=test, body=body, orelse=orelse):
                yield Cut(spliced(source, node, segment(source, orelse)), f"Dropped the case {_quoted(test)}.")
                yield Cut(spliced(source, node, segment(source, body)), f"Kept only the case {_quoted(test)}.")
            case ast.If(test=test, body=body, orelse=orelse):
                yield Cut(_only(source, node, orelse), f"Dropped the case {_quoted(test)}.")
                yield Cut(_only(source, node, body), f"Kept only the case {_quoted(test)}.")


def _folded(source: str, name: str) -> str:
    """Return the source with zero in the constant's place, and the arithmetic on that zero simplified."""
    while True:
        rewrites = ((node, _simpler(source, node, name)) for node in ast.walk(ast.parse(source)))
        node, text = next((pair for pair in rewrites if pair[1]), (None, None))
        if not (text and isinstance(node, ast.expr | ast.stmt)):
            return source
        source = spliced(source, node, text)


def _simpler(source: str, node: ast.AST, name: str) -> str | None:
    """Return simpler text for the node, given that the constant `name` is zero, or None."""
    match node:
        case ast.Name(id=found, ctx=ast.Load()) if found == name:
            return "0.0"
        case ast.Subscript(ctx=ast.Load()) if "[" in name and ast.unparse(node) == name:
            return "0.0"
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=0)):
            return "0.0"
        case ast.BinOp(left=ast.Constant(value=0), op=ast.Mult() | ast.Div()):
            return "0.0"
        case ast.BinOp(op=ast.Mult(), right=ast.Constant(value=0)):
            return "0.0"
        case ast.BinOp(left=kept, op=ast.Add() | ast.Sub(), right=ast.Constant(value=0)):
            return segment(source, kept)
        case ast.BinOp(left=ast.Constant(value=0), op=ast.Add(), right=kept):
            return segment(source, kept)
        case ast.BinOp(left=ast.Constant(value=1), op=ast.Mult(), right=kept):
            return segment(source, kept)
        case ast.BinOp(left=ast.Constant(value=0), op=ast.Sub(), right=kept):
            return _negated(source, kept)
        case ast.AugAssign(op=ast.Add() | ast.Sub(), value=ast.Constant(value=0)):
            return "pass"
    return None


def _only(source: str, branching: ast.If, block: list[ast.stmt]) -> str:
    """Return the source with an `if` or an `elif` replaced by one of its blocks."""
    indent = " " * branching.col_offset
    lines = source.split("\n")[block[0].lineno - 1 : block[-1].end_lineno] if block else ["pass"]
    if block:
        lines[0] = " " * block[0].col_offset + lines[0].encode()[block[0].col_offset :].decode()
    text = textwrap.dedent("\n".join(lines))
    if not segment(source, branching).startswith("elif"):
        text = text.removeprefix("el") if text.startswith("elif ") else text
    elif not text.startswith("elif "):
        text = "else:\n" + textwrap.indent(text, "    ")
    return spliced(source, branching, textwrap.indent(text, indent).lstrip())


def _negated(source: str, node: ast.expr) -> str:
    is_sum = isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Mult | ast.Div)
    is_plain = isinstance(node, ast.Name | ast.Subscript | ast.Call | ast.BinOp) and not is_sum
    return f"-{segment(source, node)}" if is_plain else f"-({segment(source, node)})"


def _quoted(node: ast.AST) -> str:
    return f"`{textwrap.shorten(ast.unparse(node), MAX_QUOTED, placeholder=' ...')}`"
