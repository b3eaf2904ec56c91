"""Test vectors: observations, and what the Python policy answers to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reflectrl.errors import InputError
from reflectrl.exporting.branches import Branches
from reflectrl.policies.actions import whole_entries
from reflectrl.policies.policy import Memory, Policy

EPISODES = 3
MAX_STEPS = 100  # of each episode
MAX_NUMBERS = 4000  # from the episodes, and as many again for the branches, since they go into the target's flash
BAD_VALUES = np.nan, np.inf, -np.inf
MAX_BAD_ENTRIES = 8  # that are given each bad value in turn


@dataclass(frozen=True)
class Vectors:
    firsts: list[int]  # 1 where an episode starts
    observations: np.ndarray
    actions: np.ndarray
    origin: str
    usual_sizes: np.ndarray  # each action entry's largest magnitude in the episodes
    missed_lines: list[int]  # whose tests no vector takes both ways


def record_vectors(policy: Policy, episodes: Sequence[np.ndarray], real: str) -> Vectors:
    """From real episodes or, if there are none, from random ones; then bad readings, and a program's other branches."""
    form, origin = policy.form, "held-out episodes of the simulator" if episodes else "random observations"
    most = MAX_NUMBERS // (form.observation.size + form.action.size)
    steps = int(np.clip(most // EPISODES, 1, MAX_STEPS))

    def rounded(run: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return run.astype(np.float32 if real == "float" else float).astype(float)

    usual = [rounded(each[:steps]) for each in episodes[:EPISODES] or _random_episodes(policy, steps)]
    # One bad reading, in the middle, shows that the memory comes through it.
    rows = [row for run in usual for row in _answered(policy, np.insert(run, len(run) // 2, np.nan, axis=0))]
    usual_rows, missed = len(rows), []
    if form.kind == "program":
        branches = Branches(policy.describe())
        runs, missed = branches.runs(usual, rounded), branches.missed_lines
        # The step after a branch shows what the branch left in the memory.
        for run in [*(np.vstack([run, usual[0][:1]]) for run in sorted(runs, key=len)), _bad_readings(usual[0][0])]:
            if len(rows) - usual_rows + len(run) <= most or len(run) <= MAX_STEPS:
                rows += _answered(policy, run)
    firsts, observations, actions = zip(*rows, strict=True)
    taken = np.array(actions, float)
    taken[:, whole_entries(form.action)] = np.rint(taken[:, whole_entries(form.action)])
    sizes = np.abs(taken[:usual_rows]).max(axis=0)
    return Vectors([*map(int, firsts)], np.array(observations), taken, origin, sizes, missed)


def _answered(policy: Policy, run: np.ndarray) -> Iterator[tuple[bool, np.ndarray, np.ndarray]]:
    memory: Memory = {}
    for step, values in enumerate(run):
        try:
            yield step == 0, values, policy.respond(memory, values)
        except InputError:  # the program failed, as the C will
            yield step == 0, values, policy.form.action_range.idle
            break


def _bad_readings(usual: np.ndarray) -> np.ndarray:
    places = np.arange(len(usual))
    bad = [np.where(places == entry, value, usual) for entry in places[:MAX_BAD_ENTRIES] for value in BAD_VALUES]
    return np.array([usual, *bad, usual])


def _random_episodes(policy: Policy, steps: int) -> list[np.ndarray]:
    layout, random = policy.form.observation, np.random.default_rng(0)
    low = np.where(np.isfinite(layout.low), layout.low, np.minimum(layout.high, 1) - 2)
    high = np.where(np.isfinite(layout.high), layout.high, np.maximum(low, -1) + 2)
    drawn = random.uniform(low, high, (EPISODES, steps, layout.size))
    return list(np.where(layout.counts, np.rint(drawn), drawn))
