"""Margins as an objective: which disturbed episodes a search plays, and what they take off a policy's score.

Each seed is played undisturbed and then disturbed, so that the difference shows the disturbance and nothing else. The
score is the undisturbed return, less four penalties:

- a small share of what each change of gain or delay loses;
- a large share of what the worst of them loses beyond `TOLERATED`, so that no collapse hides in a mean;
- the ringing that a delay causes, since a limit cycle may cost little reward;
- what is left of a constant load's effect late in the episode, which only integral action removes.

A wider margin than the default costs more even to the best controller, so its loss is divided by its severity.
The weights leave the score rising with the undisturbed return, so no policy gains by being worse to begin with.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from reflectrl.policy_search.candidate import Candidate, Disturbed
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.margins import Margins
from reflectrl.tasks.simulator.stepping import Disturbance, usual_commands
from reflectrl.tasks.spaces import Layout

LOSS_WEIGHT = 0.1
TOLERATED = 0.6  # the share of the undisturbed cost that a change of gain or delay may add before it is a collapse
COLLAPSE_WEIGHT = 0.35  # 3 * LOSS_WEIGHT + (1 + TOLERATED) * COLLAPSE_WEIGHT must stay below 1
MAX_SEVERITY = 6.0  # 1 + MAX_SEVERITY * TOLERATED stays below the multiple of the cost at which the stress test fails
STANDING_WEIGHT = 0.5  # the share of a small standing effect of a load that is taken off
QUIET, RINGING_WEIGHT = 0.03, 4.0  # ringing beyond `QUIET` takes this many times its excess off, as a share of the cost
LATE = 1 / 3  # the last part of an episode, in which a load's effect should be gone
GOOD_STEPS = 0.9  # the quantile of an episode's rewards that stands for a step without cost, if it is positive
FAILED_LOSS = 10.0  # a failed disturbed episode loses at least this many times the undisturbed return
WARNING_RATIO = 2.0  # the summary warns of a case that costs more than this many times the undisturbed cost
LOAD = "a constant load"
DECIDED = {
    "start": "A controller with better margins was passed over, since it was not ahead of the start on the undisturbed "
    "plant. To allow that trade, search without --start.",
    "margins": "A controller that earns more on the undisturbed plant was passed over for its poor margins. If the "
    "simulator itself is the target, give --margins off.",
}


class Case(NamedTuple):
    """One way to disturb the loop."""

    name: str
    gain: float = 1.0
    delay: int = 0
    load: float = 0.0  # as a share of each command's range

    @property
    def severity(self) -> float:
        """How many times the default change of gain or delay this is, from 1 to `MAX_SEVERITY`."""
        times = max(abs(math.log(self.gain, Margins.gain)), self.delay / Margins.delay)
        return min(max(times, 1.0), MAX_SEVERITY)

    def disturbance(self, seed: int, undisturbed: Trajectory, action: Layout) -> Disturbance:
        """Return the disturbance for one seed, given that seed's undisturbed episode.

        The gain acts about that episode's mean command, so that it adds no load. The seed decides each load's sign.
        """
        commands = undisturbed.actions
        if not len(commands):  # the simulator failed at once
            return Disturbance(delay=self.delay)
        signs = [(-1) ** (seed // 2 ** (entry % 3) % 2) for entry in range(action.size)]  # all patterns in 8 seeds
        return Disturbance(
            self.gain,
            usual_commands([undisturbed]),
            self.delay,
            tuple((self.load * _spans(action, commands) * signs).tolist()),
        )


def _spans(action: Layout, commands: np.ndarray) -> np.ndarray:
    """Return each command's range or, if it has no bounds, the range that these commands cover."""
    return np.where(np.isfinite(action.high - action.low), action.high - action.low, np.ptp(commands, axis=0))


def schedule(margins: Margins | None) -> list[list[Case]]:
    """Return a row for each disturbed episode of a play. A seed gets the case at its remainder in each row.

    More gain and delay are what a search for return uses up, so every seed has them, and a tuner that
    compares on one seed sees a collapse. They are apart, since one episode with both asks for a more sluggish loop than
    the margins do. The other cases take turns.
    """
    if margins is None:
        return []
    gain, delay = margins.gain, margins.delay
    higher = [Case(f"{gain:g} times the gain", gain)] * (gain > 1)
    lower = [Case(f"the gain divided by {gain:g}", 1 / gain)] * (gain > 1)
    late = [Case(f"a delay of {delay} step{'s' * (delay > 1)}", delay=delay)] * (delay > 0)
    load = [Case(LOAD, load=margins.offset)] * (margins.offset > 0)
    return [row for row in (higher, late, load + load + lower) if row]


