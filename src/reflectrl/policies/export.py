"""A policy as a Python file that needs only NumPy and acts identically."""

from pathlib import Path

import numpy as np

from reflectrl.errors import InputError
from reflectrl.files import write_atomically
from reflectrl.policies.policy import Policy
from reflectrl.policies.source import array_text
from reflectrl.policies.storage import load_policy
from reflectrl.tasks.spaces import Layout, Part, nest

HEADER = '"""A policy exported by reflectrl. act(observation) returns the action."""'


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
    return f"""{HEADER}

import numpy as np

{form.python(policy.params)}

_memory = {{}}


def reset():
    _memory.clear()


def act(observation):
    {_flatten(form.observation)}
    action = step(_memory, x) if np.isfinite(x).all() else {array_text(form.action_range.idle)}
    return {_element(form.action)}
"""


def _flatten(layout: Layout) -> str:
    arrays = [
        f"np.asarray(observation{''.join(f'[{key!r}]' for key in part.path)}, np.float64).reshape({part.size})"
        for part in layout.parts
    ]
    return f"x = {arrays[0]}" if len(arrays) == 1 else f"x = np.concatenate([{', '.join(arrays)}])"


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
