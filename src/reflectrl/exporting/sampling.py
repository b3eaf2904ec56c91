"""The control period and the units that go into exported C."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectrl.errors import ReflectRLError
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import load_policy
from reflectrl.policy_search.signoff.entrants import is_controller_file, load_bench, load_entrants
from reflectrl.runs.stored import RECORD, StoredRun
from reflectrl.tasks.task import TaskFile


def load_with_sampling(source: Path, plant: dict[str, Any]) -> Policy:
    """The policy, with the period and units of the task that is given, or else of the task that it was found on."""
    if is_controller_file(source):
        return load_entrants([source], **plant).policies[0]
    policy = load_policy(source)
    if plant.get("task") is not None:
        bench = load_entrants([source], **plant).bench if (source / RECORD).exists() else load_bench({}, **plant)[0]
        return _with_facts(policy, bench.task.facts)
    run = source if source.is_dir() else source.parent
    if not policy.form.action.step_seconds and (run / RECORD).exists():
        # An earlier release's policy.json lacks them. Its run knows them from its held-out episodes, or from its task.
        with suppress(ReflectRLError):
            if (load_policy(run).identity, StoredRun(run).job) == (policy.identity, "search"):
                return _with_facts(policy, _traced(run, policy) or load_entrants([run], **plant).bench.task.facts)
    return policy


def _with_facts(policy: Policy, facts: TaskFile) -> Policy:
    form = policy.form
    period = facts.step_seconds or form.action.step_seconds
    observation = form.observation.measured(facts.observation_units or form.observation.units, period)
    action = form.action.measured(facts.action_units or form.action.units, period)
    return Policy(replace(form, observation=observation, action=action), policy.params)


def _traced(run: Path, policy: Policy) -> TaskFile | None:
    """As the journal recorded them, if it traced every signal."""
    for entry in StoredRun(run).entries("heldout"):
        for trace in (each for result in entry["data"]["results"] for each in result.get("traces", {}).values()):
            seen, taken = _units(trace["signals"], "obs"), _units(trace["signals"], "action")
            if (len(seen), len(taken)) == (policy.form.observation.size, policy.form.action.size):
                return TaskFile.parse(step_seconds=trace["step_seconds"], observation_units=seen, action_units=taken)
    return None


def _units(signals: Sequence[dict[str, Any]], role: str) -> tuple[str, ...]:
    return tuple(signal["unit"] for signal in signals if signal["role"] == role)
