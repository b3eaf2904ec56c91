"""Write policies as Python that needs only NumPy: the runner that a worker process executes, and the exported file.

The pieces that all kinds of policy share come first, and then those for programs.
"""

import ast
import os
import re
import textwrap
from collections.abc import Iterable
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Policy, whole_entries
from reflectrl.programs.readings import ReadingTests
from reflectrl.programs.subset import printable
from reflectrl.runs.inputs import holds_a_key, neighbours
from reflectrl.tasks.spaces import Layout, Part, nest

if TYPE_CHECKING:
    from reflectrl.policies.program import ProgramForm

FILES = ("library", "guards", "functions", "instrument", "scripts", "controller")  # each uses only earlier ones


@cache
def runtime_text(names: tuple[str, ...] = FILES) -> str:
    """Return these files of `programs.runtime` as one text, for a Python that does not have reflectrl.

    Their module docstrings and their imports of each other are removed, and type hints are not evaluated.
    """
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


HEADER = '"""A policy exported by reflectrl. act(observation) returns the action."""'
MAX_COMMENT_LINES = 64


def policy_source(policy: Policy) -> str:
    """Return a module that defines `act(observation)` and `reset()`, and acts exactly as the policy does."""
    form, step = policy.form, policy.form.python(policy.params)
    otherwise, promise = array_text(form.action_range.idle), "and is not remembered"
    mend = ""
    if policy.reading_tests:
        step = _with_bad_readings(step, otherwise, policy.reading_tests)
        mend = f"    action = np.where(np.isnan(action), {otherwise}, action)\n"
        otherwise, promise = "_bad_reading(x)", "unless the controller handles it"
    for entry, allowed in enumerate(form.action.allowed_values):
        if allowed:  # an FMU's enumeration with gaps
            mend += f"    action[{entry}] = min({list(allowed)}, key=lambda item: abs(item - action[{entry}]))\n"
    return f'''{HEADER}

{step}

_memory = {{}}


def reset():
    """Call this at the start of each episode."""
    _memory.clear()


def act(observation):
    """An observation that holds NaN or infinity gets the idle action, {promise}."""
    x = {flat_text(form.observation, "observation")}
    action = _step(_memory, x) if np.isfinite(x).all() else {otherwise}
{mend}    return {element_text(form.action, "action")}
'''


def _with_bad_readings(step: str, idle: str, tests: ReadingTests) -> str:
    """Append `_bad_reading(x)` to the step. Its helpers are nested, so that they cannot clash with the program."""
    rule = runtime_text(("bad_readings",)).partition("\n")[2].strip().replace("\n\n\n", "\n\n")
    inside = ", ".join("np.inf" if each == np.inf else repr(each) for each in tests.inside)
    # `_step` must show which entries came out as NaN.
    head, _, last = step.rpartition(f"    return np.where(np.isnan(y), {idle}, y)")
    return f"""{head}    return y
{last}

def _bad_reading(x):
{textwrap.indent(rule, "    ")}

    return answer_bad_reading(_step, _memory, x, {idle}, {tests.caught}, [{inside}])
"""


def array_text(values: Any) -> str:
    array = np.asarray(values)
    if array.ndim == 2:
        return "np.array([\n" + "".join(f"    {row},\n" for row in array.tolist()) + "])"
    return f"np.array({array.tolist()})"


def step_text(parameters: dict[str, str], fixed: dict[str, Any], body: Iterable[str]) -> str:
    """Return the constants and `_step(memory, x)`. The `fixed` arrays are marked, so that a tuner leaves them alone."""
    lines = [f"{name} = {text}" for name, text in parameters.items()]
    lines += [f"{name} = {array_text(array)}  # fixed" for name, array in fixed.items()]
    return "\n".join([*lines, "", "", "def _step(memory, x):", *(f"    {line}" for line in body)]) + "\n"


def runner_text(step: str, dtype: str) -> str:
    """Return a runner, given the text of a step whose constants are read from `params`."""
    body = f"params = np.asarray(params, np.{dtype})\n{step}return _step\n"
    return "import numpy as np\n\n\ndef build(params):\n" + textwrap.indent(body, "    ")


