"""Compiling a user's kernel, and checking it against the environment that it replaces."""

from contextlib import closing
from functools import cache
from logging import getLogger
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError

from reflectrl.base.errors import InputError
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.compiled.backend import Compiled
from reflectrl.rollouts.compiled.driver import Kernel
from reflectrl.rollouts.episodes import Backend, Episodes, Trajectory
from reflectrl.rollouts.registry import UserKernel
from reflectrl.tasks.task import Task

TRIAL_SCALES = (0.1, 1.0, 10.0)  # the scales of the random linear policies that test a kernel
TRIAL_SEEDS = (0, 1)
COMPARED_STEPS = 100  # only these first steps are compared, since an unstable system later amplifies rounding
TOLERANCE = 1e-6


def checked_kernel(registered: UserKernel, constants: np.ndarray, task: Task, reference: Backend) -> Kernel | None:
    """Compile a user's kernel and return it, or warn and return None if its episodes differ from `reference`'s."""
    observed, acted = task.observation.parts, task.action.parts
    one_action = len(acted) == 1 and (not acted[0].is_whole or task.action.kinds == ("discrete",))
    if len(observed) > 1 or observed[0].kind != "box" or not one_action:
        raise InputError("A kernel needs a Box observation, and a Discrete or float Box action. Remove the kernel.")
    if registered.state_size < task.observation.size:
        raise InputError(
            f"A kernel's state begins with the observation. Make state_size {task.observation.size} or more."
        )
    kernel = Kernel(_jit(registered.reset), _jit(registered.step), registered.state_size, constants)
    form, random = choose_form(task.observation, task.action), np.random.default_rng(0)
    policies = [Policy(form, random.normal(0, scale, form.size)) for scale in TRIAL_SCALES]
    try:
        with closing(Compiled(task, kernel, 1)) as backend:
            results = backend.evaluate(policies, TRIAL_SEEDS, record=True)
    except (NumbaError, IndexError) as error:
        raise InputError(f"The kernel of {task.name} does not run. Fix it or remove it.\n{error}") from None
    for got, wanted in zip(results, reference.evaluate(policies, TRIAL_SEEDS, record=True), strict=True):
        if difference := _difference(got, wanted, task.max_steps):
            getLogger(__name__).warning(f"The kernel of {task.name} is not used: {difference}.")
            return None
    return kernel


@cache
def _jit(function: Any) -> Any:
    # Unlike our driver, whose options it would inherit, a user's code may allocate.
    return numba.njit(getattr(function, "py_func", function), boundscheck=True, error_model="numpy", _nrt=True)


def _difference(got: Episodes | None, wanted: Episodes, max_steps: int) -> str | None:
    """Describe the first difference between the kernel's episodes and the environment's, or return None."""
    if got is None or wanted.failure:
        return wanted.failure or "it gave a number that is not finite"
    for seed, ours, theirs in zip(TRIAL_SEEDS, got.trajectories, wanted.trajectories, strict=True):
        if not theirs.terminated and len(theirs.rewards) < max_steps:
            return f"the environment truncates itself at step {len(theirs.rewards)}; make that --max-steps"
        for step, (our_step, their_step) in enumerate(zip(_steps(ours), _steps(theirs), strict=False)):
            for name, value in their_step.items():
                if not np.allclose(our_step[name], value, rtol=TOLERANCE, atol=TOLERANCE):
                    return f"at step {step} of seed {seed}, {name} is {our_step[name]} but should be {value}"
    return None


def _steps(trajectory: Trajectory) -> list[dict[str, Any]]:
    rewards, last = [0.0, *trajectory.rewards], len(trajectory.rewards)
    return [
        {
            "the observation": observation,
            "the reward": rewards[step],
            "terminated": trajectory.terminated and step == last,
        }
        for step, observation in enumerate(trajectory.observations[: COMPARED_STEPS + 1])
    ]
