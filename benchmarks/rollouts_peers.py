"""The loops that benchmarks/rollouts.py compares with. It imports no reflectrl, so that envpool's Python can run it."""

import json
import sys
import time

import numpy as np


def plain_loop(env, weights, seeds):
    """What a user would write. `weights` is (policies, observation + 1, outputs). Returns the steps taken."""
    space, steps = env.action_space, 0
    discrete = not space.shape
    for policy in weights:
        matrix, bias = policy[:-1], policy[-1]
        for seed in seeds:
            (observation, _), done = env.reset(seed=seed), False
            while not done:
                scores = observation @ matrix + bias
                action = scores.argmax() if discrete else scores.clip(space.low, space.high).astype(space.dtype)
                observation, _, terminated, truncated, _ = env.step(action)
                steps, done = steps + 1, terminated or truncated
    return steps


def vector_rate(envs, space, weights, seconds):
    """Steps a second. Nothing is seeded or added up, and a reset counts as a step: all in the peer's favour."""
    observations, _ = envs.reset()
    weights = weights[np.arange(len(observations)) % len(weights)]
    matrices, biases = np.ascontiguousarray(weights[:, :-1]), weights[:, -1]
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        scores = np.einsum("ni,nio->no", observations, matrices) + biases
        actions = scores.clip(space.low, space.high) if space.shape else scores.argmax(axis=1)
        observations = envs.step(actions.astype(space.dtype))[0]
        steps += len(observations)
    envs.close()
    return steps / elapsed


def envpool_rate(env_id, weights, sizes, seconds):
    import envpool

    pools = (envpool.make(env_id, "gymnasium", num_envs=size) for size in sizes)
    return max(vector_rate(pool, pool.action_space, np.array(weights), seconds) for pool in pools)


if __name__ == "__main__":
    print(envpool_rate(*json.load(sys.stdin)))
