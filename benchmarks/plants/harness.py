"""What the benchmarks on these plants share: a plain loop that scores every controller, and runs that resume."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np

import reflectrl
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import load_controller
from reflectrl.policy_search.loop import Method
from reflectrl.policy_search.methods import programs
from reflectrl.policy_search.numeric.tuner import Tuner
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.task import Task

HERE = Path(__file__).resolve().parent
OUT = HERE.parent / "out" / "plants"
PLANTS = ("heater", "maglev", "coldstore", "inventory", "cartpole", "reactor", "motor", "winder", "valve")
HELDOUT = range(7_000_000, 7_000_100)  # no search draws a seed this small


@cache
def task_of(plant: str) -> Task:
    return load_task(HERE / f"{plant}.toml")


@cache
def _environment(plant: str) -> gym.Env:
    return task_of(plant).make()


def textbook(plant: str) -> Path:
    return HERE / "textbook" / f"{plant}.py"


def controller(plant: str, file: Path) -> Policy:
    return load_controller(file, task_of(plant).observation, task_of(plant).action)


def play(plant: str, policy: Policy, seeds: Iterable[int]) -> np.ndarray:
    """Each seed's return, from Gymnasium's own loop."""
    environment, returns = _environment(plant), []
    for seed in seeds:
        observation, total = environment.reset(seed=seed)[0], 0.0
        policy.reset()
        for _ in range(task_of(plant).max_steps):
            observation, reward, terminated, truncated, _ = environment.step(policy.act(observation))
            total += float(reward)
            if terminated or truncated:
                break
        returns.append(total)
    return np.array(returns)


def search(plant: str, folder: Path, **options: Any) -> Policy:
    if (folder / "run.json").exists():
        return reflectrl.resume(folder).policy
    options = {"model": "none", "workers": 1, "heldout_episodes": 0} | options
    return reflectrl.search(HERE / f"{plant}.toml", out=folder, **options).policy


def tune_only(plant: str, folder: Path, start: Path, **options: Any) -> Policy:
    """A search in which the tuner of `start` is the only proposer, so that its structure stays as it is."""
    with patch.object(programs, "method", lambda context: Method([Tuner(context, context.starts[-1])])):
        return search(plant, folder, start=str(start), **options)


def save_score(plant: str, policy: Policy, file: Path) -> None:
    score = {"returns": play(plant, policy, HELDOUT).tolist(), "kind": policy.form.kind, "text": policy.describe()}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(score))


def read_scores(folder: Path, pattern: str) -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted(folder.glob(pattern))]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")
