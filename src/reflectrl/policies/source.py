"""Write policies as Python that needs only NumPy: the runner that a worker process executes, and the exported file.

The pieces that all kinds of policy share come first, and then those for programs.
"""

import ast
import os
import re
import textwrap
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.policy import Policy, whole_entries
from reflectrl.policies.supervision import runtime_text, supervisor_text
from reflectrl.programs.runtime.supervisor import TRANSFER_STEPS
from reflectrl.programs.subset import printable
from reflectrl.runs.inputs import holds_a_key, neighbours
from reflectrl.tasks.simulator.stepping import END_OF_RUNTIME
from reflectrl.tasks.spaces import Layout, Part, nest

if TYPE_CHECKING:
    from reflectrl.policies.program import ProgramForm

FILES = ("library", "guards", "functions", "instrument", "scripts", "controller")  # each uses only earlier ones

HEADER = '"""A policy exported by reflectrl. act(observation) returns the action."""'
MAX_COMMENT_LINES = 64


def policy_source(policy: Policy) -> str:
    """Return a module with the policy's `act`, `reset`, `start_from` and `last_status`, which act exactly as its do."""
    form, mend = policy.form, ""
    for entry, allowed in enumerate(form.action.allowed_values):
        if allowed:  # an FMU's enumeration with gaps
            mend += f"    action[{entry}] = min({list(allowed)}, key=lambda item: abs(item - action[{entry}]))\n"
    promise = textwrap.wrap(printable(policy.fail_safe.describe(form.observation, form.action)), 118)
    comment = "".join(f"# {line}\n" for line in promise)
    return f'''{HEADER}

{form.python(policy.params)}

{comment}_memory = {{}}


def reset():
    """Call this at the start of each episode."""
    _memory.clear()


def act(observation):
    """Return the action, once a control period."""
    action = _supervisor(_memory, {flat_text(form.observation, "observation")})
{mend}    return {element_text(form.action, "action")}


def start_from(action, steps={TRANSFER_STEPS}):
    """Take over without a bump from the actuators' present values. The difference fades over this many steps."""
    _supervisor.start_from(_memory, {flat_text(form.action, "action")}, steps)


def last_status():
    """Return how the last step went: "ok", "handled", "holding", "fail-safe" or "failed"."""
    return _memory.get("status", "ok")


{supervisor_text(policy)}

_supervisor = _supervised(_step)
'''


def fail_safe_within(text: str) -> dict[str, Any]:
    """Return the fail-safe that an exported file states, as JSON. Raises ValueError if it states none."""
    if not (found := re.findall(r"(?m)^    fail_safe = (\{.*\})$", text)):
        raise ValueError("the file has no fail-safe")
    return dict(ast.literal_eval(found[-1]))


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
CLASHES = re.compile(
    r"\b(reset|start_from|last_status|_step|_memory|_controller|_supervis(or|ed)|__future__)\b|(?<!def )\bact\("
    r"|\b(np|int|float)\s*=[^=]"
)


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
    low, high, _ = (array.tolist() for array in form.action_range)
    return f"""{runtime_text(FILES)}{END_OF_RUNTIME}
__name__ = "reflectrl_runner"
{_adapter(form)}

build = Controller(
    template={form.template!r},
    integers={[constant.integer for constant in form.constants]},
    actions=Actions({low}, {high}, {whole_entries(form.action)}),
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
    """Return the lines that clip and round a program's result."""
    low, high, _ = map(array_text, form.action_range)
    whole = whole_entries(form.action)
    lines = [f"y = np.clip(np.asarray(result, float).reshape({form.action.size}), {low}, {high})"]
    if any(whole):
        lines.append("y = np.rint(y)" if all(whole) else f"y = np.where({whole}, np.rint(y), y)")
    return "\n".join(f"    {line}" for line in [*lines, "return y"])
