"""A policy as a Python file that needs only NumPy and acts identically."""

from pathlib import Path

from reflectrl.errors import InputError
from reflectrl.files import write_atomically
from reflectrl.policies.source import HEADER, policy_source
from reflectrl.policies.storage import load_policy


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
