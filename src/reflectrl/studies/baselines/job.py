"""Train one learner until the episodes are spent, then score it on the same held-out seeds as a search.

Training is repeatable from the seed, so an interrupted run trains again and keeps no checkpoint.
"""

import inspect
from contextlib import closing
from copy import deepcopy
from logging import getLogger
from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from reflectrl.base.errors import InputError
from reflectrl.rollouts.scoring import heldout_seeds, mean_interval
from reflectrl.runs.run import Run
from reflectrl.runs.settings import nearest
from reflectrl.studies.baselines.environment import FlatEnvironment
from reflectrl.studies.baselines.settings import BaselineSettings
from reflectrl.tasks.loading import load_task

BLOCK = 20  # training episodes that count as one iteration: as many as score a policy in the papers
ACTION_NOISE = 0.1  # TD3's (Fujimoto et al., arXiv 1802.09477); the library's default is not to explore at all


def execute(settings: BaselineSettings, run: Run) -> dict[str, Any]:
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
    """The library's class for the method, once the options are known to be its own."""
    learner = getattr(sb3_contrib if settings.method == "trpo" else stable_baselines3, settings.method.upper())
    known = [name for name in inspect.signature(learner).parameters if name not in ("policy", "env", "seed")]
    for option in settings.options:
        if option not in known:
            raise InputError(f"{settings.method} has no option '{option}'. {nearest(option, known)}")
    return learner


def _make_learner(settings: BaselineSettings, environment: FlatEnvironment) -> Any:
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
    rewards: list[float] = []

    def after_step(*scopes: Any) -> bool:
        done, recorded = len(environment.returns), BLOCK * len(rewards)
        if done in (recorded + BLOCK, episodes):
            rewards.append(float(np.mean(environment.returns[recorded:])))
            run.record("iteration", iteration=len(rewards), episodes=done, reward=rewards[-1], best=max(rewards))
            run.progress("episodes", done, episodes, reward=rewards[-1])
        return done < episodes

    learner.learn(episodes * max_steps, callback=after_step)


def _score(learner: Any, environment: FlatEnvironment, seeds: Any) -> np.ndarray:
    """The returns of the final network, which takes its most likely action."""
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
