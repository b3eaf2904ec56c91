"""Give a finished policy its fail-safe, and check that the simulator's ordinary readings do not set that off."""

from collections.abc import Callable
from dataclasses import replace
from logging import getLogger

import numpy as np

from reflectrl.policies.fail_safe import FailSafe
from reflectrl.policies.policy import Policy
from reflectrl.programs.runtime.supervisor import is_code
from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.scoring import SEARCH_SEEDS
from reflectrl.tasks.task import Task

SEEDS = SEARCH_SEEDS[:3]


def check_fail_safe(task: Task, choice: str | None) -> None:
    """Raise InputError if the choice, or the task's `sensor_range`, does not fit the task."""
    plain = FailSafe.idle(task.observation, task.action)
    plain.stating(task.facts.sensor_range, task.observation).choosing(choice or "idle", task.action)


def with_fail_safe(policy: Policy, task: Task, choice: str | None, backend: Callable[[], Backend] | None) -> Policy:
    """Return the policy with this fail-safe, or else its own, or else the default, and with the task's sensor ranges.

    By default a program holds, and other policies are left as they are. Without a `backend`, nothing is played.
    """
    stated, is_program = task.facts.sensor_range, policy.form.kind == "program"
    if not policy.chosen_fail_safe and (choice or stated or is_program):
        fresh = policy.with_fail_safe(choice or ("hold" if is_program else "idle"))
        policy = _trusting_the_simulator(fresh, backend()) if backend and fresh.fail_safe.has_ranges else fresh
    elif choice:
        policy = policy.with_fail_safe(choice)
    return policy.with_fail_safe(policy.fail_safe.stating(stated, task.observation)) if stated else policy


def _trusting_the_simulator(policy: Policy, backend: Backend) -> Policy:
    """Return the policy with a fail-safe for which the simulator's readings in normal operation are sound.

    A simulator may also imitate a sensor's faults. The two are told apart by whether the fail-safe raises the return.
    """
    fail_safe = policy.fail_safe
    [plain] = backend.evaluate([Policy(policy.form, policy.params)], SEEDS, record=True)
    seen = np.vstack([np.empty((0, len(fail_safe.lowest))), *(path.observations[:-1] for path in plain.trajectories)])
    is_outside, is_coded = (seen < fail_safe.lowest) | (seen > fail_safe.highest), is_code(seen, fail_safe.codes)
    fail_safe = fail_safe.taking_as_usual(_widened_range(np.where(is_outside | is_coded, 0.0, seen)))
    policy, strays = policy.with_fail_safe(fail_safe), is_outside.any(axis=0)
    if not (strays.any() or (is_coded & ((seen < fail_safe.usual_low) | (seen > fail_safe.usual_high))).any()):
        return policy
    [guarded] = backend.evaluate([policy], SEEDS)
    if (
        not guarded.failure
        and len(guarded.failures) <= len(plain.failures)
        and np.nansum(guarded.returns - plain.returns) > 0
    ):
        return policy
    if names := ", ".join(np.array(policy.form.observation.names)[strays][:8]):
        getLogger(__name__).warning(
            f"The simulator's readings of {names} lie far outside its observation_space, so the fail-safe gives them "
            "no range. Correct the space, or give `sensor_range` in the task file."
        )
    fail_safe = fail_safe.taking_as_usual(_widened_range(seen))
    lowest, highest = np.where(strays, -np.inf, fail_safe.lowest), np.where(strays, np.inf, fail_safe.highest)
    return policy.with_fail_safe(replace(fail_safe, lowest=tuple(lowest.tolist()), highest=tuple(highest.tolist())))


def _widened_range(seen: np.ndarray) -> np.ndarray:
    """Return two rows that reach a tenth beyond each reading, in two digits, so that every back end gives the same."""
    ends = np.fmin.reduce(seen, initial=0.0), np.fmax.reduce(seen, initial=0.0)
    return np.array([[float(f"{1.1 * end:.2g}") for end in row] for row in ends])