def good_reward_of(episode: Trajectory) -> float:
    """Return the reward of a step that costs nothing, as this episode shows it: 0, unless its good steps earn more.

    A search takes it from its best episode. If each policy had its own, a few good steps would raise its penalties.
    """
    good = float(np.quantile(episode.rewards, GOOD_STEPS)) if len(episode.rewards) else 0.0
    return good if 0 < good < math.inf else 0.0


def standing_effect(undisturbed: Trajectory, loaded: Trajectory) -> float | None:
    """Return by how much a load still changes the rewards late in the episode, scaled up to a whole episode.

    Integral action brings the loop back to the undisturbed trajectory, whichever signal the reward is about. The
    result is None if the load changed the episode's length.
    """
    if len(loaded.rewards) != len(undisturbed.rewards):
        return None
    gaps = abs(loaded.rewards - undisturbed.rewards)
    effect = float(gaps[int((1 - LATE) * len(gaps)) :].sum() / LATE)
    return effect if math.isfinite(effect) else None


def ringing(undisturbed: Trajectory, delayed: Trajectory, action: Layout) -> float:
    """Return the median gap between the two episodes' commands, as a share of the range, for the command with the most.

    A damped loop is soon back on the undisturbed commands after each transient, and one that oscillates never is.
    """
    if not (steps := min(len(undisturbed.actions), len(delayed.actions))):
        return 0.0
    gaps = np.median(abs(delayed.actions[:steps] - undisturbed.actions[:steps]), axis=0)
    spans = _spans(action, undisturbed.actions)
    return float(np.minimum(gaps / np.where(spans > 0, spans, np.inf), 1.0).max())


def disturbance_penalty(episodes: Sequence[Disturbed], good_reward: float) -> float:
    """Return what the disturbed episodes of one seed and scenario take off its undisturbed return."""
    losses = [max(each.undisturbed - each.earned, 0.0) / each.severity for each in episodes if each.standing is None]
    cost = episodes[0].cost(good_reward)
    lost = LOSS_WEIGHT * sum(losses) + COLLAPSE_WEIGHT * max(max(losses, default=0.0) - TOLERATED * cost, 0.0)
    # The other two are shares of the whole cost so far, since a loop may cost next to nothing when undisturbed.
    whole, standing = cost + lost, sum(each.standing or 0.0 for each in episodes)
    rings = max(max(each.ringing for each in episodes) - QUIET, 0.0)
    # A load may be far larger than anything else that the plant meets, so its part grows only as a logarithm.
    offset = math.log1p(standing / whole) if whole else 0.0
    return lost + whole * (RINGING_WEIGHT * rings + STANDING_WEIGHT * offset)


def by_case(candidate: Candidate, good_reward: float) -> dict[str, dict[str, Any]]:
    """Return the figures of each case that the candidate has played, beginning with the one that loses most."""
    played: dict[str, list[Disturbed]] = {}
    for outcome in candidate.outcomes.values():
        for each in outcome.disturbed:
            played.setdefault(each.case, []).append(each)
    figures: dict[str, dict[str, Any]] = {}
    for name, episodes in played.items():
        loss = fmean(each.undisturbed - each.earned for each in episodes)
        cost = fmean(each.cost(good_reward) for each in episodes)
        figures[name] = {
            "episodes": len(episodes),
            "return": fmean(each.earned for each in episodes),
            "loss": loss,
            "cost_ratio": 1 + loss / cost if cost else None,
            "violations": sum(each.violation > 0 for each in episodes),
        }
    return dict(sorted(figures.items(), key=lambda item: -item[1]["loss"]))


def warnings_about(margins: dict[str, Any] | None) -> list[str]:
    """Return warnings from the summary's key `margins`: what decided the result, and where it is still fragile."""
    if margins is None:
        return []
    found = [DECIDED[margins["decided_by"]]] if margins["decided_by"] else []
    for name, case in margins["cases"].items():
        if case["violations"]:
            found.append(
                f"With {name}, it broke a limit in {case['violations']} of {case['episodes']} search episodes."
            )
        if name != LOAD and (case["cost_ratio"] or 0) > WARNING_RATIO:
            found.append(f"With {name}, its cost in the search was {case['cost_ratio']:.3g} times as high.")
    return found
