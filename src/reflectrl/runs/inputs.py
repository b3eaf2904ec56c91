"""What a run reads besides its settings: the modules beside a script, data files and installed packages."""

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
    """What a run cannot hold: a digest for each file's absolute path, and a version for each package."""

    files: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_files(cls, paths: Iterable[Path]) -> "Inputs":
        return cls({str(path.resolve()): found for path in paths if (found := file_digest(path))})

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(self.files | other.files, self.packages | other.packages)

    @property
    def identity(self) -> list[Any]:
        """Equal for the same contents, in whatever folder they lie."""
        return [sorted((Path(path).name, each) for path, each in self.files.items()), sorted(self.packages.items())]

    def reread(self) -> "Inputs":
        """With today's digests of the files that are still there."""
        return self | Inputs.of_files(map(Path, self.files))

    def changes(self, now: "Inputs | None" = None) -> list[str]:
        """What differs today, in a few words each. `now` is what a task has just read, perhaps in another folder."""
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
    return hashlib.sha256(content).hexdigest()[:16]


def file_digest(path: Path) -> str | None:
    """None unless it is a file that can be read."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def installed_version(name: str) -> str | None:
    with suppress(PackageNotFoundError, ValueError):
        return version(name)
    return None


def neighbours(source: str, file: Path) -> dict[str, tuple[Path, str]]:
    """The local modules that a script may import, directly or through each other: by name, the file and its text.

    Nothing is run. An import inside a function counts, and one under `if __name__ == "__main__"` does not.
    """
    found: dict[str, tuple[Path, str]] = {}
    roots, waiting = [file.parent], [(source, "")]
    while waiting:
        text, package = waiting.pop()
        if "sys.path" in text:  # it may add its parent folder, or one that it names
            named = [base / each for base in (file.parent, file.parent.parent) for each in [*_texts(text), ""]]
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
    """The full name of whatever the source imports. `from a import b` gives a.b, which need not be a module."""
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
    """Whether a text in the module looks like a key or a password, by its form or by the name that it is given."""
    named = [("", text) for text in _texts(source)]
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
    """The data files whose names are written in these modules. A module that writes files is passed over."""
    return [
        path
        for file, source in sources.items()
        if not WRITES_FILES.search(source)
        for path in _existing(_texts(source), [file.parent, file.parent / "data", Path.cwd()])
        if path.suffix != ".py"
    ]


def files_given(arguments: Any, folders: Iterable[Path]) -> list[Path]:
    """The files that keyword arguments name, at any depth, but for those under a key such as `log_file`."""
    return list(_existing(_argument_texts(arguments), [Path.cwd(), *folders]))


def without_outputs(arguments: Mapping[str, Any], sources: Iterable[str]) -> dict[str, Any]:
    """The arguments whose names occur on no line that writes a file."""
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
    """Each package on the way to a module, and the module. A folder without __init__.py counts if it holds that."""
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


def _texts(source: str) -> list[str]:
    values = (node.value for node in _nodes(source) if isinstance(node, ast.Constant))
    return [each for each in values if isinstance(each, str) and 0 < len(each) < MAX_PATH_CHARACTERS]


def _nodes(source: str) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError, RecursionError):  # whoever imports it is told
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
        for statement in statements:
            is_demonstration = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
            for part in statement.orelse if isinstance(statement, ast.If) and is_demonstration else [statement]:
                yield from ast.walk(part)
