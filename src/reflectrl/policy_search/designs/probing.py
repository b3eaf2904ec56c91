"""Probe the plant with random commands, and store the resulting episodes in the journal."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.designs.constants import PHASE, RATIO
from reflectrl.policy_search.designs.evidence import Evidence, Pair
from reflectrl.policy_search.designs.signals import Actuator
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.writer import Writer
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.programs.constants import find_constants
from reflectrl.rollouts.episodes import Episodes, Trajectory
from reflectrl.tasks.spaces import Layout

PROBE = "probe"
MAX_PROBES = 24  # the most episodes of one probing (varied)
SHARES = tuple(4.0**-place for place in range(5))  # of an actuator's range, tried until one is tolerated (varied)
UNBOUNDED_RANGE = 200.0  # the range that an actuator without bounds is taken to have (varied)
SECOND_SIZE = 0.4  # every second pair has this share of the full size, which shows what is not linear (varied)
LEAST_CHANGES = 6  # the slowest random command changes this often in an episode, and the fastest in every step (varied)
MAX_RECORDED_NUMBERS, MAX_RECORDED_STEPS = 8_000, 1_000  # limits of size, for what the journal keeps of an episode
LEAST_RECORDED_STEPS, MAX_RECORDED_VALUE = 20, 1e30
HASH_SCALE, HASH_RATE = 43758.5, 12.9898  # those of the sine hash that shaders use for noise


class Prober:
    """Plays the probes of one search, and keeps what they showed, for all of its proposers."""

    def __init__(self, context: Context) -> None:
        self._context, self._random = context, context.random(PROBE)
        self._first: Evidence | None = None
        self.evidence: Evidence | None = None  # from the latest probes

    def open_loop(self) -> Generator[Batch, None, Evidence]:
        """Return the evidence of random commands alone, which are played the first time.

        They come at falling amplitudes, to find what the plant tolerates, and then in pairs at that one.
        """
        if self._first:
            return self._first
        task, count = self._context.task, self._count()
        shares = SHARES[: max(count // 2, 1) if 0 in task.action.counts else 1]
        blanks = {share: Structure(task.observation, task.action, actuators(task.action, share)) for share in shares}
        probes = _as_one_program([dithered(each, _reaches(each), RATIO, self._salts()) for each in blanks.values()])
        trials = dict(zip(shares, (yield from self._record(probes, self._context.seeds.fresh(1))), strict=True))
        blank, pairs = blanks[share := tolerated_share(task.action, trials)], list[Pair]()
        if trials[share]:
            steps = len(trials[share][0].rewards)
            pairs = yield from self._pairs(blank, _reaches(blank), steps, (count - len(shares)) // 2)
        self.evidence = self._first = Evidence(task, blank.actuators, pairs, single=next(iter(trials[share]), None))
        return self._first

    def closed_loop(self, structure: Structure, sizes: np.ndarray, steps: int) -> Generator[Batch, None, Evidence]:
        """Return the evidence of random commands of these sizes on top of a controller's own."""
        first = yield from self.open_loop()
        pairs = yield from self._pairs(structure, sizes, steps, self._count() // RATIO)
        self.evidence = Evidence(self._context.task, first.actuators, pairs, first) if pairs else first
        return self.evidence

    def _pairs(
        self, structure: Structure, sizes: np.ndarray, steps: int, count: int
    ) -> Generator[Batch, None, list[Pair]]:
        """Play pairs of opposite random commands, each pair from one seed and at a pace of its own."""
        probes, is_discrete = [], np.array(structure.action.counts) > 0
        for place, hold in enumerate(np.geomspace(max(steps / LEAST_CHANGES, 1), 1, count)):
            size, salts = sizes * np.where(is_discrete, 1, SECOND_SIZE ** (place % 2)), self._salts()
            probes += [dithered(structure, sign * size, round(hold), salts) for sign in (1, -1)]
        records = yield from self._record(_as_one_program(probes), self._context.seeds.rows(len(probes), group=2))
        both = zip(records[::2], records[1::2], strict=True)
        return [pair for one, other in both if len(one) == len(other) for pair in zip(one, other, strict=True)]

    def _record(self, policies: Sequence[Policy], seeds: Any) -> Generator[Batch, None, list[list[Trajectory]]]:
        """Play the policies on the undisturbed plant, and return each one's episodes: one in each scenario."""
        probes = [Candidate(each, PROBE) for each in policies]
        yield Batch(probes, seeds, record, disturbed=False)
        return [[episode for digest in each.digests for episode in recall(digest)] for each in probes]

    @property
    def left(self) -> int:
        """The undisturbed plays that the budget still allows. Under margins each is cheaper than a seed."""
        state = self._context.state
        return state.remaining * state.plan.scenarios // (len(self._context.scenarios) or 1)

    def _count(self) -> int:
        return min(max(round(PHASE * self.left), 1), MAX_PROBES)

    def _salts(self) -> list[float]:
        return [*self._random.uniform(0, math.tau, self._context.task.action.size)]


@dataclass(frozen=True)
class Dither:
    """A block of pseudo-random numbers from -1 to 1, each of which is held for `hold` steps."""

    hold: int
    salt: float

    def series(self, episode: Trajectory) -> np.ndarray:
        return HASH_SCALE * np.sin(HASH_RATE * (np.arange(len(episode.rewards)) // self.hold) + self.salt) % 2 - 1

    def gain_name(self, writer: Writer) -> str:
        return "dither"

    def write(self, writer: Writer) -> str:
        hold, salt = writer.constant(Dither, "hold", self.hold), writer.constant(self, "salt", self.salt)
        step = writer.step(MAX_RECORDED_STEPS)
        return f"({HASH_SCALE} * math.sin({HASH_RATE} * ({step} // {hold}) + {salt}) % 2 - 1)"

    def describe(self, observation: Layout) -> str:
        return "dither"


def dithered(structure: Structure, sizes: np.ndarray, hold: int, salts: Sequence[float]) -> Structure:
    """Return the structure with random commands added."""
    terms = {Term(each, Dither(hold, salts[each.index])): sizes[each.index] for each in structure.actuators}
    return structure.plus(terms)


def _as_one_program(structures: Sequence[Structure]) -> list[Policy]:
    """Return the policies of structures that differ only in their constants, so that one is checked and compiled."""
    forms = [each.policy().form for each in structures[:1]]
    return [Policy(form, [c.value for c in find_constants(each.source)]) for form in forms for each in structures]


def _reaches(structure: Structure) -> np.ndarray:
    """Return each actuator's reach. A discrete one's is longer, so that its first and last choice are as likely."""
    return np.array([each.reach + bool(each.choices) / 2 for each in structure.actuators])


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


def tolerated_share(action: Layout, trials: Mapping[float, Sequence[Trajectory]]) -> float:
    """Return the largest tried share of the actuators' range that the plant tolerates.

    A share is too large if it ends episodes much earlier than the others. Where a bound is infinite or a range starts
    at zero, the bounds may not be physical, so a share is also too large if its return is far below the best.
    """
    lengths = {share: np.mean([len(each.rewards) for each in tried]) for share, tried in trials.items() if tried}
    lasting = [share for share, length in lengths.items() if length >= max(lengths.values()) / RATIO]
    if not lasting or (np.isfinite(action.high - action.low) & (action.low != 0)).all():
        return max(lasting, default=SHARES[0])
    returns = {share: np.mean([each.rewards.sum() for each in trials[share]]) for share in lasting}
    best = max(returns.values())
    return max(share for share in lasting if returns[share] >= best - abs(best))


def record(episodes: Episodes) -> list[dict[str, Any]]:
    """Return the first steps of each episode as JSON. Episodes with huge or non-finite values are left out."""
    records = []
    for each in episodes.trajectories:
        width = each.observations.shape[1] + each.actions.shape[1] + 1
        steps = min(max(MAX_RECORDED_NUMBERS // width, LEAST_RECORDED_STEPS), MAX_RECORDED_STEPS)
        arrays = each.observations[: steps + 1], each.actions[:steps], each.rewards[:steps]
        if len(each.rewards) and all((abs(array) < MAX_RECORDED_VALUE).all() for array in arrays):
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
