"""Keeping API keys and passwords out of run folders.

A run records its task's arguments, so a key among them is refused. It must be given as "env:NAME", which is replaced by
that environment variable only when the task is made. A simulator's process imports this module, so it needs only Python
3.8.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectrl.base.errors import HIDDEN, InputError

ARGUMENTS = ("kwargs", "env_kwargs", "task_kwargs", "scenario")  # the settings that hold a task's arguments
_REMEDY = (
    "seems to hold a key or a password, which the run's folder would record. Put it in an environment variable, "
    'and give "env:NAME" in its place.'
)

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
    if place := next(_places_of_keys(settings), None):
        raise InputError(f"{place} {_REMEDY}")
    with_keys([text for _, text in _arguments(settings)])


def refuse_keys_in_task_file(task: Any) -> None:
    """Raise if `task` is a TOML file that holds a key. Any other fault of the file is left to its reader."""
    from reflectrl.base.files import read_text, read_toml  # these need a later Python

    table, text = {}, ""
    if isinstance(task, (str, Path)) and str(task).lower().endswith(".toml"):
        with suppress(InputError):
            table, text = read_toml(task), read_text(task)
    if place := key_in_task_file(table, text):
        raise InputError(f"{task}: {place} {_REMEDY}")
    refuse_keys(table)


def key_in_task_file(table: Any, text: str) -> str | None:
    """Return where a task file holds a key, or None. A run stores the whole file, so comments count too."""
    lines = [number for number, line in enumerate(text.splitlines(), 1) if _KEY.search(line.partition("#")[2])]
    return next(_places_of_keys(table), f"The comment on line {lines[0]}" if lines else None)


def looks_like_a_key(name: str, text: str) -> bool:
    """Return whether the text of the argument `name` looks like a secret, by its form or by that name.

    An `eos_token`, a `sort_key` and a commit's hash do not count.
    """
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
    """Return the arguments as the task gets them, with the variable's value in place of each "env:NAME"."""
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


def _places_of_keys(settings: Any) -> Iterator[str]:
    for path, text in _arguments(settings):
        if not _VARIABLE.fullmatch(text) and looks_like_a_key(path[-1], text):
            yield repr(".".join(path))


def _arguments(settings: Any) -> list[tuple[tuple[str, ...], str]]:
    return [(path, text) for path, text in _texts(settings, ()) if set(map(_snake_case, path)) & set(ARGUMENTS)]


def _texts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield every string in a nested value, with the keys that lead to it."""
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
