"""Building exported C as a shared library, and wrapping that library as a policy that any back end can play."""

import ctypes
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from reflectrl.base.errors import RunError
from reflectrl.policies.policy import PolicyForm

# Without contraction, a * b + c rounds twice, as it does in Python.
FLAGS = ("-std=c99", "-O2", "-ffp-contract=off", "-shared", "-fPIC")
COMPILE_SECONDS = 300
USUAL_COMPILERS = [["cc"], ["gcc"], ["clang"]]


def find_compiler() -> list[str] | None:
    """Return the command of the C compiler that CC names, or else of the first usual one that is installed."""
    return _first_installed([shlex.split(os.environ.get("CC", "")), *USUAL_COMPILERS])


def find_native_compiler(folder: Path) -> list[str] | None:
    """Return a compiler whose code runs on this machine, passing over CC if it is a cross compiler.

    The test build is made in `folder`.
    """
    compiler = find_compiler()
    if compiler and os.environ.get("CC"):
        with suppress(RunError):
            if runs_here(build_library(compiler, {"probe.c": "int probe;\n"}, folder)):
                return compiler
        return _first_installed(USUAL_COMPILERS) or compiler
    return compiler


def _first_installed(commands: list[list[str]]) -> list[str] | None:
    return next((each for each in commands if each and shutil.which(each[0])), None)


def runs_here(library: Path) -> bool:
    """Return whether this process can load the library."""
    try:
        ctypes.CDLL(str(library))
    except OSError:
        return False
    return True


def build_library(compiler: list[str], sources: Mapping[str, str], folder: Path) -> Path:
    """Write the sources into `folder`, compile them, and return the shared library's path."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        (folder / name).write_text(text, "utf-8")
    library, units = folder / "library.so", [str(folder / name) for name in sources if name.endswith(".c")]
    try:
        command = [*compiler, *FLAGS, *units, "-o", str(library), "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{compiler[0]} did not finish: {error}") from None
    if done.returncode:
        raise RunError(f"{compiler[0]} failed: {done.stderr.strip()[:500]}")
    return library


def run_self_check(library: Path, prefix: str) -> int:
    """Return the number of test vectors on which the library's action differs from Python's."""
    try:
        return int(ctypes.CDLL(str(library))[f"{prefix}_self_check"]())
    except OSError as error:
        raise RunError(f"what the compiler built does not run on this machine ({error})") from None


def with_state_size(stem: str, prefix: str) -> dict[str, str]:
    """Return an extra source file, which tells `LibraryForm` how many bytes the policy's state needs."""
    return {f"{stem}_size.c": f'#include "{stem}.h"\nconst long state_size = sizeof({prefix}_state);\n'}


@dataclass(frozen=True)
class LibraryForm(PolicyForm):
    """A policy form that calls a compiled library. It has no parameters, and exists only to be scored."""

    library: str
    prefix: str
    real: str

    kind: ClassVar[str] = "c"
    has_memory: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return 0

    @property
    def runner(self) -> str:
        """The Python source with which a simulator's process loads and steps the library."""
        return f"""import ctypes

import numpy as np


def build(params):
    library, real = ctypes.CDLL({self.library!r}), ctypes.c_{self.real}
    words = ctypes.c_long.in_dll(library, "state_size").value // 8 + 1

    def step(memory, values):
        if not memory:
            memory["state"] = (ctypes.c_double * words)()
            library.{self.prefix}_reset(memory["state"])
        action = (real * {self.action.size})()
        library.{self.prefix}_step(memory["state"], (real * len(values))(*values), action)
        failed_line = ctypes.c_int.from_buffer(memory["state"]).value
        if failed_line:
            raise ArithmeticError("the C failed at line %d" % failed_line)
        return np.clip(action[:], {self.action_range.low.tolist()}, {self.action_range.high.tolist()})

    return step
"""

    def describe(self) -> str:
        return f"The C in {self.library}."

    def text(self, params: np.ndarray) -> str:
        return self.describe()

    def python(self, params: np.ndarray) -> str:
        raise TypeError("A compiled library cannot be exported.")

    def describe_change(self, place: int, old: Any, new: Any) -> str:
        raise TypeError("A compiled library has no parameters.")
