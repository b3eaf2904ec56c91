"""Changing a program in its text, so that its comments and layout stay."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable
from itertools import pairwise

BLOCK_LEFTOVERS = re.compile(r"^( *else:\n)? *pass *(#.*)?\n", re.MULTILINE)


def segment(source: str, node: ast.expr | ast.stmt) -> str:
    return ast.get_source_segment(source, node) or ""


def spliced(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    """The source with `text` in the node's place. An expression gets brackets only if it needs them."""
    lines = source.encode().splitlines(keepends=True)  # the tree counts columns in bytes
    last = (node.end_lineno or node.lineno) - 1
    before = b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]).decode()
    after = b"".join([lines[last][node.end_col_offset :], *lines[last + 1 :]]).decode()
    if isinstance(node, ast.stmt):
        return before + text + after
    bracketed = f"{before}({text}){after}"
    options = [before.removesuffix("(") + text + after.removeprefix(")"), before + text + after, bracketed]
    return next(each for each in options if _shape(each) == _shape(bracketed))


def without_statements(source: str, statements: Iterable[ast.stmt]) -> str:
    """With `pass` in the place of each, none of which holds another."""
    for statement in sorted(statements, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        source = spliced(source, statement, "pass")
    return source


def renamed(source: str, names: dict[str, str]) -> str:
    """With other names for variables and functions, in every scope. Attributes and text stay as they are."""
    tokens = [*tokenize.generate_tokens(io.StringIO(source).readline)]
    lines = source.split("\n")
    for before, token in reversed([*pairwise([tokens[-1], *tokens])]):
        if token.type == tokenize.NAME and token.string in names and before.string != ".":
            (row, start), line = token.start, lines[token.start[0] - 1]
            lines[row - 1] = line[:start] + names[token.string] + line[token.end[1] :]
    return "\n".join(lines)


def without_leftovers(source: str) -> str:
    """Without the `pass` lines that no block needs, and the blank lines that they stood between."""
    for found in reversed([*BLOCK_LEFTOVERS.finditer(source)]):
        if _shape(shorter := source[: found.start()] + source[found.end() :]):
            source = shorter
    return re.sub(r"\n{4,}", "\n\n\n", source).lstrip("\n")


def _shape(source: str) -> str | None:
    try:
        return ast.dump(ast.parse(source))
    except SyntaxError:
        return None
