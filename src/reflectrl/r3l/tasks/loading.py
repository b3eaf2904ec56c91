"""Loading the text task that the TASK argument of `train` names."""

import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, ReflectRLError
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.tasks.problems import READERS, Problems
from reflectrl.r3l.tasks.protocol import CheckedTask
from reflectrl.runs.credentials import with_keys
from reflectrl.runs.settings import name_of, nearest
from reflectrl.runs.user_code import describe_exception, is_factory_reference, load_factory

# Each name is also a module of this package.
BUILT_IN = {"demo": "Statues", "countdown": "Countdown", "scienceworld": "ScienceWorld", "searcher": "Searcher"}


def load_task(settings: TrainSettings) -> CheckedTask:
    """Return the task for a built-in name, a file of problems, a factory or an object. The caller closes it."""
    reference, kwargs = settings.task, with_keys(settings.task_kwargs)
    name = name_of(reference)
    if not isinstance(reference, str):
        is_live = hasattr(reference, "step") and not isinstance(reference, type)
        if is_live and kwargs:
            raise InputError("task_kwargs cannot change a task that already exists. Pass its factory instead.")
        task = reference if is_live or not callable(reference) else _make(reference, name, kwargs)
    elif reference in BUILT_IN:
        module = importlib.import_module(f"reflectrl.r3l.tasks.{reference}")
        task = _make(getattr(module, BUILT_IN[reference]), name, kwargs)
    elif is_factory_reference(reference):
        task = _make(load_factory(reference), name, kwargs)
    elif Path(reference).suffix.lower() in READERS:
        task = _make(Problems, name, kwargs, Path(reference))
    else:
        raise InputError(
            f"Unknown task '{reference}'. {nearest(reference, BUILT_IN)} "
            f"A task can also be file.py:factory, or a file of problems that ends in {', '.join(READERS)}."
        )
    checked: CheckedTask = _make(CheckedTask, name, {}, task, name, settings.max_turns)  # a property can fail too
    return checked


def _make(factory: Callable[..., Any], name: str, kwargs: dict[str, Any], *arguments: Any) -> Any:
    """Call a factory, and turn wrong arguments or a failure into an InputError."""
    try:
        signature = inspect.signature(factory)
        try:
            signature.bind(*arguments, **kwargs)
        except TypeError as error:
            taken = ", ".join(list(signature.parameters)[len(arguments) :]) or "nothing"
            raise InputError(f"The task {name} {error}. In --task-kwargs it takes: {taken}.") from None
        return factory(*arguments, **kwargs)
    except ReflectRLError:
        raise
    except Exception as error:
        raise InputError(
            f"Making the task {name} failed with {describe_exception(error)}. Fix it, or check --task-kwargs."
        ) from error
