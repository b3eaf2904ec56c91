"""The job that trains one of Stable-Baselines3's learners on a search's budget of episodes.

Only a study starts it. The final network is scored on the same held-out seeds as a search. Training is repeatable from
the seed, so an interrupted run trains again and keeps no checkpoint. Stable-Baselines3 is imported only when needed.
"""

import inspect
from contextlib import closing
from copy import deepcopy
from logging import getLogger
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pydantic import Field

from reflectrl.base.errors import InputError
from reflectrl.base.statistics import mean_interval
from reflectrl.policy_search.settings import DEFAULT_EPISODES
from reflectrl.rollouts.scoring import RemoteEnvironment, heldout_seeds
from reflectrl.runs.blocks import Chart, Figures, Section, Series, show
from reflectrl.runs.run import Run
from reflectrl.runs.settings import Reference, Settings, nearest
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.task import Task

Algorithm = Literal["ppo", "trpo", "a2c", "dqn", "sac", "td3", "ddpg"]
EPISODES_PER_ITERATION = 20  # as many episodes as score one policy in the papers
ACTION_NOISE = 0.1  # TD3's (Fujimoto et al., arXiv 1802.09477); the library's default is not to explore at all
MAX_CHOICES = 4096  # the most discrete actions, counting every combination


class BaselineSettings(Settings):
    """The settings of one baseline run."""

    task: Reference
    method: Algorithm
    episodes: int = Field(DEFAULT_EPISODES, ge=1, le=10**8)
    seed: int = Field(0, ge=0, lt=2**32)
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_steps: int | None = Field(None, ge=1)
    heldout_episodes: int = Field(100, ge=0, le=10**6)
    options: dict[str, Any] = Field(default_factory=dict, description="Keyword arguments of the learner.")
    normalize: bool = Field(False, description="Scale observations and rewards by running statistics.")


def unmet_need(algorithm: str, task: Task) -> str | None:
    """Return the kind of actions that the algorithm needs, or None if the task has them."""
    action = task.action
    discrete = 0 < action.combinations <= MAX_CHOICES
    continuous = not any(action.counts) and bool(np.isfinite([action.low, action.high]).all())
    if algorithm == "dqn":
        return None if discrete else "discrete actions"
    if algorithm in ("sac", "td3", "ddpg"):
        return None if continuous else "bounded continuous actions"
    return None if discrete or continuous else "actions that are all discrete, or all continuous and bounded"


class FlatEnvironment(gym.Env[np.ndarray, Any]):
    """A task in the spaces that Stable-Baselines3 takes.

    Observations are flat, and actions are numbered from zero or lie in one Box.
    Episodes end at the task's cap on steps.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._inner = RemoteEnvironment(task)
        self._return, self._steps = 0.0, 0
        self.returns: list[float] = []  # the returns of the finished episodes
        self.total_steps = 0
        observation, action = task.observation, task.action
        # As Gymnasium flattens: a discrete entry is one-hot.
        is_discrete = np.array(observation.kinds) == "discrete"
        widths = np.where(is_discrete, observation.counts, 1)
        self._entry = np.repeat(np.arange(observation.size), widths)
        self._is_one_hot = is_discrete[self._entry]
        self._value = observation.low[self._entry] + np.concatenate([np.arange(width) for width in widths])
        self.observation_space = spaces.Box(-np.inf, np.inf, self._entry.shape)
        if action.combinations:
            self.action_space = spaces.Discrete(action.combinations)
        else:
            self.action_space = spaces.Box(action.low.astype(np.float32), action.high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._return, self._steps = 0.0, 0
        # Every episode gets a seed, as in a search, since some environments reseed at every reset.
        observation = self._inner.reset(int(self.np_random.integers(2**31)) if seed is None else seed)
        return self._flat(observation), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        layout = self._task.action
        values = layout.values_at(int(action)) if layout.combinations else np.asarray(action, float)
        observation, reward, terminated, truncated = self._inner.step(values)
        self._return += reward
        self._steps += 1
        self.total_steps += 1
        truncated = truncated or self._steps >= self._task.max_steps
        if terminated or truncated:
            self.returns.append(self._return)
        return self._flat(observation), reward, terminated, truncated, {}

    def close(self) -> None:
        self._inner.close()

    def _flat(self, values: np.ndarray) -> np.ndarray:
        spread = values[self._entry]
        return np.where(self._is_one_hot, spread == self._value, spread).astype(np.float32)


def execute(settings: BaselineSettings, run: Run) -> dict[str, Any]:
    """Train the learner until the episodes are spent, score it, and return the summary."""
    import torch

    task = load_task(settings.task, kwargs=settings.env_kwargs, max_steps=settings.max_steps)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the fastest for networks this small, and the same whatever the number of workers
    try:
        with closing(FlatEnvironment(task)) as environment:
            learner = _make_learner(settings, environment)
            _train(learner, environment, settings.episodes, task.max_steps, run)
            spent = {"episodes": len(environment.returns), "steps": environment.total_steps}
            returns = _score(learner, environment, heldout_seeds(settings.seed, settings.heldout_episodes))
    finally:
        torch.set_num_threads(threads)
    if not learner._n_updates:
        getLogger(__name__).warning(
            f"{settings.method} made no update in its {spent['steps']:,} steps on {task.name}, so its score is an "
            "untrained network's. Raise episodes, or lower n_steps or learning_starts in `options`."
        )
    identity = {"task": task.name, "method": settings.method, "model": "none", "seed": settings.seed}
    mean, interval = mean_interval(returns) if len(returns) else (None, None)
    return identity | spent | {"heldout_return": mean, "heldout_ci": interval, "stop_reason": "episodes"}


def learner_class(settings: BaselineSettings) -> Any:
    """Return the library's class for the method. Raises `InputError` if it does not take one of the options."""
    import sb3_contrib
    import stable_baselines3

    learner = getattr(sb3_contrib if settings.method == "trpo" else stable_baselines3, settings.method.upper())
    known = [name for name in inspect.signature(learner).parameters if name not in ("policy", "env", "seed")]
    for option in settings.options:
        if option not in known:
            raise InputError(f"{settings.method} has no option '{option}'. {nearest(option, known)}")
    return learner


