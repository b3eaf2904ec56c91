"""Numba's options for our compiled code, and the cache of that code on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = Path(__file__).parents[2]
COMPILED_SOURCES = ("rollouts/compiled/*.py", "rollouts/physics.py", "tasks/envs/*.py", "policies/linear.py")
# Our compiled code allocates nothing, so it can do without reference counts. No fastmath: it would change the answers.
OPTIONS = {"_nrt": False, "error_model": "numpy"}


def inlined(function: Function) -> Function:
    """Let compiled code call `function`, which stays an ordinary function for Python."""
    register_jitable(forceinline=True, **OPTIONS)(function)
    return function


def compile_closure(closure: Callable[..., Any], identity: str | None) -> Any:
    """Compile on the first call. With an `identity` for what it closes over, keep the machine code on disk."""
    if identity is not None:
        # Numba's cache sees neither edits to the functions called nor a difference between closures of one name.
        closure.__qualname__ = f"{closure.__name__}_{hashlib.sha256(_sources() + identity.encode()).hexdigest()[:16]}"
    compiled = numba.njit(nogil=True, **OPTIONS)(closure)
    if identity is not None:
        with suppress(RuntimeError):  # there is no writable folder
            compiled.enable_caching()
    return compiled


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for pattern in COMPILED_SOURCES for path in sorted(PACKAGE.glob(pattern)))