def compiler_text(step: str) -> str:
    """Turn the text of a step into a program that the compiler can lower."""
    return "import numpy as np\n" + step.replace("def _step(memory, x)", "def act(x, memory)")


def described_text(step: str, description: str) -> str:
    """Return the body of an exported file: the step, below a comment that holds the description."""
    lines, comment = description.splitlines(), []
    for line in lines[:MAX_COMMENT_LINES]:
        # Names are the user's text: without control characters they cannot leave the comment.
        visible = printable(line)
        comment += textwrap.wrap(visible, 118, initial_indent="# ", subsequent_indent="#     ", break_on_hyphens=False)
    if len(lines) > MAX_COMMENT_LINES:
        comment.append("# ...")
    return "\n".join(["import numpy as np", "", *comment, step])


def flat_text(layout: Layout, name: str) -> str:
    """Return a NumPy expression that does what `layout.values(name)` does."""
    arrays = [
        f"np.asarray({name}{''.join(f'[{key!r}]' for key in part.path)}, np.float64).reshape({part.size})"
        for part in layout.parts
    ]
    return arrays[0] if len(arrays) == 1 else f"np.concatenate([{', '.join(arrays)}])"


def element_text(layout: Layout, name: str) -> str:
    """Return a NumPy expression that does what `layout.element(name)` does."""
    starts = np.cumsum([0, *(part.size for part in layout.parts)])
    return repr(nest(layout.template, map(partial(_cast, name), layout.parts, starts)))


class _Code(str):
    """A string whose repr has no quotes, so that the repr of a tuple or dict that holds it is code."""

    def __repr__(self) -> str:
        return str(self)


def _cast(name: str, part: Part, start: int) -> _Code:
    if part.kind == "discrete" and not part.shape:
        return _Code(f"int({name}[{start}])")
    values = f"{name}[{start}:{start + part.size}]"
    if part.is_whole:
        values = f"np.rint({values})"
    return _Code(f"{values}.astype({part.dtype!r})" + ("" if len(part.shape) == 1 else f".reshape({part.shape})"))


Neighbours = tuple[tuple[str, str, str], ...]  # for each module: its name, its path from the script's folder, its text

MAX_NEIGHBOURS_CHARACTERS = 5_000_000
END_OF_PROGRAM = "\n\n# The controller ends here. What follows keeps its memory, and fits it to the task's spaces.\n"
# A program that has one of these would disturb the lines around it, or be disturbed by them.
CLASHES = re.compile(r"\b(reset|_step|_memory|_controller|__future__)\b|(?<!def )\bact\(|\b(np|int|float)\s*=[^=]")


def read_neighbours(source: str, file: str) -> Neighbours:
    """Read the local modules that the user's file imports. One that holds an API key is left out."""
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
    """Return a program's runner: the runtime's text, and a `Controller` for this program."""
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
    """Return the body of a program's exported file.

    The program is included as it is, unless it keeps global state or its names clash with ours. Then it is included as
    a string, which is executed again for each episode.
    """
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
    """Extract the program from an exported file, with its path and local modules if it is outside the subset."""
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
    """Return `_adapt`, which wraps an `act` of one argument that uses the environment's own types."""
    call = f"act({element_text(form.observation, 'x')})"
    flat = "action" if form.action.template is None else flat_text(form.action, "action")
    return f"""def _adapt(act):
    def adapted(x, memory):
        action = {call}
        return {flat}

    return adapted
"""


def _action_lines(form: "ProgramForm") -> str:
    """Return the lines that clip and round a program's result, and replace NaN with the idle action."""
    low, high, idle = map(array_text, form.action_range)
    whole = whole_entries(form.action)
    lines = [f"y = np.clip(np.asarray(result, float).reshape({form.action.size}), {low}, {high})"]
    if any(whole):
        lines.append("y = np.rint(y)" if all(whole) else f"y = np.where({whole}, np.rint(y), y)")
    return "\n".join(f"    {line}" for line in [*lines, f"return np.where(np.isnan(y), {idle}, y)"])
