"""Searches under kills and outages at random moments. Each must end with the unbroken run's summary and policy."""

import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil

import reflectrl
from benchmarks.harness import finish

SIMULATOR = """
import gymnasium as gym
import numpy as np

def need_licence():
    if os.path.exists("down"):
        raise ConnectionError("the licence server is down")

class Cart(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self):
        need_licence()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.is_doomed = self.np_random.uniform(-2, 2, 1), self.np_random.random() < 0.03
        return self.x, {}

    def step(self, action):
        need_licence()
        if self.is_doomed and abs(self.x[0]) < 1:
            raise ArithmeticError("the solver diverged")
        self.x = self.x + 0.3 * action
        return self.x, -abs(self.x[0]), False, False, {}
"""
SEARCH = {"model": "none", "episodes": 300, "heldout_episodes": 50, "max_steps": 30}
SEEDS, FAULTS_A_RUN, MAX_STARTS = 5, 3, 10
FAULTS = ("main process killed", "worker killed", "short outage", "long outage")
DOWN = Path("down")


def search_or_resume(out, seed, workers):
    logging.disable()
    try:
        finish(Path(out), reflectrl.search, "cart.py:Cart", seed=seed, workers=workers, **SEARCH)
    except (reflectrl.RunError, reflectrl.InputError):
        sys.exit(1)


def strike(fault, main, draw):
    """Cause the fault, and return whether it found something to hit."""
    if fault == "main process killed":
        main.kill()
    elif fault == "worker killed":
        with suppress(psutil.Error, IndexError):
            draw.choice([child for child in psutil.Process(main.pid).children() if child.name() != "sh"]).kill()
            return True
        return False
    else:
        DOWN.touch()
        main.join(draw.uniform(0.001, 0.3) if fault == "short outage" else None)
        DOWN.unlink()
    return True


def run_with_faults(out, seed, workers, faults, seconds, draw):
    """Start a run, and resume it until it ends. Returns its result, and the faults that struck while it ran."""
    struck = Counter()
    for _ in range(MAX_STARTS):
        # Forked, so that each start costs no imports.
        main = multiprocessing.get_context("fork").Process(target=search_or_resume, args=(out, seed, workers))
        main.start()
        while faults and main.is_alive():
            main.join(draw.uniform(0, seconds / 2))
            if main.is_alive() and strike(faults[-1], main, draw):
                struck[faults.pop()] += 1
                main.join(0.05)
        main.join()
        if main.exitcode == 0:
            return [Path(out, name).read_text() for name in ("summary.json", "policy.json")], struck
    return None, struck


def all_agree(runs):
    Path("cart.py").write_text(SIMULATOR)
    reflectrl.search("cart.py:Cart", out="warm", workers=1, **SEARCH)
    start = time.monotonic()
    unbroken = [run_with_faults(f"unbroken{seed}", seed, 1, [], 0, None)[0] for seed in range(SEEDS)]
    assert all(unbroken)
    seconds, struck, same = (time.monotonic() - start) / SEEDS, Counter(), 0
    for run in range(runs):
        draw = random.Random(run)
        faults = draw.choices(FAULTS, k=FAULTS_A_RUN)
        result, hits = run_with_faults(f"run{run}", run % SEEDS, draw.choice([1, 2]), list(faults), seconds, draw)
        struck += hits
        same += result == unbroken[run % SEEDS]
        if result != unbroken[run % SEEDS]:
            print(f"run {run} differs, after {faults[::-1]}: see {Path.cwd()}", flush=True)
    print(f"{same} of {runs} runs ended with the unbroken result, after {dict(struck)}")
    return same == runs


def main(runs: int = 100) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # threads do not survive a fork
    logging.disable()
    with chdir(tempfile.mkdtemp(prefix="resilience-")):
        sys.exit(not all_agree(runs))
