"""Loading the user's own `file.py:factory`."""

import importlib.util
import sys
from collections.abc import Callable
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, describe_exception, nearest
from reflectrl.base.files import read_text
from reflectrl.runs.run import fingerprint


def is_factory_reference(text: str) -> bool:
    """Return whether the text is meant as `file.py:factory`, even if it lacks the factory's name."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


def close_or_warn(thing: Any, name: str) -> None:
    """Close `thing` if it has `close`, and only warn if that fails.

    A failure to close must neither undo a finished run nor hide the error that ended it.
    """
    try:
        if hasattr(thing, "close"):
            thing.close()
    except Exception as error:
        getLogger(__name__).warning("Closing %s failed with %s.", name, describe_exception(error))


def split_reference(reference: str) -> tuple[Path, str]:
    """Return the path and the name in `file.py:factory`, after checking that the file can be read."""
    if reference.endswith(".py"):
        raise InputError(f"Name the function or class to call, as in {reference}:make.")
    file, _, name = reference.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Check the path.")
    read_text(path)
    return path, name


def load_factory(reference: str) -> Callable[..., Any]:
    """Import `file.py` into this process, with its folder on `sys.path`, and return the named callable."""
    path, name = split_reference(reference)
    source = read_text(path)
    # Keyed by content, so that an edited file is loaded again in a notebook.
    module_name = f"reflectrl_user_{fingerprint([str(path), source])}"
    if module_name not in sys.modules:
        _import(path, source, module_name)
    members = {key: value for key, value in vars(sys.modules[module_name]).items() if callable(value)}
    if name not in members:
        raise InputError(f"{path} defines no function or class '{name}'. {nearest(name, members)}")
    factory: Callable[..., Any] = members[name]
    return factory


def _import(path: Path, source: str, module_name: str) -> None:
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[module_name]
        raise InputError(f"Importing {path} failed with {describe_exception(error)}. Fix the file.") from error
