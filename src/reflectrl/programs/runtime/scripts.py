"""Run a user's own controller file, which may be any Python, with fresh copies of its local modules."""

from __future__ import annotations

import builtins
import inspect
import sys
from contextlib import contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Callable, Iterator, Sequence, cast


def run_script(
    code: CodeType, file: str, names: dict[str, Any], neighbours: Sequence[Sequence[str]] = ()
) -> dict[str, Any]:
    """Run `code` and return its globals. The modules beside `file` are imported afresh too.

    So nothing is left from an earlier episode, and another folder's modules of the same names are not disturbed. Each
    of `neighbours` is a module's name, its path from the folder and its stored text, which is used instead of the file.
    """
    importer = _Importer(Path(file).parent, neighbours)
    module = sys.modules["reflectrl_controller"] = ModuleType("reflectrl_controller")  # dataclasses look it up
    vars(module).update(names, __file__=file, __builtins__=importer.builtins)
    with importer.in_place():
        exec(code, vars(module))
    if str(importer.folder) not in sys.path:
        sys.path.append(str(importer.folder))  # for a function that imports by a computed name
    return vars(module)


class _Importer:
    """Holds one run's copies of a script's local modules, which are in `sys.modules` only while it imports."""

    def __init__(self, folder: Path, neighbours: Sequence[Sequence[str]]) -> None:
        self.folder, self.builtins = folder, {**vars(builtins), "__import__": self._import}
        self._texts = {name: (folder / path, text) for name, path, text in neighbours}
        self._names = {name.partition(".")[0] for name in self._texts} | {path.stem for path in folder.glob("*.py")}
        self._names |= {path.parent.name for path in folder.glob("*/__init__.py")}
        self._names -= {"__main__", "numpy"}  # these cannot be imported twice
        self._loaded: dict[str, ModuleType] = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put this run's modules into `sys.modules`, and restore the previous ones afterwards."""
        others = self._take_out()
        sys.modules.update(self._loaded)
        sys.path.insert(0, str(self.folder))
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path.remove(str(self.folder))
            self._loaded = self._take_out()
            sys.modules.update(others)

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        if name not in self._texts:
            return None
        path, loader = self._texts[name][0], cast(Any, self)
        spec = ModuleSpec(name, loader, origin=str(path))
        spec.submodule_search_locations = [str(path.parent)] if path.name == "__init__.py" else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        path, text = self._texts[module.__name__]
        vars(module).update(__file__=str(path), __builtins__=self.builtins)
        exec(_compiled(text, str(path)), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if self in sys.meta_path or not (level or name.partition(".")[0] in self._names):
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.in_place():  # an import inside a function
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _take_out(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}


@lru_cache(maxsize=256)
def _compiled(text: str, file: str) -> CodeType:
    return compile(text, file, "exec", dont_inherit=True)


def start_episode(names: dict[str, Any], adapt: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """Call the program's `reset()` if it has one, and return its `act`, wrapped by `adapt` if it takes no memory."""
    if callable(names.get("reset")) and not _parameters(names["reset"]):
        names["reset"]()
    return names["act"] if len(_parameters(names["act"])) > 1 else adapt(names["act"])


def _parameters(function: Any) -> list[inspect.Parameter]:
    """Return the parameters that a caller must give, and `memory`, but not options such as `dt=0.1`."""
    given = inspect.signature(function).parameters.values()
    named = [each for each in given if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [each for each in named if each.default is each.empty or each.name == "memory"]
