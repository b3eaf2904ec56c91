"""Defines the task of `explore`, and plays its episodes, each under one prompt, in several environments at once.

A task is an environment, a policy, and the prompt under which that policy should succeed.
"""

import copy
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import VectorEnv

from reflectrl.base.errors import InputError, ReflectRLError, RunError, require_extra
from reflectrl.runs.run import derive_seed
from reflectrl.runs.user_code import close_or_warn, describe_exception, is_factory_reference, load_factory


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


SUCCESS_KEYS = ("is_success", "success")  # Gymnasium-Robotics and Stable-Baselines3; Meta-World and ManiSkill


class Decision(NamedTuple):
    """A policy's action at one step, with what PPO needs to train on it."""

    action: Any  # the action as the environment takes it
    sample: Any = None  # the action as the policy drew it, before clipping
    log_prob: float = 0.0
    value: float = 0.0


class Actor(Protocol):
    """A policy that chooses actions for a batch of observations and their prompts."""

    def begin_episode(self) -> None: ...

    def decide(self, observations: Sequence[Any], prompts: Sequence[str]) -> list[Decision]: ...


class PlainActor:
    """Wraps any `act(observation, prompt)`. That may keep state between steps, so it gets only one environment."""

    def __init__(self, policy: Any) -> None:
        self.act = getattr(policy, "act", policy)
        self.begin_episode = getattr(policy, "reset", lambda: None)

    def decide(self, observations: Sequence[Any], prompts: Sequence[str]) -> list[Decision]:
        actions = [self.act(*seen) for seen in zip(observations, prompts, strict=True)]
        for action in actions:
            if action is None or (isinstance(action, float | np.floating | np.ndarray) and np.any(action != action)):
                raise RunError(f"The policy's action is {action}. Check the policy, and its observations for NaN.")
        return list(map(Decision, actions))


@dataclass
class Episode:
    """One episode under one prompt. `EnvironmentPool.play` fills in all but the seed and the prompt."""

    seed: int
    prompt: str
    verdict: bool | None = None  # None until a step's info holds one of `SUCCESS_KEYS`
    action: Any = None  # the latest action
    rewards: list[float] = field(default_factory=list)
    observations: list[Any] = field(default_factory=list)  # these two are kept for training only
    decisions: list[Decision] = field(default_factory=list)

    @property
    def success(self) -> bool:
        """Whether the environment reported success or, if it reports none, paid a positive reward."""
        return any(reward > 0 for reward in self.rewards) if self.verdict is None else self.verdict


def _is_dense(episodes: Sequence[Episode]) -> bool:
    """Return whether the reward is dense: positive in several sizes within an episode, or at every step of all."""
    is_graded = any(len({reward for reward in each.rewards if reward > 0}) > 1 for each in episodes)
    return is_graded or all(len(each.rewards) > 1 and min(each.rewards) > 0 for each in episodes)


# Called with the episode, its environment, the observation, and whether it is the last one.
Watcher = Callable[[Episode, Any, Any, bool], None]


@contextmanager
def user_code(error_class: type[ReflectRLError]) -> Iterator[None]:
    """Report a fault in the user's policy or environment in one line."""
    try:
        yield
    except RunError as error:
        raise error_class(str(error)) from error
    except ReflectRLError:
        raise
    except Exception as error:
        raise error_class(f"The policy or its environment failed with {describe_exception(error)}. Fix it.") from error


