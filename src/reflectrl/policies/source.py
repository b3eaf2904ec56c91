"""Pieces of the Python that policies run as, both in a search and in an exported file."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

MAX_COMMENT_LINES = 64


def array_text(values: Any) -> str:
    array = np.asarray(values)
    if array.ndim == 2:
        return "np.array([\n" + "".join(f"    {row},\n" for row in array.tolist()) + "])"
    return f"np.array({array.tolist()})"


def step_text(constants: dict[str, str], body: Iterable[str]) -> str:
    """Constants, then `step(memory, x)`."""
    assignments = [f"{name} = {value}" for name, value in constants.items()]
    return "\n".join([*assignments, "", "", "def step(memory, x):", *(f"    {line}" for line in body)]) + "\n"


def runner_text(step: str, dtype: str) -> str:
    """A runner, from the text of a step whose constants read `params`."""
    body = f"params = np.asarray(params, np.{dtype})\n{step}return step\n"
    return "import numpy as np\n\n\ndef build(params):\n" + textwrap.indent(body, "    ")


def comment_text(text: str) -> str:
    lines, comment = text.splitlines(), []
    for line in lines[:MAX_COMMENT_LINES]:
        # Names are the user's text: without control characters they cannot leave the comment.
        visible = "".join(character if character.isprintable() else " " for character in line)
        comment += textwrap.wrap(visible, 118, initial_indent="# ", subsequent_indent="#     ", break_on_hyphens=False)
    if len(lines) > MAX_COMMENT_LINES:
        comment.append("# ...")
    return "\n".join(comment) + "\n"
