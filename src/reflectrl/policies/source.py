"""Policies as Python that needs only NumPy: an exported file, and the pieces that it shares with a search's runner."""

import textwrap
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.programs.bundle import runtime_text
from reflectrl.programs.readings import ReadingTests
from reflectrl.programs.subset import printable
from reflectrl.tasks.spaces import Layout, Part, nest

HEADER = '"""A policy exported by reflectrl. act(observation) returns the action."""'
MAX_COMMENT_LINES = 64


def policy_source(policy: Policy) -> str:
    """A module that defines `act(observation)` and `reset()`, and acts exactly as the policy does."""
    form, step = policy.form, policy.form.python(policy.params)
    otherwise, promise = array_text(form.action_range.idle), "and is not remembered"
    mend = ""
    if policy.reading_tests:
        step = _with_bad_readings(step, otherwise, policy.reading_tests)
        mend = f"    action = np.where(np.isnan(action), {otherwise}, action)\n"
        otherwise, promise = "_bad_reading(x)", "unless the controller handles it"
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
    """The rule is inside a function, so that its names and the program's do not meet."""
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
    """Constants, then `_step(memory, x)`. The `fixed` arrays are marked, so that tuning the file leaves them alone."""
    lines = [f"{name} = {text}" for name, text in parameters.items()]
    lines += [f"{name} = {array_text(array)}  # fixed" for name, array in fixed.items()]
    return "\n".join([*lines, "", "", "def _step(memory, x):", *(f"    {line}" for line in body)]) + "\n"


def runner_text(step: str, dtype: str) -> str:
    """A runner, from the text of a step whose constants read `params`."""
    body = f"params = np.asarray(params, np.{dtype})\n{step}return _step\n"
    return "import numpy as np\n\n\ndef build(params):\n" + textwrap.indent(body, "    ")


def described_text(step: str, description: str) -> str:
    """The body of an exported file, from the text of a step and the policy in words."""
    lines, comment = description.splitlines(), []
    for line in lines[:MAX_COMMENT_LINES]:
        # Names are the user's text: without control characters they cannot leave the comment.
        visible = printable(line)
        comment += textwrap.wrap(visible, 118, initial_indent="# ", subsequent_indent="#     ", break_on_hyphens=False)
    if len(lines) > MAX_COMMENT_LINES:
        comment.append("# ...")
    return "\n".join(["import numpy as np", "", *comment, step])


def flat_text(layout: Layout, name: str) -> str:
    """`layout.values(name)`, as an expression."""
    arrays = [
        f"np.asarray({name}{''.join(f'[{key!r}]' for key in part.path)}, np.float64).reshape({part.size})"
        for part in layout.parts
    ]
    return arrays[0] if len(arrays) == 1 else f"np.concatenate([{', '.join(arrays)}])"


def element_text(layout: Layout, name: str) -> str:
    """`layout.element(name)`, as an expression."""
    starts = np.cumsum([0, *(part.size for part in layout.parts)])
    return repr(nest(layout.template, map(partial(_cast, name), layout.parts, starts)))


class _Code(str):
    """Code that stays code when the tuple or dict around it is printed."""

    def __repr__(self) -> str:
        return str(self)


def _cast(name: str, part: Part, start: int) -> _Code:
    if part.kind == "discrete" and not part.shape:
        return _Code(f"int({name}[{start}])")
    values = f"{name}[{start}:{start + part.size}]"
    if part.is_whole:
        values = f"np.rint({values})"
    return _Code(f"{values}.astype({part.dtype!r})" + ("" if len(part.shape) == 1 else f".reshape({part.shape})"))
