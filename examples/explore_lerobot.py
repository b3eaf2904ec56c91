"""Discovery for a LeRobot-style policy, which has `select_action` and no log-probabilities.

    reflectrl explore examples/explore_lerobot.py:make --method discovery-only --rounds 1

`make` uses a stand-in, so that it runs without LeRobot. In your own factory, give `from_checkpoint(...)` as the policy.
"""

from collections import deque

import torch
from explore_reach import PROMPT, Policy, Table

import reflectrl


class LeRobotActor:
    """Turns `select_action(batch)` into the `act(observation, prompt)` that discovery needs."""

    def __init__(self, policy, to_batch, preprocess=lambda batch: batch, postprocess=lambda action: action):
        self.policy, self.to_batch, self.preprocess, self.postprocess = policy, to_batch, preprocess, postprocess

    def reset(self):
        self.policy.reset()  # or actions queued under the last prompt would start the next episode

    @torch.inference_mode()
    def act(self, observation, prompt):
        # The prompt goes in before the preprocessor, which tokenises it.
        batch = self.preprocess(self.to_batch(observation) | {"task": [prompt]})
        return self.postprocess(self.policy.select_action(batch))[0].cpu().numpy()


def from_checkpoint(kind, checkpoint):
    """A real policy, such as ("smolvla", FOLDER)."""
    from lerobot.envs.utils import preprocess_observation
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    policy = get_policy_class(kind).from_pretrained(checkpoint).eval()
    return LeRobotActor(policy, preprocess_observation, *make_pre_post_processors(policy.config, checkpoint))


class StandIn:
    """Plans two actions at a time and hands them out one by one, as LeRobot's policies do with their chunks."""

    def __init__(self):
        self.network, self.queue = Policy(), deque()

    def reset(self):
        self.queue.clear()

    def select_action(self, batch):
        if not self.queue:
            self.queue.extend(self.network(batch["observation.state"], batch["task"]).sample((2,)).clamp(-1, 1))
        return self.queue.popleft()


def make():
    actor = LeRobotActor(StandIn(), lambda observation: {"observation.state": torch.from_numpy(observation)[None]})
    return reflectrl.PromptTask(env=Table, policy=actor, prompt=PROMPT, max_steps=12)
