"""The back ends' speed and overheads, beside a plain loop, Gymnasium's vector environments and envpool.

Each case times its contenders in turn, several times, and keeps each one's best. --cases takes tasks, and slow, r2po,
r2po-falling, iterations, memory and overheads. --envpool is the interpreter of an environment that has envpool.
"""

import json
import math
import multiprocessing
import os
import resource
import subprocess
import tempfile
import time
import timeit
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import reflectrl
from benchmarks import rollouts_peers as peers
from benchmarks.harness import measured, print_table
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.tasks.loading import load_task

CORES = len(os.sched_getaffinity(0))
ROUNDS = 3
SECONDS = 0.25  # of one timing, roughly
POLICIES = 32
CLASSIC = ["CartPole", "MountainCar", "MountainCarContinuous", "Pendulum-v1", "Acrobot-v1"]
COMPILED = [*CLASSIC, "Pong", "Navigation", "FrozenLake", "CliffWalking", "Maze", "Nim"]
MUJOCO = [
    "InvertedPendulum",
    "InvertedDoublePendulum",
    "Reacher",
    "Swimmer",
    "Hopper",
    "Walker2d",
    "HalfCheetah-v5",
    "Ant-v5",
]
LONG_EPISODES = ("Swimmer", "HalfCheetah-v5")  # the plain loop plays fewer policies
PEERS = ("plain", "vector", "envpool", "processes")
BALANCING = np.array([0, 0.5, 0, 1, 0, 5, 0, 2, 0, 0])


def rate(work):
    """Return the steps a second of `work()`, which returns its steps."""
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def best_of_rounds(contenders):
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    return {name: max(each[name] for each in rounds) for name in contenders}


def steps_of(backend, policies, seeds):
    return sum(int(episodes.lengths.sum()) for episodes in backend.evaluate(policies, seeds))


def table_loop(env, policies, seeds):
    steps, space = 0, env.observation_space
    strides = np.array([1, space.nvec[0]]) if space.shape else None
    for table in (policy.params.tolist() for policy in policies):
        for seed in seeds:
            (state, _), done = env.reset(seed=seed), False
            while not done:
                state, _, terminated, truncated, _ = env.step(table[state if strides is None else state @ strides])
                steps, done = steps + 1, terminated or truncated
    return steps


def seeds_for(work):
    """Return enough seeds for `work(seeds)` to take about SECONDS."""
    count = 1
    while (elapsed := 1 / rate(lambda count=count: bool(work(count)))) < SECONDS / 4:
        count *= 4
    return math.ceil(count * SECONDS / elapsed)


def throughput(name, envpool):
    """Time random policies, such as a search starts with. Every episode is seeded."""
    task, random = load_task(name), np.random.default_rng(0)
    form, env = choose_form(task.observation, task.action), task.make()
    if form.choices:
        policies = [Policy(form, form.random_params(random)) for _ in range(POLICIES)]
        loop = partial(table_loop, env, policies)
    else:
        weights = random.normal(size=(POLICIES, form.inputs + 1, form.outputs))
        policies = [Policy(form, each.ravel()) for each in weights]
        loop = partial(peers.plain_loop, env, weights[: 4 if name in LONG_EPISODES else None])
    with closing(open_backend(task)) as backend:
        ours = partial(steps_of, backend, policies)
        ours([0])
        our_seeds = np.arange(seeds_for(lambda count: ours(np.arange(count))))
        plain_seeds = range(seeds_for(lambda count: loop(range(count))))
        contenders = {
            "reflectrl": lambda: rate(lambda: ours(our_seeds)),
            "plain": lambda: rate(lambda: loop(plain_seeds)),
        }
        if name in CLASSIC + MUJOCO:
            contenders["vector"] = partial(gymnasium_vector_rate, task, weights)
            if envpool:
                contenders["envpool"] = partial(envpool_rate, envpool, task, weights)
        if name in MUJOCO:
            contenders["% in physics"] = partial(physics_share, lambda: ours(our_seeds))
        return best_of_rounds(contenders)


def gymnasium_vector_rate(task, weights):
    """Return the rate of the best of Gymnasium's three kinds of vector environment."""
    kinds = [(32, "sync"), (CORES, "async")]
    if gym.spec(task.source).vector_entry_point:
        kinds.append((4096, "vector_entry_point"))
    vectors = (gym.make_vec(task.source, size, kind) for size, kind in kinds)
    return max(peers.vector_rate(envs, envs.single_action_space, weights, SECONDS) for envs in vectors)


def envpool_rate(python, task, weights):
    order = json.dumps([task.source, weights.tolist(), (64, 1024) if task.name in CLASSIC else (64,), SECONDS])
    done = subprocess.run(
        [python, "-W", "ignore", peers.__file__], input=order, stdout=subprocess.PIPE, text=True, check=True
    )
    return float(done.stdout.split()[-1])


