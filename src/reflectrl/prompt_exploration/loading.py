"""From the TASK argument to a task."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from reflectrl.errors import InputError, require_extra
from reflectrl.prompt_exploration.seeds import seeded
from reflectrl.prompt_exploration.task import PromptTask, is_module
from reflectrl.runs.user_code import describe_exception, is_factory_reference, load_factory


def load_task(reference: Any, trains: bool) -> PromptTask:
    """Resolve `demo`, `file.py:factory`, a factory or a task. The caller's own policy object is never trained."""
    if isinstance(reference, PromptTask):
        task = reference
    elif reference == "demo":
        require_extra("explore", "torch", "transformers", "minigrid")
        from reflectrl.prompt_exploration.demo.task import demo_task

        return demo_task()
    elif isinstance(reference, str) and is_factory_reference(reference):
        task = _call_factory(load_factory(reference))
    elif callable(reference):
        task = _call_factory(reference)
    else:
        name = reference if isinstance(reference, str) else type(reference).__name__
        raise InputError(f"Unknown task '{name}'. Give demo, or a file.py:factory that returns a reflectrl.PromptTask.")
    if not (trains and is_module(task.policy)):
        return task
    try:
        return replace(task, policy=copy.deepcopy(task.policy))
    except Exception as error:
        if isinstance(reference, str):
            return task
        raise InputError(f"The policy cannot be copied for training: {error}. Give it as file.py:factory.") from None


def _call_factory(factory: Callable[[], Any]) -> PromptTask:
    try:
        with seeded(0):  # a freshly made layer must be the same when the run resumes, or a pool is used
            task = factory()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The task's factory failed with {describe_exception(error)}. Fix it.") from error
    if not isinstance(task, PromptTask):
        raise InputError(
            f"The factory returned a {type(task).__name__}. Return reflectrl.PromptTask(env, policy, prompt)."
        )
    return task
