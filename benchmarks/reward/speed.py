"""Scoring one candidate on 1,000,000 transitions and 10,000 noisy copies, against a plain Python loop."""

import resource
import time
from contextlib import closing

import numpy as np
import psutil

from reflectrl.prof.data.dataset import Transitions
from reflectrl.prof.ranking import split_samples
from reflectrl.prof.sandbox import Sandbox
from reflectrl.prof.settings import RewardSettings

STEPS, OBSERVATIONS, ACTIONS = 1000, 11, 3  # Hopper's
LOOPED_TRANSITIONS = 100_000  # the loop's time is scaled up from these
PROGRAMS = {
    "NumPy calls and a branch": """
import numpy as np

def reward(obs, action, next_obs):
    height, angle = next_obs[0], next_obs[1]
    forward = float(np.clip(next_obs[5], -1.0, 5.0))
    posture = np.exp(-5.0 * angle**2) - 0.5 * abs(height - 1.25)
    effort = 0.001 * np.sum(np.square(action))
    if height < 0.7 or abs(angle) > 0.2:
        return forward - effort - 1.0
    return float(forward + posture - effort + 1.0)
""",
    "three terms of arithmetic": """
def reward(obs, action, next_obs):
    return 1.0 + 1.0 * next_obs[5] - 2.0 * next_obs[1] ** 2 - 0.1 * action[0] ** 2
""",
}


def episodes(count):
    generator, rows = np.random.default_rng(count), count * STEPS
    columns = (generator.standard_normal((rows, size), np.float32) for size in (OBSERVATIONS, ACTIONS, OBSERVATIONS))
    return Transitions(*columns, np.zeros(rows, bool), np.arange(rows) % STEPS == STEPS - 1)


def loop_seconds(source, data):
    namespace = {}
    exec(source, namespace)
    reward = namespace["reward"]
    parts = [
        part[:LOOPED_TRANSITIONS].astype(float) for part in (data.observations, data.actions, data.next_observations)
    ]
    started = time.process_time()
    sum(reward(*transition) for transition in zip(*parts, strict=True))
    return (time.process_time() - started) / LOOPED_TRANSITIONS


def processor_seconds(sandbox):
    """Return the time of both processes. Each runs on one thread, as the loop does."""
    child = psutil.Process(sandbox.process.pid).cpu_times()[:2] if sandbox.process else ()
    return time.process_time() + sum(child)


def main():
    data, settings = episodes(1000), RewardSettings.parse(data={}, expert={}, model="none", holdout=0)
    transitions = len(data) + settings.copies * STEPS
    with closing(Sandbox(split_samples(data, episodes(1), settings), settings.code_seconds)) as sandbox:
        started = processor_seconds(sandbox)
        sandbox.returns(PROGRAMS["three terms of arithmetic"], "fitted")
        print(f"Starting the process and drawing the noise, once a run: {processor_seconds(sandbox) - started:.1f} s")
        for name, source in PROGRAMS.items():
            started = processor_seconds(sandbox)
            sandbox.returns(source, "fitted", verify=True)
            batched, looped = processor_seconds(sandbox) - started, transitions * loop_seconds(source, data)
            print(f"{name}: {batched:.2f} s against {looped:.1f} s, {looped / batched:.0f}x")
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"Peak memory of both processes, added (Linux): {(own + child) / 1e9:.2f} GB")
