"""Each method chooses its proposers, and how their candidates are compared."""

from importlib import import_module
from types import ModuleType

from reflectrl.policy_search.settings import NUMERIC_METHODS, SearchSettings


def find_method(settings: SearchSettings) -> ModuleType:
    """The module with its `method(context)` and its `REVISION`, which must rise whenever its decisions change."""
    if settings.method == "auto":
        name = "programs" if settings.policy == "program" else "auto"
    else:
        name = "baseline" if settings.method in NUMERIC_METHODS else "papers"
    return import_module(f"{__name__}.{name}")
