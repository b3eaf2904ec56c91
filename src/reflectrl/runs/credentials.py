"""Keys among a task's arguments. A run records its arguments, so a key must be given as "env:NAME".

A simulator's process imports this, so it needs only Python 3.8.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectrl.errors import HIDDEN, InputError

ARGUMENTS = ("kwargs", "env_kwargs", "task_kwargs", "scenario")  # the settings that hold them

_VARIABLE = re.compile(r"env:([A-Za-z_]\w*)")
# Only the end of a name counts: `token_file` and `password_length` hold no secret.
_NAMES_A_KEY = re.compile(
    r"(^|_)(pass(word|wd|phrase)|pwd|authorization|(api|access|secret|private|licen[cs]e|auth|subscription)_?key"
    r"|(client|api|app|shared)_?secret|(api|access|auth|bearer|refresh|session|hf)_?token)s?$"
)
_MAY_NAME_A_KEY = re.compile(r"(^|_)(token|secret|auth|credential|cookie|pass|pw)s?$")
_KEY = re.compile(
    r"\b(sk-(?=[\w-]*\d|[\w-]{32})[\w-]{16,}|[sr]k_(live|test)_\w{16,}|(gh[pousr]|hf|gsk)_[A-Za-z\d]{20,}"
    r"|github_pat_\w{20,}|(glpat|xox[a-z]|xai)-[\w-]{20,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.eyJ"
    r"|Bearer [\w.~+/-]{16,})|BEGIN [A-Z ]{0,20}PRIVATE KEY"
    r"|://[^/\s:@]{0,200}:[^/\s@]{1,200}@"  # a password in an address
    r"|(^|[?&; ])(?i:(password|pwd)=[^\s&;{]|(api_?key|(access_)?token|secret|sig|accountkey)=[^\s&;]{8}|key=[\w-]{20})"
)
_NO_KEY = re.compile(
    r"(?i)|none|null|empty|dummy|unused|<.*>|\[.*\]|(\.{0,2}|~)/.*\.\w{1,5}|[\w/.-]+\.(pem|key|json|txt)"
)


def refuse_keys(settings: Any) -> None:
    """Raise if an argument looks like a key, or names a variable that is not set. The value is never echoed."""
    for path, text in _texts(settings, ()):
        if not any(_snake_case(part) in ARGUMENTS for part in path):
            continue
        if _VARIABLE.fullmatch(text):
            with_keys(text)
        elif looks_like_a_key(path[-1], text):
            raise InputError(
                f"'{'.'.join(path)}' looks like a key or a password, and a run's folder records its arguments. Put it "
                'in an environment variable, and give "env:NAME" as the value.'
            )


def refuse_keys_in_task_file(task: Any) -> None:
    """A run keeps its task file whole, comments included. Any other fault of the file is left to its reader."""
    if not (isinstance(task, (str, Path)) and str(task).lower().endswith(".toml")):
        return
    from reflectrl.files import read_text, read_toml  # which need a later Python

    try:
        table, text = read_toml(task), read_text(task)
    except InputError:
        return
    try:
        refuse_keys(table)
    except InputError as error:
        raise InputError(f"{task}: {error}") from None
    for number, line in enumerate(text.splitlines(), 1):
        if _KEY.search(line.partition("#")[2]):
            raise InputError(
                f"A comment on line {number} of {task} seems to hold a key, and a run keeps the file. Remove it."
            )


def looks_like_a_key(name: str, text: str) -> bool:
    """By its form under any name, or by its name. An `eos_token`, a `sort_key` or a commit's hash is none."""
    name = _snake_case(name)
    if _KEY.search(text):
        return True
    if _NO_KEY.fullmatch(text):
        return False
    if _MAY_NAME_A_KEY.search(name) and re.fullmatch(r"(?=.*\d)\S{8,}|(?=.*[^A-Za-z])\S{12,}|\S{20,}", text):
        return not re.search(r"(^|_)(bos|eos|pad|unk|sep|mask|stop|start|end|special)_tokens?$", name)
    is_random = re.search(r"(?=[A-Za-z]*\d)[A-Za-z\d]{16}|^[\da-f]{8}(-[\da-f]{4}){3}-", text)
    return bool(_NAMES_A_KEY.search(name) or (is_random and re.search(r"(^|_)keys?$", name)))


def with_keys(value: Any) -> Any:
    """The arguments as the task gets them, with the variable's value in place of each "env:NAME"."""
    if type(value) is dict:
        return {name: with_keys(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(with_keys, value))
    named = isinstance(value, str) and _VARIABLE.fullmatch(value)
    if not named:
        return value
    if not os.environ.get(named[1]):
        raise InputError(f'An argument is "{value}", but the environment variable {named[1]} is not set. Set it.')
    HIDDEN[os.environ[named[1]]] = value
    return os.environ[named[1]]


def _texts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Every text, with the names that lead to it."""
    if isinstance(value, str) and path and _snake_case(path[-1]) == "scenario":
        with suppress(ValueError, RecursionError):  # NAME=JSON
            value = json.loads(value[value.index("{") :])
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping):
        for name, each in value.items():
            yield from _texts(each, (*path, str(name)))
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _texts(each, path)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
