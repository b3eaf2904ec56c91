"""Probe the plant with random commands, and store the resulting episodes in the journal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.designs.signals import Actuator
from reflectrl.policy_search.designs.writer import Writer
from reflectrl.rollouts.episodes import Episodes, Trajectory
from reflectrl.tasks.spaces import Layout

SHARES = (1.0, 0.25, 0.06, 0.015, 0.003)  # shares of an actuator's range, tried in turn until the plant tolerates one
UNBOUNDED_RANGE = 200.0
HOLDS = (3, 1, 8, 2, 20, 5)  # the numbers of steps for which a random command is held
DITHER_PERIOD = 100_000  # the noise repeats after this many steps, far more than are recorded
MAX_RECORDED_NUMBERS = 6_000  # the most numbers that the journal keeps of one episode

_PROBE = """\
import math

HOLD = {hold}.0
SALT = {salt}
CENTRE = {centres}
REACH = {reaches}

def act(obs, memory):
    step = memory.get("step", 0.0)
    memory["step"] = step + 1
    commands = [0.0] * {size}
    for i in range({size}):
        draw = (43758.5 * math.sin(12.9898 * ((step + i) // HOLD) + 78.233 * i + SALT)) % 1.0
        commands[i] = CENTRE[i] + REACH[i] * (2 * draw - 1)
    return commands
"""


@dataclass(frozen=True)
class Dither:
    """A block of pseudo-random noise, for probing in closed loop around the operating point."""

    salt: int

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.sin(self.salt * (np.arange(len(episode.rewards)) // 2 + 1) ** 2)

    def gain_name(self, writer: Writer) -> str:
        return "dither"

    def write(self, writer: Writer) -> str:
        return f"math.sin({self.salt} * ({writer.step(DITHER_PERIOD)} // 2 + 1) ** 2)"

    def describe(self, observation: Layout) -> str:
        return "dither"


def actuators(action: Layout, share: float = 1.0) -> tuple[Actuator, ...]:
    """Return the actuators, each to be probed over `share` of its range, around its idle command."""
    found = []
    for index, (low, high, count) in enumerate(
        zip(action.low.tolist(), action.high.tolist(), action.counts, strict=True)
    ):
        choices = tuple(range(int(low), int(high) + 1)) if count else ()
        low, high = (0.0, count - 1.0) if count else (low, high)
        reach = share * (high - low if math.isfinite(high - low) else UNBOUNDED_RANGE) / 2
        reach = max(reach, min(count - 1, 2) / 2) or 1.0  # an entry may have only one value
        idle = 0.0 if low <= 0 <= high or not math.isfinite(high - low) else (low + high) / 2
        centre = min(max(idle, low + reach), high - reach)
        found.append(Actuator(index, low, high, float(f"{centre:.6g}"), reach, choices))
    return tuple(found)


def probe(observation: Layout, action: Layout, share: float, number: int, random: np.random.Generator) -> Policy:
    """Return a program that sends random commands. All probes differ only in constants, so they are compiled once."""
    each = actuators(action, share)
    source = _PROBE.format(
        hold=HOLDS[number % len(HOLDS)],
        salt=round(random.uniform(1, 1000), 3),
        centres=[one.centre + (one.choices[0] if one.choices else 0) for one in each],
        # The extra 0.49 makes the first and the last choice as likely as the others.
        reaches=[one.reach + (0.49 if one.choices else 0) for one in each],
        size=action.size,
    )
    return program_policy(source, observation, action)


def tolerated_share(action: Layout, trials: Mapping[float, Sequence[Trajectory]]) -> float:
    """Return the largest tried share of the actuators' range that the plant tolerates.

    A share is too large if it ends episodes much earlier than the others. Where a bound is infinite or a range starts
    at zero, the bounds may not be physical, so a share is also too large if its return is far below the best.
    """
    lengths = {share: np.mean([len(each.rewards) for each in tried]) for share, tried in trials.items() if tried}
    lasting = [share for share, length in lengths.items() if length >= max(lengths.values()) / 3]
    if not lasting or (np.isfinite(action.high - action.low) & (action.low != 0)).all():
        return max(lasting, default=SHARES[0])
    returns = {share: np.mean([each.rewards.sum() for each in trials[share]]) for share in lasting}
    best = max(returns.values())
    return max(share for share in lasting if returns[share] >= best - abs(best))


def record(episodes: Episodes) -> list[dict[str, Any]]:
    """Return the first steps of each episode as JSON. Episodes with huge or non-finite values are left out."""
    records = []
    for each in episodes.trajectories:
        steps = max(MAX_RECORDED_NUMBERS // (each.observations.shape[1] + each.actions.shape[1] + 1), 20)
        arrays = each.observations[: steps + 1], each.actions[:steps], each.rewards[:steps]
        if len(each.rewards) and all((abs(array) < 1e30).all() for array in arrays):
            texts = [" ".join(f"{value:.7g}" for value in array.ravel()) for array in arrays]
            records.append({"steps": texts, "terminated": bool(each.terminated and len(each.rewards) <= steps)})
    return records


def recall(records: list[dict[str, Any]] | None) -> list[Trajectory]:
    """Return the trajectories that `record` stored. A rig that reports only returns has none."""
    episodes = []
    for each in records or ():
        observations, actions, rewards = (np.array(text.split(), float) for text in each["steps"])
        steps = len(rewards)
        episodes.append(
            Trajectory(observations.reshape(steps + 1, -1), actions.reshape(steps, -1), rewards, each["terminated"])
        )
    return episodes
