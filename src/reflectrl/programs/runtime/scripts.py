"""Running a user's own file, which may be any Python."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Callable


def run_script(code: CodeType, file: str, names: dict[str, Any]) -> dict[str, Any]:
    """The globals of a fresh run of `code`, for which the modules beside `file` are imported afresh too.

    So nothing is left from an earlier episode, and another folder's modules of the same names are not disturbed.
    """
    folder = Path(file).parent
    neighbours = {path.stem for path in folder.glob("*.py")}
    neighbours |= {path.parent.name for path in folder.glob("*/__init__.py")}
    neighbours -= {"__main__", "numpy"}  # which cannot be imported twice

    def take_out_neighbours() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in neighbours}

    module = sys.modules["reflectrl_controller"] = ModuleType("reflectrl_controller")  # dataclasses look it up
    vars(module).update(names, __file__=file)
    others = take_out_neighbours()
    sys.path.insert(0, str(folder))
    try:
        exec(code, vars(module))
    finally:
        sys.path.remove(str(folder))
        take_out_neighbours()
        sys.modules.update(others)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # for an import inside a function
    return vars(module)


def start_episode(names: dict[str, Any], adapt: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """A program's `act`, after its `reset()` if it has one. `adapt` is for an `act` that takes no memory."""
    if callable(names.get("reset")) and not _parameters(names["reset"]):
        names["reset"]()
    return names["act"] if len(_parameters(names["act"])) > 1 else adapt(names["act"])


def _parameters(function: Any) -> list[inspect.Parameter]:
    """Those that a caller is meant to give: not an option such as `dt=0.1`."""
    given = inspect.signature(function).parameters.values()
    named = [each for each in given if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [each for each in named if each.default is each.empty or each.name == "memory"]