class EnvironmentPool:
    """Copies of a task's environment, which are stepped side by side so that the policy acts on a batch."""

    def __init__(self, task: PromptTask, copies: int) -> None:
        self.max_steps = task.max_steps
        self._gives_verdicts = False
        self._owned = isinstance(task.env, type) or not hasattr(task.env, "step")
        self.envs = [task.env() for _ in range(copies)] if self._owned else [task.env]
        if isinstance(self.envs[0], VectorEnv) or not hasattr(self.envs[0], "step"):
            raise InputError(
                f"The task's env gave a {type(self.envs[0]).__name__}. Give a single environment, as "
                "`lambda: gymnasium.make(ID)` does."
            )
        if len({id(getattr(env, "unwrapped", env)) for env in self.envs}) < len(self.envs):
            raise InputError("The task's env returns one environment again and again. Make new ones, or use --envs 1.")

    def close(self) -> None:
        for env in self.envs if self._owned else ():
            close_or_warn(env, "the environment")

    def check(self, actor: Actor, prompt: str) -> Any:
        """Take one step and return the observation, so that a wrong signature shows before anything is paid for."""
        env = self.envs[0]
        remedy = "Use Gymnasium's `reset(seed=...) -> (observation, info)` and a `step` that returns five values."
        try:
            start = env.reset(seed=0)
        except TypeError as error:
            raise InputError(f"The environment's reset failed with {describe_exception(error)}. {remedy}") from error
        if not (isinstance(start, tuple) and len(start) == 2):
            raise InputError(f"The environment's reset returns no info. {remedy}")
        actor.begin_episode()
        with seeded(0):
            result = env.step(actor.decide([start[0]], [prompt])[0].action)
        if len(result) != 5:
            raise InputError(f"The environment's step returns {len(result)} values. {remedy}")
        return result[0]

    def play(self, actor: Actor, episodes: Sequence[Episode], keep: bool = False, watch: Watcher | None = None) -> None:
        """Play `episodes` and fill them in. The result depends only on their seeds and prompts, and on the policy.

        `keep` stores the observations and decisions, for training. `watch` is called at every step.
        """
        waiting, idle = deque(episodes), list(self.envs)
        playing: list[tuple[Episode, Any, Any]] = []
        with user_code(RunError), seeded(derive_seed(episodes[0].seed, episodes[0].prompt)):
            while waiting or playing:
                while waiting and idle:
                    episode, env = waiting.popleft(), idle.pop()
                    actor.begin_episode()
                    playing.append((episode, env, env.reset(seed=episode.seed)[0]))
                decisions = actor.decide([seen for *_, seen in playing], [episode.prompt for episode, *_ in playing])
                stepping, playing = playing, []
                for (episode, env, observation), decision in zip(stepping, decisions, strict=True):
                    episode.action = decision.action
                    if watch:
                        watch(episode, env, observation, False)
                    if keep:  # copied, since an environment may reuse its arrays
                        episode.observations.append(copy.deepcopy(observation))
                        episode.decisions.append(decision)
                    observation, ended = self._step(episode, env, decision.action)
                    if not ended:
                        playing.append((episode, env, observation))
                        continue
                    if watch:
                        watch(episode, env, observation, True)
                    idle.append(env)
        self._judge(episodes)

    def _judge(self, episodes: Sequence[Episode]) -> None:
        """Settle each episode's success. If the environment ever reports success, no report means failure."""
        self._gives_verdicts |= any(episode.verdict is not None for episode in episodes)
        if self._gives_verdicts:
            for episode in episodes:
                episode.verdict = bool(episode.verdict)
        elif _is_dense(episodes):
            raise RunError(
                'The reward is dense, so it does not tell which episodes succeed. Set info["is_success"] to True or '
                "False in every episode; the last step is enough."
            )

    def _step(self, episode: Episode, env: Any, action: Any) -> tuple[Any, bool]:
        observation, reward, terminated, truncated, info = env.step(action)
        if not math.isfinite(reward):
            raise RunError(
                f"The reward is {reward} at step {len(episode.rewards)} from seed {episode.seed}. Fix the environment."
            )
        episode.rewards.append(float(reward))
        if key := next((key for key in SUCCESS_KEYS if key in info), None):
            episode.verdict = episode.verdict or bool(info[key])
        return observation, terminated or truncated or len(episode.rewards) >= self.max_steps
