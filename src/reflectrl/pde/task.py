"""The task of `explore`: an environment, a policy and the prompt under which it should succeed; and its seeding."""

import copy
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError, require_extra
from reflectrl.runs.run import derive_seed
from reflectrl.runs.user_code import describe_exception, is_factory_reference, load_factory


def episode_seed(*parts: object, heldout: bool = False) -> int:
    """Derive an episode's seed. Held-out seeds are odd and all others even, so that training never sees one."""
    return derive_seed(*parts) // 2 * 2 + heldout


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which a user's policy draws from, and put them back afterwards."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    if torch:
        torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


MAX_PROMPT_CHARACTERS = 2000


@dataclass(frozen=True)
class PromptTask:
    """A language-conditioned policy and its environment.

    Attributes:
        env: A function that makes a Gymnasium environment, or one environment, such as a real robot. With
            `render_mode="rgb_array"` the model is shown frames. An episode succeeds if `info["is_success"]` or
            `info["success"]` is ever true or, where neither is used and the reward is sparse, if it is ever positive.
        policy: For discovery alone, a function `(observation, prompt) -> action`, or an object with such an `act`
            and perhaps a `reset()`. For training, a torch module whose `forward(observations, prompts)` takes a
            batch and returns a distribution over actions, or a distribution and values.
        prompt: The original instruction. Success is always reported under it.
        description: What the model should know about the setting.
        caption: Puts the environment's present state into words, for a model that cannot see.
        max_steps: Cap on an episode's steps.

    Examples:
        >>> import gymnasium
        >>> def policy(observation, prompt):
        ...     return 2 if "right" in prompt else 0
        >>> task = reflectrl.PromptTask(lambda: gymnasium.make("FrozenLake-v1"), policy, "reach the goal", max_steps=20)
        >>> task.policy(0, task.prompt)
        0
    """

    env: Any
    policy: Any
    prompt: str
    description: str = ""
    caption: Callable[[Any], str] | None = None
    max_steps: int = 1000

    def __post_init__(self) -> None:
        if not (isinstance(self.prompt, str) and 0 < len(self.prompt.strip()) <= MAX_PROMPT_CHARACTERS):
            raise InputError(f"The task's prompt must be text of 1 to {MAX_PROMPT_CHARACTERS:,} characters.")
        if not (callable(self.env) or hasattr(self.env, "step")):
            raise InputError("The task's env must be an environment or make one, as `lambda: gymnasium.make(ID)` does.")
        if not (callable(self.policy) or hasattr(self.policy, "act")):
            raise InputError("The task's policy must be a torch module, or have `act(observation, prompt)`.")
        if not (self.caption is None or callable(self.caption)):
            raise InputError("The task's caption must be a function of the environment. Give text as its description.")
        if not (isinstance(self.max_steps, Real) and self.max_steps >= 1):
            raise InputError("The task's max_steps must be a number, 1 or more.")


def is_module(policy: Any) -> bool:
    """Return whether the policy is a torch module, without importing torch, which discovery alone does not need."""
    return "torch" in sys.modules and isinstance(policy, sys.modules["torch"].nn.Module)


def load_task(reference: Any, trains: bool) -> PromptTask:
    """Return the task for `demo`, a `file.py:factory`, a factory or a task. A policy that `trains` is copied first."""
    if isinstance(reference, PromptTask):
        task = reference
    elif reference == "demo":
        require_extra("explore", "torch", "transformers", "minigrid")
        from reflectrl.pde.demo import demo_task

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
