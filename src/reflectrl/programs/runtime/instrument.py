"""Rewrite a checked program so that its loops and calls are counted, and its operators go through the guards."""

from __future__ import annotations
import __future__

import ast
import re
import traceback
from types import CodeType
from typing import Any

import numpy as np

from reflectrl.programs.runtime.functions import bounded_extend, guarded_builtins
from reflectrl.programs.runtime.guards import METER, OPERATORS, OverLimit

FILENAME = "<program>"
_OPERATOR_NAMES = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq",
    ast.NotEq: "ne",
}  # fmt: skip
# A program cannot write a name that starts with two underscores, so it cannot reach or replace these.
_GUARDS = {
    "__tick": METER.tick,
    "__extend": bounded_extend,
    "__key": np.s_,
    **{f"__{name}": function for name, function in OPERATORS.items()},
}


def compile_guarded(source: str) -> CodeType:
    """Compile the rewritten program, with its own line numbers, for `METER.run` in a `guarded_namespace`."""
    tree = ast.fix_missing_locations(_Instrumenter().visit(ast.parse(source)))
    return compile(tree, FILENAME, "exec", __future__.annotations.compiler_flag, dont_inherit=True, optimize=0)


def guarded_namespace() -> dict[str, Any]:
    """Return fresh globals for a guarded program."""
    return {"__name__": __name__, "__builtins__": guarded_builtins(), **_GUARDS}


def describe_failure(error: BaseException, source: str, filename: str = FILENAME) -> str:
    """Return the error's message, after the line of the program that was running."""
    reason = str(error) if isinstance(error, OverLimit) else f"{type(error).__name__}: {error}"
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == filename]
    return at_line(lines[-1], source, reason) if lines else reason[:500]


def at_line(line: int, source: str, reason: str) -> str:
    """Prefix a reason with the number and the text of a line."""
    text = "".join(source.split("\n")[line - 1 : line]).partition("#")[0].strip()
    text = re.sub(r"__values__\[\d+\]", "...", text)
    return f"line {line}, `{text[:100]}`: {reason[:500]}"


def _call(guard: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"__{guard}", ast.Load()), list(arguments), [])


def _is_float(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, float)


class _Instrumenter(ast.NodeTransformer):
    """Adds a tick to each loop pass and call, and replaces operators with calls of their guards."""

    def _count_each_pass(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.copy_location(ast.Expr(_call("tick")), node))
        return node

    visit_For = visit_While = visit_FunctionDef = _count_each_pass

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.ifs.insert(0, _call("tick"))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.body = ast.BoolOp(ast.And(), [_call("tick"), self.visit(node.body)])
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_call("extend", node), node) if node.attr.startswith("extend") else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return self._guarded(node, node.op, node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return self._guarded(node, node.ops[0], node.left, node.comparators[0]) if len(node.ops) == 1 else node

    def _guarded(self, node: ast.expr, operator: ast.AST, left: ast.expr, right: ast.expr) -> ast.expr:
        if _is_float(left) or _is_float(right) or type(operator) not in _OPERATOR_NAMES:
            return node
        return ast.copy_location(_call(_OPERATOR_NAMES[type(operator)], left, right), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """`a[k] += v` becomes three statements, so that `a` and `k` are still evaluated once, and before `v`."""
        self.generic_visit(node)
        target: Any = node.target
        place = target.id if isinstance(target, ast.Name) else "__owner[__place]"
        statements: Any = ast.parse(f"{place} = __i{_OPERATOR_NAMES[type(node.op)]}({place}, 0)").body
        if isinstance(target, ast.Subscript):
            statements[:0] = ast.parse("__owner = 0; __place = __key[0]").body
        for part in (part for statement in statements for part in ast.walk(statement)):
            ast.copy_location(part, node)
        statements[-1].value.args[1] = node.value
        if isinstance(target, ast.Subscript):
            statements[0].value, statements[1].value.slice = target.value, target.slice
        return statements

    def visit_match_case(self, node: Any) -> ast.AST:
        """A pattern such as `1 + 2j` is not an operation, and must stay as it is."""
        pattern, node.pattern = node.pattern, None
        self.generic_visit(node)
        node.pattern = pattern
        return node
