"""The demo as a task. Its policy is built on first use and kept in the user's cache folder."""

from functools import partial
from logging import getLogger

from filelock import FileLock

from reflectrl.models.cache import cache_folder
from reflectrl.prompt_exploration.demo.cloning import clone_policy
from reflectrl.prompt_exploration.demo.level import DeliveryRoom, caption
from reflectrl.prompt_exploration.demo.policy import DemoPolicy
from reflectrl.prompt_exploration.task import PromptTask
from reflectrl.runs.checkpoints import load_state, save_state

RECIPE = 1  # raise it whenever the level, the policy or the cloning changes
PROMPT = "put the ball next to the blue box"
DESCRIPTION = "The robot is the red triangle, seen from above. The room holds a ball, a key and two boxes."


def demo_task() -> PromptTask:
    path = cache_folder() / f"explore-demo-{RECIPE}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            getLogger(__name__).warning("Building the demo's policy, once, into %s.", path)
            save_state(path, clone_policy().state_dict())
    policy = DemoPolicy()
    policy.load_state_dict(load_state(path))
    return PromptTask(partial(DeliveryRoom, ("ball", "blue")), policy, PROMPT, DESCRIPTION, caption)
