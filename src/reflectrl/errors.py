"""The two ways a job fails. A bad candidate or a bad reply is data, never one of these."""

from importlib.util import find_spec
from pathlib import Path
from shlex import quote


class ReflectRLError(Exception):
    """Base of the errors whose message is meant for the user."""


class InputError(ReflectRLError, ValueError):
    """Bad input. The message names the cause and the remedy. Exit status 2."""


class RunError(ReflectRLError, RuntimeError):
    """Something outside the job broke, and the run can be resumed. Exit status 1."""


def command(verb: str, folder: str | Path) -> str:
    """For a remedy, ready to paste into a shell."""
    return f"reflectrl {verb} {quote(str(folder))}"


def require_extra(extra: str, *modules: str) -> None:
    """Raise a one-line install hint unless every module can be imported."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise InputError(f"This needs {', '.join(missing)}. In a clone of reflectrl, run: pip install '.[{extra}]'")
