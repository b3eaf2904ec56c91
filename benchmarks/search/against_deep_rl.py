"""Wall time and simulator steps to a given score: `auto` against Stable-Baselines3's PPO and SAC.

Run it alone on the machine. `auto` has its defaults, and its time includes confirming the score. The learners have the
settings of RL Baselines3 Zoo (Raffin, 2020), and the time of scoring them is left out. One that has not reached the
score in `--patience` times `auto`'s time is stopped. LunarLander needs `pip install box2d`.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

import reflectrl
from benchmarks.harness import measured, print_table

SCORES = {"Pendulum-v1": -200, "LunarLanderContinuous-v3": 200, "Hopper-v5": 2000}
SCORING_EPISODES, SCORINGS = 20, 12
ZOO: dict[tuple[str, type], dict[str, Any]] = {
    ("Pendulum-v1", PPO): {
        "steps": 1e5,
        "copies": 4,
        "n_steps": 1024,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
    ("Pendulum-v1", SAC): {"steps": 2e4, "learning_rate": 1e-3},
    ("LunarLanderContinuous-v3", PPO): {
        "steps": 1e6,
        "copies": 16,
        "n_steps": 1024,
        "gae_lambda": 0.98,
        "gamma": 0.999,
        "n_epochs": 4,
        "ent_coef": 0.01,
    },
    ("LunarLanderContinuous-v3", SAC): {
        "steps": 5e5,
        "learning_rate": lambda left: 7.3e-4 * left,
        "tau": 0.01,
        "learning_starts": 10_000,
        "policy_kwargs": {"net_arch": [400, 300]},
    },
    ("Hopper-v5", PPO): {
        "steps": 1e6,
        "normalize": True,
        "batch_size": 32,
        "n_steps": 512,
        "gamma": 0.999,
        "learning_rate": 9.80828e-05,
        "ent_coef": 0.00229519,
        "n_epochs": 5,
        "gae_lambda": 0.99,
        "max_grad_norm": 0.7,
        "vf_coef": 0.835671,
        "policy_kwargs": {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "net_arch": [256, 256],
        },
    },
    ("Hopper-v5", SAC): {"steps": 1e6, "learning_starts": 10_000},
}


def search(task: str, seed: int) -> tuple[float, int, float]:
    """Return the seconds and steps that `auto` takes to the score, and its held-out return."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"model": "none", "seed": seed, "heldout_episodes": 0}
        reflectrl.search(task, episodes=10, out=Path(folder, "compiling"), **options)
        began = time.perf_counter()
        result = reflectrl.search(task, target=SCORES[task], out=Path(folder, "timed"), **options)
        seconds = time.perf_counter() - began
        return seconds, result.steps, reflectrl.evaluate(result.folder, episodes=100)["mean_return"]


def learn(
    task: str, kind: type, seed: int, patience: float, steps: float, copies: int = 1, normalize: bool = False, **options
) -> tuple[float, int, float]:
    """Return the learner's seconds, steps and return, when it first reached the score or was stopped."""
    training, scoring = make_vec_env(task, copies, seed), make_vec_env(task, 1, seed + 10**6)
    if normalize:
        training, scoring = VecNormalize(training, gamma=options["gamma"]), VecNormalize(scoring, training=False)
    learner = kind("MlpPolicy", training, seed=seed, device="cpu", **options)
    seconds, score, resumed = 0.0, -float("inf"), time.perf_counter()

    def goes_on(*_: Any) -> bool:
        nonlocal seconds, score, resumed
        if (stretch := time.perf_counter() - resumed) > patience / SCORINGS:
            sync_envs_normalization(training, scoring)
            seconds, score = seconds + stretch, evaluate_policy(learner, scoring, SCORING_EPISODES)[0]
            resumed = time.perf_counter()
        return score < SCORES[task] and seconds < patience

    learner.learn(int(steps), callback=goes_on)
    return seconds, learner.num_timesteps, float(score)


def main(out: Path, tasks: Sequence[str] = tuple(SCORES), seed: int = 0, patience: float = 6) -> None:
    def rows(task: str) -> Iterator[list[object]]:
        figures = {"auto": measured(out / f"{task}-auto-{seed}.json", partial(search, task, seed))}
        for kind in (PPO, SAC):
            timed = partial(learn, task, kind, seed, patience * figures["auto"][0], **ZOO[task, kind])
            figures[kind.__name__] = measured(out / f"{task}-{kind.__name__}-{seed}-{patience:g}.json", timed)
        for method, (seconds, steps, score) in figures.items():
            yield [task, SCORES[task], method, f"{seconds:.1f}", f"{steps:,}", f"{score:.0f}"]

    print_table(
        ["task", "score", "method", "seconds", "steps", "return"], (row for task in tasks for row in rows(task))
    )
