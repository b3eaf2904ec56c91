"""A program inside the Python that runs it: a search's runner, and an exported file."""

import ast
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from reflectrl.errors import InputError
from reflectrl.policies.actions import whole_entries
from reflectrl.policies.source import HEADER, array_text, element_text, flat_text
from reflectrl.programs.bundle import runtime_text
from reflectrl.runs.inputs import holds_a_key, neighbours

if TYPE_CHECKING:
    from reflectrl.policies.program import ProgramForm

Neighbours = tuple[tuple[str, str, str], ...]  # for each module: its name, its path from the script's folder, its text

MAX_NEIGHBOURS_CHARACTERS = 5_000_000
END_OF_PROGRAM = "\n\n# The controller ends here. What follows keeps its memory, and fits it to the task's spaces.\n"
# A program that has one of these would disturb the lines around it, or be disturbed by them.
CLASHES = re.compile(r"\b(reset|_step|_memory|_controller|__future__)\b|(?<!def )\bact\(|\b(np|int|float)\s*=[^=]")


def read_neighbours(source: str, file: str) -> Neighbours:
    """The local modules that the user's file imports, as they are now. One that holds a key stays in its folder."""
    found = [(name, module) for name, module in neighbours(source, Path(file)).items() if not holds_a_key(module[1])]
    if sum(len(text) for _, (_, text) in found) > MAX_NEIGHBOURS_CHARACTERS:
        raise InputError(
            f"The modules that {file} imports from its folder hold over {MAX_NEIGHBOURS_CHARACTERS:,} characters, too "
            "many to be stored with it. Install them as a package."
        )
    return tuple(
        (name, Path(os.path.relpath(path, Path(file).parent)).as_posix(), text) for name, (path, text) in found
    )


def runner(form: "ProgramForm") -> str:
    low, high, idle = (array.tolist() for array in form.action_range)
    return f"""{runtime_text()}

__name__ = "reflectrl_runner"
{_adapter(form)}

build = Controller(
    template={form.template!r},
    integers={[constant.integer for constant in form.constants]},
    actions=Actions({low}, {high}, {idle}, {whole_entries(form.action)}),
    adapt=_adapt,
    file={form.file!r},
    neighbours={form.neighbours!r},
    remembers_globally={form.remembers_globally},
).build
"""


def exported(form: "ProgramForm", text: str) -> str:
    """The program as it stands, or, if it must start afresh in each episode, as a text that is run again."""
    if not form.remembers_globally and not CLASHES.search(text):
        return f"""{text}{END_OF_PROGRAM}import numpy as np

_controller = act


def _step(memory, x):
    result = _controller(x.copy(), memory)
{_action_lines(form)}
"""
    future, _, scripts = runtime_text(("scripts",)).partition("\n")
    start = "run_script(_CODE, _FILE, {}, _NEIGHBOURS)" if form.file else "{}\n        exec(_CODE, names)"
    modules = "".join(f"\n    ({name!r}, {path!r}, {_quoted(source)})," for name, path, source in form.neighbours)
    return f"""{future}

# This is run afresh for each episode, so that its global variables start anew.
_PROGRAM = {_quoted(text)}
_FILE = {form.file!r}
# The modules that it imports from its own folder, as they were when it was read.
_NEIGHBOURS = ({modules})
{END_OF_PROGRAM}import numpy as np
{scripts}

_CODE = compile(_PROGRAM, "<program>", "exec", dont_inherit=True)


{_adapter(form)}

def _step(memory, x):
    if not memory:
        names = {start}
        memory.update(act=start_episode(names, _adapt), memory={{}})
    result = memory["act"](x.copy(), memory["memory"])
{_action_lines(form)}
"""


def _quoted(text: str) -> str:
    escaped = re.sub(r"'(?=''|'?\Z)", r"\\'", text.replace("\\", "\\\\"))
    return f"'''\\\n{escaped}'''"


def program_within(text: str) -> tuple[str, str | None, Neighbours] | None:
    """The program in what looks like an exported file, and if it is unchecked, its file and its neighbours."""
    program, found, _ = text.removeprefix(f"{HEADER}\n\n").rpartition(END_OF_PROGRAM)
    if not found:
        return None
    match ast.parse(program).body:
        case [
            ast.ImportFrom(),
            ast.Assign(targets=[ast.Name(id="_PROGRAM")], value=ast.Constant(value=str(quoted))),
            ast.Assign(value=ast.Constant(value=str() | None as file)),
            ast.Assign(value=ast.Tuple() as modules),
        ]:
            return quoted, file, ast.literal_eval(modules)
    return program, None, ()


def _adapter(form: "ProgramForm") -> str:
    """An `act` of one argument gets and gives what the environment does."""
    call = f"act({element_text(form.observation, 'x')})"
    flat = "action" if form.action.template is None else flat_text(form.action, "action")
    return f"""def _adapt(act):
    def adapted(x, memory):
        action = {call}
        return {flat}

    return adapted
"""


def _action_lines(form: "ProgramForm") -> str:
    low, high, idle = map(array_text, form.action_range)
    whole = whole_entries(form.action)
    lines = [f"y = np.clip(np.asarray(result, float).reshape({form.action.size}), {low}, {high})"]
    if any(whole):
        lines.append("y = np.rint(y)" if all(whole) else f"y = np.where({whole}, np.rint(y), y)")
    return "\n".join(f"    {line}" for line in [*lines, f"return np.where(np.isnan(y), {idle}, y)"])
