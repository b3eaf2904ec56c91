"""Finding the modules, data files and packages that a task depends on, so that a later change can be reported.

Source code is only parsed here, never run.
"""

import ast
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from reflectrl.runs.credentials import looks_like_a_key

MAX_PATH_CHARACTERS = 1000
# A file that is written changes with every run, and must not pass for a changed input.
WRITES_FILES = re.compile(
    r"""open\(.*["'][wax][bt+]*["']|\.(write\w*|save\w*|to_csv|dump|touch)\(|Handler\(|filename=|subprocess|\.system\("""
)
OUTPUT_KEY = re.compile(r"(^|[_-])(logs?|out|output|save|record|trace|results?)(file|path|dir)?($|[_-])", re.IGNORECASE)


@dataclass(frozen=True)
class Inputs:
    """A record of what a run depends on: a digest for each file's absolute path, and a version for each package."""

    files: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_files(cls, paths: Iterable[Path]) -> "Inputs":
        """Return the record of those of the files that can be read."""
        return cls({str(path.resolve()): found for path in paths if (found := file_digest(path))})

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(self.files | other.files, self.packages | other.packages)

    @property
    def identity(self) -> list[Any]:
        """A JSON value that is equal for the same file names, contents and versions, whatever the folders."""
        return [sorted((Path(path).name, each) for path, each in self.files.items()), sorted(self.packages.items())]

    def reread(self) -> "Inputs":
        """Return a copy with the present digests of the files that still exist."""
        return self | Inputs.of_files(map(Path, self.files))

    def changes(self, now: "Inputs | None" = None) -> list[str]:
        """Describe in a few words each file or package that has changed since it was recorded.

        `now` is what the task has just read, perhaps in another folder. Without it, the recorded paths are read again.
        """
        found = []
        for path, recorded in self.files.items():
            name = Path(path).name
            read = [each for other, each in now.files.items() if Path(other).name == name] if now else []
            present = read or [file_digest(Path(path)) or ""]
            if recorded not in present and (any(present) or not now):
                found.append(name if any(present) else f"{name} is gone")
        for name, recorded in self.packages.items():
            installed = (now.packages.get(name) if now else installed_version(name)) or recorded
            if installed != recorded:
                found.append(f"{name} {recorded} is now {installed}")
        return list(dict.fromkeys(found))


def digest(content: bytes) -> str:
    """Return a short hash of a file's content."""
    return hashlib.sha256(content).hexdigest()[:16]


def file_digest(path: Path) -> str | None:
    """Return the `digest` of a file, or None if it cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def installed_version(name: str) -> str | None:
    """Return a package's version, or None if it is not installed."""
    with suppress(PackageNotFoundError, ValueError):
        return version(name)
    return None


def neighbours(source: str, file: Path) -> dict[str, tuple[Path, str]]:
    """Return the file and text of each local module that a script may import, directly or indirectly, by name.

    Nothing is run. An import inside a function counts, and one under `if __name__ == "__main__"` does not.
    """
    found: dict[str, tuple[Path, str]] = {}
    roots, waiting = [file.parent], [(source, "")]
    while waiting:
        text, package = waiting.pop()
        if "sys.path" in text:  # it may add its parent folder, or one that it names
            named = [
                base / each for base in (file.parent, file.parent.parent) for each in [*_string_literals(text), ""]
            ]
            roots += [each for each in named if os.path.isdir(each) and each not in roots]  # noqa: PTH112 (never raises)
        for name in imported_names(text, package):
            for module, path in _files_of(name, roots):
                if module not in found:
                    with suppress(OSError, SyntaxError, UnicodeError):
                        found[module] = path, decode_source(path.read_bytes()) if path.exists() else ""
                        is_package = path.name == "__init__.py"
                        waiting.append((found[module][1], module if is_package else module.rpartition(".")[0]))
    return dict(sorted(found.items()))


def imported_names(source: str, package: str = "") -> Iterator[str]:
    """Yield the full name of whatever the source imports. `from a import b` gives a.b, which need not be a module."""
    for node in _nodes(source):
        match node:
            case ast.Import(names=names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                base = package.rsplit(".", level - 1)[0] if level else ""
                yield from (".".join(filter(None, [base, module, each.name])) for each in names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield package + name if name.startswith(".") else name


def holds_a_key(source: str) -> bool:
    """Return whether a string in the source looks like a key or a password, by its form or by its variable's name."""
    named = [("", text) for text in _string_literals(source)]
    for node in _nodes(source):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name) | ast.Attribute(attr=name)], value=ast.Constant(value=str(text)))
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(text)))
                | ast.keyword(arg=str(name), value=ast.Constant(value=str(text)))
            ):
                named.append((name, text))
    return any(looks_like_a_key(name, text) for name, text in named)


def files_named_in(sources: Mapping[Path, str]) -> list[Path]:
    """Return the existing data files whose names occur in these modules. A module that writes files is skipped."""
    return [
        path
        for file, source in sources.items()
        if not WRITES_FILES.search(source)
        for path in _existing(_string_literals(source), [file.parent, file.parent / "data", Path.cwd()])
        if path.suffix != ".py"
    ]


def files_given(arguments: Any, folders: Iterable[Path]) -> list[Path]:
    """Return the existing files that keyword arguments name at any depth, except under a key such as `log_file`."""
    return list(_existing(_argument_texts(arguments), [Path.cwd(), *folders]))


def without_outputs(arguments: Mapping[str, Any], sources: Iterable[str]) -> dict[str, Any]:
    """Return the arguments whose names occur on no line of the sources that writes a file."""
    writing = " ".join(line for source in sources for line in source.splitlines() if WRITES_FILES.search(line))
    names = set(re.findall(r"\w+", writing))
    return {key: value for key, value in arguments.items() if key not in names}


def _argument_texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [each for key, each in value.items() if not OUTPUT_KEY.search(str(key))]
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _argument_texts(each)


def _existing(texts: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    for text in texts:
        paths = (folder / os.path.expanduser(text) for folder in folders)  # noqa: PTH111 (never raises)
        yield from filter(os.path.isfile, paths)


def _files_of(name: str, roots: list[Path]) -> list[tuple[str, Path]]:
    """Return the name and file of each package on the way to a local module, and of the module itself.

    A folder without __init__.py counts if the module is in it.
    """
    parts = name.split(".")
    if parts[0] in ("", "__main__", "numpy", *sys.builtin_module_names):
        return []
    for root in roots[:1] if parts[0] in sys.stdlib_module_names else roots:
        chain = []
        for count in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:count])
            module, package = place.parent / f"{place.name}.py", place / "__init__.py"
            chain.append((".".join(parts[:count]), module if module.is_file() and not package.is_file() else package))
        while chain and not chain[-1][1].is_file():
            chain.pop()
        if chain:
            return chain
    return []


def _string_literals(source: str) -> list[str]:
    """Return the string literals in the source that are short enough to be paths."""
    values = (node.value for node in _nodes(source) if isinstance(node, ast.Constant))
    return [each for each in values if isinstance(each, str) and 0 < len(each) < MAX_PATH_CHARACTERS]


def _nodes(source: str) -> Iterator[ast.AST]:
    """Yield the syntax nodes of the source, except those under `if __name__ == "__main__"`."""
    with suppress(SyntaxError, ValueError, RecursionError):  # importing the module reports these
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
        for statement in statements:
            is_main_block = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
            for part in statement.orelse if isinstance(statement, ast.If) and is_main_block else [statement]:
                yield from ast.walk(part)
