"""The files of `runtime` as one text, for a Python that does not have reflectrl."""

import ast
from functools import cache
from importlib.resources import files

FILES = ("library", "guards", "functions", "instrument", "scripts", "controller")  # each uses only earlier ones


@cache
def runtime_text(names: tuple[str, ...] = FILES) -> str:
    """The files in a row, without their docstrings and their imports of each other. Type hints are not evaluated."""
    texts = (files("reflectrl.programs.runtime").joinpath(f"{name}.py").read_text("utf-8") for name in names)
    return "from __future__ import annotations\n" + "\n".join(map(_standing_alone, texts))


def _standing_alone(text: str) -> str:
    docstring, *statements = ast.parse(text).body
    lines = text.split("\n")
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    dropped = [each for each in imports if str(each.module).startswith(("reflectrl", "__future__"))]
    for statement in reversed([docstring, *dropped]):
        del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n" + "\n".join(lines).strip() + "\n"
