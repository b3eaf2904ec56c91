"""Changing one node of a program in its text."""

import ast
import re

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
