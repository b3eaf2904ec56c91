"""Rewriting `match`, `finally`, `with` and a loop's `else` into the simpler statements that lowering knows.

A program cannot write a name that starts with two underscores. So such names are free for the variables that a rewrite
needs, and for built-ins that the program may have shadowed.
"""

import ast
import copy
import sys
from collections.abc import Callable
from typing import Any

from reflectrl.compiler.lowering.scalars import Unsupported
from reflectrl.compiler.lowering.scopes import names_in

FLOAT_LIMITS = {"eps": sys.float_info.epsilon, "tiny": sys.float_info.min, "max": sys.float_info.max}
JUMPS = ast.Return | ast.Break | ast.Continue


def simplified(tree: ast.Module, on_line: Callable[[int], None]) -> ast.Module:
    """Return a rewritten copy of a program. `on_line` is told each line, in case that one is refused."""
    if not any(map(_needs_rewriting, ast.walk(tree))):
        return tree
    return ast.fix_missing_locations(_Rewriter(on_line).visit(copy.deepcopy(tree)))


def _needs_rewriting(node: ast.AST) -> bool:
    has_else = isinstance(node, ast.For | ast.While) and bool(node.orelse)
    return has_else or isinstance(node, ast.Try | ast.Match | ast.With | ast.Set) or getattr(node, "attr", 0) == "finfo"


def _parsed(text: str, at: ast.stmt) -> list[Any]:
    """Return the statements of a text, as if they stood on the line of `at`."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return tree.body


class _Rewriter(ast.NodeTransformer):
    """Rewrites each statement after those inside it."""

    def __init__(self, on_line: Callable[[int], None]) -> None:
        self._on_line = on_line

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        self.generic_visit(node)
        for item in node.items:
            match item:
                case ast.withitem(ast.Call(func=function, keywords=modes), None) if "errstate" in ast.unparse(function):
                    if all(getattr(each.value, "value", None) in ("ignore", "warn") for each in modes):
                        continue
            self._on_line(node.lineno)
            raise Unsupported("`with` takes only np.errstate that ignores errors; test the result with np.isfinite")
        return node.body

    def visit_For(self, node: ast.For | ast.While) -> list[ast.stmt]:
        self.generic_visit(node)
        if not node.orelse:
            return [node]
        start, end = _parsed(f"__ran_out_{node.lineno} = True\nif __ran_out_{node.lineno}: pass", node)
        node.body = _Jumps(ast.Break, lambda _: f"__ran_out_{node.lineno} = False\nbreak").replaced(node.body)
        end.body, node.orelse = node.orelse, []
        return [start, node, end]

    visit_While = visit_For

    def visit_Try(self, node: ast.Try) -> ast.Try:
        """Repeat `finally` on each way out. A jump leaves the `try` as an exception that only this one catches."""
        self.generic_visit(node)
        if not (last := node.finalbody):
            return node
        node.finalbody, result = [], f"__result_{node.lineno}"

        def leave(jump: Any) -> str:
            value = ast.unparse(getattr(jump, "value", None) or ast.Constant(None))
            return f"{result} = {value}\n" * isinstance(jump, ast.Return) + f"raise __{type(jump).__name__}"

        ways = {"__Return": f"return {result}", "__Break": "break", "__Continue": "continue", "__Exception": "raise"}
        [outer] = _parsed("try: pass\n" + "".join(f"except {name}: {way}\n" for name, way in ways.items()), node)
        outer.body, outer.orelse = _Jumps(JUMPS, leave).replaced([node] if node.handlers else node.body), last
        raised = names_in(*outer.body)
        outer.handlers = [each for each in outer.handlers if each.type.id in {*raised, "__Exception"}]
        for handler in outer.handlers:
            handler.body[:0] = copy.deepcopy(last)
        return outer

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        for each in ast.walk(node):
            if isinstance(each, ast.Raise) and isinstance(each.exc, ast.Name) and each.exc.id == node.name:
                each.exc = None
        return self.generic_visit(node)

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        rest: list[ast.stmt] = []
        for case in reversed(node.cases):
            self._on_line(case.pattern.lineno)
            captures: dict[str, str] = {}
            tests = [_matches(case.pattern, "__subject", captures)]
            tests += [f"(({name} := {value}), True)[1]" for name, value in captures.items()]
            tests += [f"({ast.unparse(case.guard)})"] if case.guard else []
            [branch] = _parsed(f"if {' and '.join(tests)}: pass", case.pattern)  # type: ignore[arg-type]
            branch.body, branch.orelse = case.body, rest
            rest = [branch]
        return [*_parsed(f"__subject = {ast.unparse(node.subject)}", node), *rest]

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if isinstance(node.ops[-1], ast.In | ast.NotIn) and isinstance(last := node.comparators[-1], ast.Set):
            node.comparators[-1] = ast.Tuple(last.elts, ast.Load())
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        match node.value:
            case ast.Call(ast.Attribute(attr="finfo"), [ast.Name(id="float") | ast.Attribute(attr="float64")]):
                return ast.Constant(FLOAT_LIMITS[node.attr]) if node.attr in FLOAT_LIMITS else node
        return self.generic_visit(node)


class _Jumps(ast.NodeTransformer):
    """Replaces the jumps of some kinds that leave a block, each by the statements of a text."""

    def __init__(self, kinds: Any, text: Callable[[ast.stmt], str], is_in_loop: bool = False) -> None:
        self._kinds, self._text, self._is_in_loop = kinds, text, is_in_loop

    def replaced(self, block: list[Any]) -> list[ast.stmt]:
        self.generic_visit(holder := ast.Module(block, []))
        return holder.body

    def visit(self, node: Any) -> Any:
        if isinstance(node, self._kinds) and (isinstance(node, ast.Return) or not self._is_in_loop):
            return _parsed(self._text(node), node)
        if isinstance(node, ast.For | ast.While):
            return _Jumps(self._kinds, self._text, is_in_loop=True).generic_visit(node)
        return node if isinstance(node, ast.FunctionDef) else self.generic_visit(node)


def _matches(pattern: ast.pattern, subject: str, captures: dict[str, str]) -> str:
    """Return the test of whether `subject` matches, and add what the pattern binds to `captures`."""
    match pattern:
        case ast.MatchValue(value):
            return f"{subject} == {ast.unparse(value)}"
        case ast.MatchSingleton(constant):
            return f"{subject} is {constant}"
        case ast.MatchAs(inner, name):
            captures |= {name: subject} if name else {}
            return _matches(inner, subject, captures) if inner else "True"
        case ast.MatchOr(choices):
            bound: dict[str, str] = {}
            tests = [_matches(each, subject, bound) for each in choices]
            if not bound:
                return f"({' or '.join(tests)})"
        case ast.MatchSequence(items):
            star = next((place for place, each in enumerate(items) if isinstance(each, ast.MatchStar)), len(items))
            length = f"== {len(items)}" if star == len(items) else f">= {len(items) - 1}"
            tests = [f"__isinstance({subject}, __Sequence)", f"__len({subject}) {length}"]
            for place, item in enumerate(items):
                if not isinstance(item, ast.MatchStar):
                    tests.append(_matches(item, f"{subject}[{place - len(items) * (place > star)}]", captures))
                elif item.name:
                    captures[item.name] = f"__list({subject})[{place}:{place + 1 - len(items) or ''}]"
            return f"({' and '.join(tests)})"
    raise Unsupported("this pattern does not compile; use `if`, or one `case` for each alternative")
