"""A policy as a Python file that needs only NumPy and acts identically."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.files import write_atomically
from reflectrl.policies.describe import describe_policy
from reflectrl.policies.policy import LEAK, Policy, PolicyForm
from reflectrl.policies.storage import load_policy
from reflectrl.tasks.spaces import Layout, Part, nest

HEADER = '"""A policy exported by reflectrl. act(observation) returns the action."""'
MAX_COMMENT_LINES = 64


class Source(str):
    """Code that stays code when the tuple or dict around it is printed."""

    def __repr__(self) -> str:
        return str(self)


def export(folder: str | Path, *, out: str | Path = "policy.py") -> Path:
    """Write a search's policy to `out`, as a module that defines `act(observation)`."""
    source, out = policy_source(load_policy(folder)), Path(out)
    try:
        if out.exists() and not out.read_bytes().startswith(HEADER.encode()):
            raise InputError(f"{out} exists and is not an exported policy. Move it, or choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, source)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return out


def policy_source(policy: Policy) -> str:
    form = policy.form
    constants, body = _table(policy) if form.kind == "table" else _network(policy)
    lines = [
        HEADER,
        "",
        "import numpy as np",
        "",
        *_comment(describe_policy(policy).splitlines()),
        *constants,
        "",
        "",
        "def act(observation):",
        *(f"    {line}" for line in [_flatten(form.observation), *body, f"return {_element(form.action)}"]),
    ]
    return "\n".join(lines) + "\n"


def _comment(lines: list[str]) -> Iterable[str]:
    # Names are the user's text: without control characters they cannot leave the comment.
    for line in lines[:MAX_COMMENT_LINES]:
        visible = "".join(character if character.isprintable() else " " for character in line)
        yield from textwrap.wrap(visible, 118, initial_indent="# ", subsequent_indent="#     ")
    if len(lines) > MAX_COMMENT_LINES:
        yield "# ..."


def _array(values: Any) -> str:
    array = np.asarray(values)
    if array.ndim == 2:
        return "np.array([\n" + "".join(f"    {row},\n" for row in array.tolist()) + "])"
    return f"np.array({array.tolist()})".replace("inf", "np.inf")


def _flatten(layout: Layout) -> str:
    arrays = [
        f"np.asarray(observation{''.join(f'[{key!r}]' for key in part.path)}, np.float64).reshape({part.size})"
        for part in layout.parts
    ]
    return f"x = {arrays[0]}" if len(arrays) == 1 else f"x = np.concatenate([{', '.join(arrays)}])"


def _table(policy: Policy) -> tuple[list[str], list[str]]:
    form = policy.form
    observation, action = form.observation, form.action
    body = [
        f"if (x < {_array(observation.low)}).any() or (x > {_array(observation.high)}).any():",
        '    raise ValueError("The table has no such state.")',
        f"entry = TABLE[int((x - {_array(observation.low)}) @ {_array(observation.strides)})]",
    ]
    if action.size == 1:
        body.append("action = np.array([entry])")
    else:
        body.append(f"action = entry // {_array(action.strides)} % {_array(action.counts)} + {_array(action.low)}")
    return [f"TABLE = {_array(policy.params)}"], body


def _network(policy: Policy) -> tuple[list[str], list[str]]:
    form = policy.form
    constants = [f"{name.upper()} = {_array(array)}" for name, array in policy.layers._asdict().items() if array.size]
    body = []
    if any(form.one_hot):
        pieces = (
            f"x[{entry}] == np.arange({low:.0f}, {low + width:.0f})"
            if form.one_hot[entry]
            else f"x[{entry}:{entry + 1}]"
            for entry, (low, width) in enumerate(zip(form.observation.low, form.feature_widths, strict=True))
        )
        body.append(f"x = np.concatenate([{', '.join(pieces)}])")
    body.append("y = (x[:, None] * WEIGHTS).sum(axis=0) + BIAS")
    if form.hidden:
        body.append("h = (x[:, None] * HIDDEN_WEIGHTS).sum(axis=0) + HIDDEN_BIAS")
        body.append(f"y += (np.maximum(h, {LEAK} * h)[:, None] * OUTPUT_WEIGHTS).sum(axis=0)")
    return constants, [*body, f"action = {_action_values(form)}"]


def _action_values(form: PolicyForm) -> str:
    action = form.action
    if not any(action.counts):
        return f"np.clip(y, {_array(action.low)}, {_array(action.high)})"
    values, start = [], 0
    for kind, width, low, high in zip(action.kinds, form.output_widths, action.low, action.high, strict=True):
        if kind == "discrete":
            values.append(f"y[{start}:{start + width}].argmax()" + (f" + {low:.0f}" if low else ""))
        elif kind == "binary":
            values.append(f"y[{start}] > 0")
        else:
            values.append(f"np.clip(y[{start}], {low}, {high})".replace("inf", "np.inf"))
        start += width
    return f"np.array([{', '.join(values)}])"


def _element(layout: Layout) -> str:
    starts = np.cumsum([0, *(part.size for part in layout.parts)])
    return repr(nest(layout.template, map(_cast, layout.parts, starts)))


def _cast(part: Part, start: int) -> Source:
    if part.kind == "discrete" and not part.shape:
        return Source(f"int(action[{start}])")
    values = f"action[{start}:{start + part.size}]"
    if part.is_whole:
        values = f"np.rint({values})"
    return Source(f"{values}.astype(np.{part.dtype})" + ("" if len(part.shape) == 1 else f".reshape({part.shape})"))
