"""The child process that runs a guarded program's top level for the compiler, and reports the values that it leaves."""

import faulthandler
import os
import warnings
from collections import deque
from contextlib import suppress
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import numpy as np

from reflectrl.base.processes.wire import Channel
from reflectrl.programs.runtime.guards import METER, OverLimit, count_entries
from reflectrl.programs.runtime.instrument import FILENAME, compile_guarded, describe_failure, guarded_namespace
from reflectrl.programs.runtime.scripts import start_episode
from reflectrl.programs.runtime.snapshots import contents_of

MAX_SECONDS = 30  # by the clock, for a single call that the guards cannot stop
MAX_NUMBERS = 10_000  # the most entries that the top level may leave for the step


def serve(channel: Channel) -> None:
    """Answer each request with the fields of a `Computed`, until the parent hangs up."""
    warnings.simplefilter("ignore")
    with suppress(EOFError), Path(os.devnull).open("w") as nowhere:
        while True:
            request = channel.receive()
            faulthandler.dump_traceback_later(MAX_SECONDS, exit=True, file=nowhere)
            answer = _run(*request)
            faulthandler.cancel_dump_traceback_later()
            channel.send(answer)


def _run(template: str, constants: list[float], wanted: list[str]) -> dict[str, Any]:
    """Run the top level, and return assignments of the wanted names, or nothing if one cannot be written out."""
    names = {**guarded_namespace(), "__values__": constants}
    try:
        METER.run(exec, compile_guarded(template), names)
        METER.run(start_episode, names, lambda act: act)
    except (Exception, OverLimit) as error:
        return {"failure": describe_failure(error, template), "raises": True}
    left, numbers = {name: names[name] for name in wanted if name in names}, list(constants)
    if count_entries(left) > MAX_NUMBERS:
        return {"failure": f"the top level leaves over {MAX_NUMBERS:,} numbers for the step; keep its arrays small"}
    try:
        lines = [f"{name} = {_text(value, numbers)}" for name, value in left.items()]
    except (TypeError, RecursionError):
        return {"aliased": _aliased({name: value for name, value in names.items() if not name.startswith("__")})}
    text = "\n".join(["import numpy as __np", "from collections import deque as __deque", *lines])
    return {"text": text, "numbers": numbers[len(constants) :], "aliased": _aliased(left)}


def _aliased(variables: dict[str, Any]) -> list[str]:
    """Return the variables, here or in their functions' closures, that reach a container which is reached twice."""
    holders: dict[int, list[str]] = {}
    waiting, seen = list(variables.items()), set()
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, list | dict | deque | np.ndarray):
            base = getattr(value, "base", None)
            holders.setdefault(id(value if base is None else base), []).append(name)
        if id(value) in seen and not isinstance(value, tuple):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType) and value.__code__.co_filename == FILENAME:
            waiting += zip(value.__code__.co_freevars, value.__closure__ or ())
        elif isinstance(value, CellType):
            waiting += [(name, each) for each in contents_of(value)]
        elif isinstance(value, list | tuple | deque | dict):
            waiting += [(name, each) for each in (value.values() if isinstance(value, dict) else value)]
    return sorted({name for names in holders.values() if len(names) > 1 for name in names})


def _text(value: Any, numbers: list[float]) -> str:
    """Return an expression for a value, and append its floats to `numbers`. Raise TypeError if there is none."""
    if isinstance(value, np.ndarray | np.generic):
        array = f"__np.array({_text(np.atleast_1d(value).tolist(), numbers)})"
        return array if value.ndim else f"{array}[0]"
    if isinstance(value, float):
        numbers.append(value)
        return f"__values__[{len(numbers) - 1}]"
    if isinstance(value, int | str | range | None):
        return repr(value)
    if type(value) is dict:
        return "{" + "".join(f"{_text(key, numbers)}: {_text(entry, numbers)}, " for key, entry in value.items()) + "}"
    if type(value) is deque:
        return f"__deque({_text(list(value), numbers)}, {value.maxlen})"
    if type(value) not in (list, tuple):
        raise TypeError
    entries = "".join(f"{_text(entry, numbers)}, " for entry in value)
    return f"[{entries}]" if isinstance(value, list) else f"({entries})"
