"""Edit a program's text and remove its dead code, keeping its comments and layout.

In the analysis of dead code, a place is a variable's name or a dict's key. The order of statements and the scopes of
names are ignored, which can only keep too much.
"""

import ast
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from reflectrl.programs.constants import find_constants, marked_to_keep, replace_nodes

BLOCK_LEFTOVERS = re.compile(r"^( *else:\n)? *pass *(#.*)?\n", re.MULTILINE)


def segment(source: str, node: ast.expr | ast.stmt) -> str:
    """Return the node's own text."""
    return ast.get_source_segment(source, node) or ""


def spliced(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    """Return the source with `text` in the node's place. An expression gets brackets only if it needs them."""
    lines = source.encode().splitlines(keepends=True)  # the tree counts columns in bytes
    last = (node.end_lineno or node.lineno) - 1
    before = b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]).decode()
    after = b"".join([lines[last][node.end_col_offset :], *lines[last + 1 :]]).decode()
    if isinstance(node, ast.stmt):
        return before + text + after
    bracketed = f"{before}({text}){after}"
    options = [before.removesuffix("(") + text + after.removeprefix(")"), before + text + after, bracketed]
    shape = _shape(bracketed)
    return next(each for each in options if _shape(each) == shape)


def without_statements(source: str, statements: Iterable[ast.stmt]) -> str:
    """Return the source with `pass` in the place of each statement. None of them may contain another."""
    for statement in sorted(statements, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        source = spliced(source, statement, "pass")
    return source


def renamed(source: str, names: dict[str, str]) -> str:
    """Return the source with variables and functions renamed in every scope. Attributes and strings stay."""
    tokens = [*tokenize.generate_tokens(io.StringIO(source).readline)]
    lines = source.split("\n")
    for before, token in reversed([*pairwise([tokens[-1], *tokens])]):
        if token.type == tokenize.NAME and token.string in names and before.string != ".":
            (row, start), line = token.start, lines[token.start[0] - 1]
            lines[row - 1] = line[:start] + names[token.string] + line[token.end[1] :]
    return "\n".join(lines)


def without_leftovers(source: str) -> str:
    """Remove the `pass` lines that no block needs, and the runs of blank lines that this leaves."""
    for found in reversed([*BLOCK_LEFTOVERS.finditer(source)]):
        with suppress(SyntaxError):
            ast.parse(shorter := source[: found.start()] + source[found.end() :])
            source = shorter
    return re.sub(r"\n{4,}", "\n\n\n", source).lstrip("\n")


def _shape(source: str) -> str | None:
    """Return a dump of the syntax tree, for comparing two texts, or None if the source is not valid."""
    try:
        return ast.dump(ast.parse(source))
    except SyntaxError:
        return None


MUTATORS = {"append", "extend", "insert", "pop", "popleft", "appendleft", "clear", "setdefault", "update", "fill"}


def without_dead_code(source: str) -> str:
    """Remove the statements, memory and constants on which no action depends, unless they are marked `# keep`."""
    tree = ast.parse(source)
    live, places = _live(tree, marked_to_keep(source, tree))
    source = without_statements(source, _outermost_dead(tree, live))
    for statement in reversed(ast.parse(source).body):
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                kept = [pair for pair in zip(names, values, strict=False) if _mentions(pair[0]) & places]
                if len(kept) < len(names) == len(values):
                    sides = (", ".join(segment(source, node) for node in side) for side in zip(*kept, strict=True))
                    source = spliced(source, statement, " = ".join(sides))
    return _without_unread_entries(without_leftovers(source))


def without_unused_constants(source: str) -> str:
    """Remove the tunable constants that no line reads."""
    tree, tuned = ast.parse(source), {each.name.partition("[")[0] for each in find_constants(source)}
    unused = tuned - {
        each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
    }
    assignments = [each for each in tree.body if isinstance(each, ast.Assign | ast.AnnAssign)]
    dead = [each for each in assignments if _changed(each) <= unused and each not in marked_to_keep(source, tree)]
    return _without_unread_entries(without_leftovers(without_statements(source, dead)) if dead else source)


def _without_unread_entries(source: str) -> str:
    """Remove the entries that no line reads from lists of constants, and renumber the others."""
    for name in {each.name.partition("[")[0] for each in find_constants(source) if "[" in each.name}:
        nodes = [*ast.walk(ast.parse(source))]
        uses = [each for each in nodes if isinstance(each, ast.Name) and each.id == name]
        indices = [each.slice for each in nodes if isinstance(each, ast.Subscript) and each.value in uses]
        places = {each: each.value for each in indices if isinstance(each, ast.Constant) and type(each.value) is int}
        lists = [each.value for each in nodes if isinstance(each, ast.Assign) and each.targets[0] in uses]
        match lists:
            case [ast.List(elts=entries) as written] if len(places) == len(uses) - 1:
                read = [place for place in range(len(entries)) if place in places.values()]
                if len(read) == len({*places.values()}) < len(entries) and written.lineno == written.end_lineno:
                    shorter = f"[{', '.join(segment(source, entries[place]) for place in read)}]"
                    renumbered = [(node, str(read.index(place))) for node, place in places.items()]
                    source = replace_nodes(source, [(written, shorter), *renumbered])
    return source


def _live(tree: ast.Module, marked: list[ast.stmt]) -> tuple[set[ast.stmt], set[str]]:
    """Return the statements that affect the action, and the places that they read."""
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    mutated = {place for each in statements for place in _changed(each, in_place=True)}
    writes = {each: _writes(each, mutated) for each in statements}
    writes |= dict.fromkeys(node for each in marked for node in ast.walk(each) if isinstance(node, ast.stmt))
    live, read = set[ast.stmt](), {"act", *(each.name for each in marked if isinstance(each, ast.FunctionDef))}

    def visit(statement: ast.stmt) -> None:
        written, children = writes[statement], _children(statement)
        if not isinstance(statement, ast.FunctionDef) or statement.name in read:
            for child in children:
                visit(child)
        if statement not in live and (written is None or written & read or live.intersection(children)):
            live.add(statement)
            read.update(_mentions(statement, stores=False), (written or set()) & mutated)

    size = -1
    while size < (size := len(live) + len(read)):
        for statement in tree.body:
            visit(statement)
    return live, read


def _writes(statement: ast.stmt, mutated: set[str]) -> set[str] | None:
    """Return the places whose use keeps the statement alive, or None if it must always stay."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in mutated:
            return _changed(statement) | _place(value)  # changing the name may change what it was taken from
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.If() | ast.For() | ast.Pass():
            return _changed(statement)
        case ast.Expr():
            return _changed(statement) or None
        case ast.FunctionDef(name=name):
            return {name}
        case ast.Import(names=names) | ast.ImportFrom(names=names) if names[0].name not in ("*", "annotations"):
            return {each.asname or each.name.partition(".")[0] for each in names}
    return None


def _changed(statement: ast.stmt, in_place: bool = False) -> set[str]:
    """Return the places that the statement assigns or mutates; with `in_place`, only those that it mutates."""
    places = set[str]()
    for node in _own_nodes(statement):
        match node:
            case ast.Name(ctx=ast.Store()) if not in_place and not isinstance(statement, ast.For):
                places |= _place(node)
            case ast.Subscript(ctx=ast.Store()) | ast.Call(func=ast.Attribute(attr="setdefault")):
                places |= _place(node)
            case ast.Call(func=ast.Attribute(attr=method, value=owner)) if method in MUTATORS:
                places |= _place(owner)
    return places


def _place(node: ast.expr) -> set[str]:
    """Return the place that an expression refers to or is a part of."""
    match node:
        case ast.Name(id=name):
            return {name}
        case ast.Subscript(slice=ast.Constant(value=str(key))):
            return {repr(key)}
        case ast.Call(func=ast.Attribute(attr="get" | "setdefault"), args=[ast.Constant(value=str(key)), *_]):
            return {repr(key)}
        case ast.Subscript(value=owner) | ast.Call(func=ast.Attribute(attr="get" | "setdefault", value=owner)):
            return _place(owner)
    return set()


def _mentions(node: ast.AST, stores: bool = True) -> set[str]:
    """Return the places that appear in a node; without `stores`, only those that it reads."""
    nodes = [*_own_nodes(node)]
    stored = {each.slice for each in nodes if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store)}
    names = {each.id for each in nodes if isinstance(each, ast.Name) and (stores or isinstance(each.ctx, ast.Load))}
    texts = [each for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return names | {repr(each.value) for each in texts if stores or each not in stored}


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and its descendants, but not the statements in its blocks."""
    yield node
    for child in ast.iter_child_nodes(node):
        yield from () if isinstance(child, ast.stmt) else _own_nodes(child)


def _children(node: ast.AST) -> list[ast.stmt]:
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt)]


def _outermost_dead(node: ast.AST, live: set[ast.stmt]) -> Iterator[ast.stmt]:
    for child in _children(node):
        yield from _outermost_dead(child, live) if child in live else [child]
