"""Write the stubs from which editors and type checkers learn the settings of the public functions.

A stub is its module without bodies and private names, and with each `with_settings` expanded. Run this script after
changing a setting or a public function: a test fails while a stub is stale.
"""

import ast
import importlib
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1] / "src/reflectrl"
MODULES = ("api", "ask_tell")
HEADER = "# Written by scripts/write_stubs.py from {}.py and the settings classes. Do not edit.\n"


def stub_text(module: str) -> str:
    """Return the formatted stub of a module of reflectrl."""
    tree = ast.parse((PACKAGE / f"{module}.py").read_text(encoding="utf-8"))
    tree.body = _declarations(tree.body, importlib.import_module(f"reflectrl.{module}"), depth=1)
    text = HEADER.format(module) + ast.unparse(tree)
    for arguments in (["check", "--fix-only", "--select", "F401,I"], ["format"]):
        command = [sys.executable, "-m", "ruff", *arguments, "--stdin-filename", str(PACKAGE / f"{module}.pyi")]
        text = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    return text


def _declarations(body: list[ast.stmt], owner: Any, depth: int) -> list[ast.stmt]:
    """Return the imports, docstring, annotations and public definitions among the statements of a module or class."""
    kept: list[ast.stmt] = []
    for node in body:
        if isinstance(node, ast.If):  # TYPE_CHECKING
            kept += node.body
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            if node.name.startswith("_") and not node.name.endswith("__"):
                continue
            if isinstance(node, ast.ClassDef):
                node.body = _declarations(node.body, getattr(owner, node.name), depth + 1)
            else:
                _declare_function(node, getattr(owner, node.name), depth)
            kept.append(node)
        elif getattr(node, "module", None) != "__future__":
            kept.append(node)
    return kept


def _declare_function(node: ast.FunctionDef, function: Any, depth: int) -> None:
    if hasattr(function, "__signature__"):
        named = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        node.args.kwarg, node.decorator_list = None, []
        for name, parameter in function.__signature__.parameters.items():
            if name not in named:
                node.args.kwonlyargs.append(ast.arg(name, ast.parse(parameter.annotation, mode="eval").body))
                node.args.kw_defaults.append(ast.parse(repr(parameter.default), mode="eval").body)
    text = function.__doc__ and textwrap.indent(inspect.cleandoc(function.__doc__) + "\n", "    " * depth).lstrip()
    node.body = [ast.Expr(ast.Constant(text + "    " * depth if text else ...))]


if __name__ == "__main__":
    for name in MODULES:
        (PACKAGE / f"{name}.pyi").write_text(stub_text(name), encoding="utf-8")
