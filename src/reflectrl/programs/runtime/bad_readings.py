"""Choose the action for an observation that holds NaN or infinity, when the program tests some of its readings."""

import sys
from collections import deque
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np


def answer_bad_reading(step: Any, memory: Any, x: Any, idle: Any, caught: Any, inside: Any) -> Any:
    """Return the program's action, but idle in each entry that depends on a bad reading that it does not test for.

    To find that out, the step is tried with other values in that reading's place. The step's changes to the memory are
    kept only if they are the same each time, with no new NaN or infinity. The exported C does the same.
    """
    kinds = np.isnan(x) * 1 + (x == np.inf) * 2 + (x == -np.inf) * 4
    is_untested = kinds & ~np.array(caught) != 0
    saved = [(part, _contents(part)) for part in _parts(memory)]
    bad_before = _count_bad(_numbers(memory))

    def undo() -> None:
        for part, contents in saved:
            _restore(part, contents)

    def attempt(values: Any) -> Any:
        undo()
        try:
            with np.errstate(all="ignore"):
                return np.array(step(memory, values), float), _numbers(memory)
        except Exception as error:
            return getattr(error, "partial", np.full(len(idle), np.nan)), []

    tried = [attempt(np.where(is_untested, inside, x))] if is_untested.any() else []
    for entry in np.flatnonzero(is_untested):
        for value in (np.inf, -np.inf):
            probe = np.where(is_untested, -value, x)
            probe[entry] = value
            tried.append(attempt(probe))
    action, numbers = attempt(x)
    is_answered = np.all([action == other for other in [action, *(each for each, _ in tried)]], axis=0)
    is_same = all(repr(other) == repr(numbers) for _, other in tried)
    if not (is_answered.all() and is_same and _count_bad(numbers) <= bad_before):
        undo()
    return np.where(is_answered, action, idle)


def _parts(memory: Any) -> Any:
    """Return every object that the program can change: containers, instances, and its own functions' variables."""
    found, waiting = {}, [memory]
    while waiting:
        part = waiting.pop()
        if id(part) in found or isinstance(part, (int, float, str, np.generic)):
            continue
        found[id(part)] = part
        if isinstance(part, dict):
            waiting += [value for key, value in part.items() if not str(key).startswith("__")]
        elif isinstance(part, (list, tuple, deque)):
            waiting += part
        elif isinstance(part, MethodType):
            waiting += [part.__self__, part.__func__]
        elif isinstance(part, FunctionType):
            if _is_own(part.__globals__):
                waiting += [part.__globals__, part.__defaults__, vars(part)]
            waiting += part.__closure__ or ()
        elif type(part).__name__ == "cell":
            waiting += _contents(part)
        elif isinstance(part, ModuleType):
            waiting += [vars(part)] if _is_own(vars(part)) else []
        elif hasattr(part, "__dict__") and not isinstance(part, type):
            waiting.append(vars(part))
    return list(found.values())


def _is_own(names: Any) -> bool:
    """Return whether these globals are the program's or a local module's, and not a library's."""
    name = names.get("__name__")
    is_ours = "METER" in names or "_memory" in names  # the runner, or the exported file
    return name == "reflectrl_controller" or not (is_ours or name in sys.modules)


def _contents(part: Any) -> Any:
    """Return a shallow copy of an object's contents, for `_restore`."""
    if isinstance(part, (dict, list, deque, set, np.ndarray)):
        return part.copy()
    try:
        return [part.cell_contents] if type(part).__name__ == "cell" else None
    except ValueError:  # an empty cell
        return []


def _restore(part: Any, contents: Any) -> None:
    if isinstance(part, (dict, set)):
        part.clear()
        part.update(contents)
    elif isinstance(part, (list, deque)):
        part.clear()
        part.extend(contents)
    elif isinstance(part, np.ndarray):
        if part.flags.writeable:
            part[...] = contents
    elif contents:
        part.cell_contents = contents[0]


def _numbers(memory: Any) -> Any:
    """Return every number and string that the program remembers."""
    found: list[Any] = []
    values: Any
    for part in _parts(memory):
        if isinstance(part, dict):
            values = [value for key, value in part.items() if key not in ("audit_in", "inf", "nan")]
        elif isinstance(part, np.ndarray):
            values = part.ravel().tolist()
        else:
            values = part if isinstance(part, (list, tuple, deque)) else _contents(part) or ()
        found += [value for value in values if isinstance(value, (int, float, str, np.generic))]
    return found


def _count_bad(numbers: Any) -> int:
    return sum(not np.isfinite(each) for each in numbers if isinstance(each, (float, np.floating)))
