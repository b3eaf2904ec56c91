"""What `explore` works on: an environment, a policy, and the prompt under which that policy fails."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from reflectrl.errors import InputError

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
    """Without importing torch, which discovery alone does not need."""
    return "torch" in sys.modules and isinstance(policy, sys.modules["torch"].nn.Module)