def _make_learner(settings: BaselineSettings, environment: FlatEnvironment) -> Any:
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class Learner(learner_class(settings)):  # type: ignore[misc]
        def _update_current_progress_remaining(self, *steps: int) -> None:
            # Schedules, such as DQN's exploration, must follow the budget, which is in episodes and not in steps.
            self._current_progress_remaining = 1 - len(environment.returns) / settings.episodes

    options: dict[str, Any] = {"device": "cpu"}
    if settings.method in ("td3", "ddpg"):
        zeros = np.zeros(environment.action_space.shape or ())
        options["action_noise"] = NormalActionNoise(zeros, zeros + ACTION_NOISE)
    options |= deepcopy(settings.options)  # the library writes into policy_kwargs
    batched = DummyVecEnv([lambda: environment])
    scaled = VecNormalize(batched) if settings.normalize else batched
    learner = Learner("MlpPolicy", scaled, seed=settings.seed, **options)
    learner.set_logger(Logger(None, []))
    return learner


def _train(learner: Any, environment: FlatEnvironment, episodes: int, max_steps: int, run: Run) -> None:
    """Train for this many episodes, and record the mean return of each iteration."""
    rewards: list[float] = []

    def after_step(*scopes: Any) -> bool:
        done, recorded = len(environment.returns), EPISODES_PER_ITERATION * len(rewards)
        if done in (recorded + EPISODES_PER_ITERATION, episodes):
            rewards.append(float(np.mean(environment.returns[recorded:])))
            run.record("iteration", iteration=len(rewards), episodes=done, reward=rewards[-1], best=max(rewards))
            run.progress("episodes", done, episodes, reward=rewards[-1])
        return done < episodes

    learner.learn(episodes * max_steps, callback=after_step)


def _score(learner: Any, environment: FlatEnvironment, seeds: Any) -> np.ndarray:
    """Return the final network's return on each seed, when it takes its most likely action."""
    scaling = learner.get_vec_normalize_env()
    environment.returns.clear()
    for seed in seeds:
        observation, ended = environment.reset(seed=int(seed))[0], False
        while not ended:
            action, _ = learner.predict(
                scaling.normalize_obs(observation) if scaling else observation, deterministic=True
            )
            observation, _, terminated, truncated, _ = environment.step(action)
            ended = terminated or truncated
    return np.array(environment.returns)


def sections(run: StoredRun) -> list[Section]:
    """Return the report's content: the held-out return and the training curve."""
    summary = run.summary or {}
    iterations = run.data("iteration")
    figures = {"Held-out return": show(summary.get("heldout_return")), "Episodes": show(summary.get("episodes"))}
    curve = Series("training", [one["episodes"] for one in iterations], [one["reward"] for one in iterations])
    return [Section("Result", [Figures(figures), Chart("Training episodes", "episodes", "mean return", [curve])])]