def physics_share(work):
    """Return the percentage of its time that `work` spends inside Batch.step, which is the bare batched physics."""
    from unittest.mock import patch

    from mujoco.batch import Batch

    step, spent = Batch.step, []

    def timed(*arguments):
        start = time.perf_counter()
        step(*arguments)
        spent.append(time.perf_counter() - start)

    with patch.object(Batch, "step", timed):
        return 100 * rate(lambda: work() and sum(spent))


class SlowPendulum(gym.Wrapper):
    """About half a millisecond of pure Python a step."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=25))

    def step(self, action):
        sum(math.sin(number) for number in range(10_000))
        return super().step(action)


def independent_loop(episodes):
    return peers.plain_loop(SlowPendulum(), np.zeros((1, 4, 1)), range(episodes))


def slow_environment():
    """Time calls of 20 episodes, as R2PO makes them, against one process for each core that never waits for another.

    The two are close, so this takes the median of many short rounds.
    """
    task, calls, rounds = load_task(SlowPendulum), 3, 15
    policies = [Policy(choose_form(task.observation, task.action), np.zeros(4))]
    with multiprocessing.Pool(CORES) as pool, closing(open_backend(task)) as backend:
        contenders = {
            "reflectrl": lambda: sum(steps_of(backend, policies, range(20)) for _ in range(calls)),
            "processes": lambda: sum(pool.map(independent_loop, [20 * calls // CORES] * CORES)),
        }
        rates = np.median([[rate(work) for work in contenders.values()] for _ in range(rounds)], axis=0)
    return dict(zip(contenders, rates.tolist(), strict=True))


def r2po_run(iterations, centre):
    """Return the seconds and steps of R2PO with a model that answers at once, with vectors near `centre`."""
    random = np.random.default_rng(0)

    def model(messages):
        return json.dumps({"params": (centre + random.normal(0, 0.3, 10)).round(1).tolist(), "reason": "A guess."})

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = reflectrl.search("CartPole", method="r2po", model=model, iterations=iterations, out=folder)
        return time.perf_counter() - start, result.summary["steps"]


def r2po(centre):
    r2po_run(1, centre)
    loop = partial(peers.plain_loop, load_task("CartPole").make(), centre.reshape(1, 5, 2))
    seeds = range(seeds_for(lambda count: loop(range(count))))

    def ours():
        seconds, steps = r2po_run(100, centre)
        return steps / seconds

    rates = best_of_rounds({"reflectrl": ours, "plain": lambda: rate(lambda: loop(seeds))})
    return rates | {"steps": r2po_run(100, centre)[1]}


def iteration_time():
    r2po_run(1, BALANCING)
    rates = best_of_rounds({count: lambda count=count: count / r2po_run(count, BALANCING)[0] for count in (100, 1000)})
    return {f"ms an iteration of {count}": 1000 / each for count, each in rates.items()}


def peak_megabytes(episodes):
    task = load_task("CartPole")
    with closing(open_backend(task)) as backend:
        policy = Policy(choose_form(task.observation, task.action), np.zeros(10))
        backend.evaluate([policy], np.arange(episodes))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    """Measure each size in a new process, with the kernel already on disk."""
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        _, small, large = pool.map(peak_megabytes, [1, 100_000, 1_000_000], chunksize=1)
    return {"MB at 100,000": small, "MB at 1,000,000": large, "bytes an episode": (large - small) * 2**20 / 900_000}


def first_episode_seconds():
    start = time.perf_counter()
    peak_megabytes(1)
    return time.perf_counter() - start


def overheads():
    task = load_task("CartPole")
    policies = [Policy(choose_form(task.observation, task.action), np.zeros(10))]
    with closing(open_backend(task)) as backend:
        call = min(timeit.repeat(lambda: backend.evaluate(policies, [0], record=True), number=100, repeat=20)) / 100
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        start = min(pool.apply(first_episode_seconds) for _ in range(ROUNDS))
    return {"microseconds a call of one short episode": call * 1e6, "ms to load a kernel from disk": start * 1000}


def describe(figures):
    ours = figures.get("reflectrl")
    return "; ".join(
        f"{name} {value:,.0f} ({ours / value:.3g}x)" if ours and name in PEERS else f"{name} {value:,.1f}"
        for name, value in figures.items()
    )


def main(out: Path, cases: Sequence[str] = (), envpool: str = "") -> None:
    known = {name: partial(throughput, name, envpool) for name in COMPILED + MUJOCO} | {
        "slow": slow_environment,
        "r2po": partial(r2po, BALANCING),
        "r2po-falling": partial(r2po, -BALANCING),
        "iterations": iteration_time,
        "memory": memory,
        "overheads": overheads,
    }
    rows = ([name, describe(measured(out / f"{name}.json", known[name]))] for name in cases or known)
    print_table(["case", "result"], rows)
