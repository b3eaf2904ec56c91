"""Reinforcement learning in which a language model reads what happened and says what to try next."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reflectrl.api import design_reward as design_reward
    from reflectrl.api import explore as explore
    from reflectrl.api import search as search
    from reflectrl.api import train as train
    from reflectrl.ask_tell import AskTell as AskTell
    from reflectrl.base.errors import InputError as InputError
    from reflectrl.base.errors import RunError as RunError
    from reflectrl.evaluation.commands import compare as compare
    from reflectrl.evaluation.commands import evaluate as evaluate
    from reflectrl.exporting.export import export as export
    from reflectrl.jobs import Result as Result
    from reflectrl.jobs import resume as resume
    from reflectrl.pde.task import PromptTask as PromptTask
    from reflectrl.policies.policy import Policy as Policy
    from reflectrl.policies.storage import load_policy as load_policy
    from reflectrl.policy_search.candidate import Candidate as Candidate
    from reflectrl.policy_search.proposer import Batch as Batch
    from reflectrl.policy_search.proposer import Context as Context
    from reflectrl.policy_search.proposer import Proposer as Proposer
    from reflectrl.prof.recording import record as record
    from reflectrl.reports.tensorboard import TensorBoardLogger as TensorBoardLogger
    from reflectrl.rollouts.check import check as check
    from reflectrl.rollouts.registry import register_kernel as register_kernel
    from reflectrl.runs.run import Event as Event
    from reflectrl.studies.report import report as report
    from reflectrl.studies.study import study as study
    from reflectrl.tasks.loading import list_tasks as list_tasks

__version__ = "0.1.0"

# The public surface. Each name is imported on first use, so that `import reflectrl` stays instant.
_HOMES = {
    "search": "api",
    "design_reward": "api",
    "explore": "api",
    "train": "api",
    "resume": "jobs",
    "Result": "jobs",
    "AskTell": "ask_tell",
    "Proposer": "policy_search.proposer",
    "Batch": "policy_search.proposer",
    "Context": "policy_search.proposer",
    "Candidate": "policy_search.candidate",
    "Policy": "policies.policy",
    "evaluate": "evaluation.commands",
    "compare": "evaluation.commands",
    "export": "exporting.export",
    "load_policy": "policies.storage",
    "check": "rollouts.check",
    "list_tasks": "tasks.loading",
    "study": "studies.study",
    "report": "studies.report",
    "TensorBoardLogger": "reports.tensorboard",
    "record": "prof.recording",
    "PromptTask": "pde.task",
    "register_kernel": "rollouts.registry",
    "Event": "runs.run",
    "InputError": "base.errors",
    "RunError": "base.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reflectrl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"reflectrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
