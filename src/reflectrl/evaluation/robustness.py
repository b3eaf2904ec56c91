"""Judges a loop from its recorded signals, and finds its gain and delay margins by simulation.

The measures come first: actuator travel, sensor noise, the response to a kick, and tracking.

Every disturbed episode is judged against the undisturbed one from the same seed. A return may have any sign or level,
so an episode's *cost* is how far its rewards fall short of the best reward that an undisturbed step earned.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from reflectrl.policies.kinds import idle_policy
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Backend, Episodes, Trajectory
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.set_points import find_set_points
from reflectrl.tasks.simulator.stepping import Disturbance, continuous_commands, usual_commands
from reflectrl.tasks.task import Task

MIN_KICK_STEPS = 12  # the fewest steps after a kick in which its decay can be judged
MIN_HOLD_STEPS = 10  # the fewest steps for which a set point must stay put to count as a step
SETTLING_BAND = 0.05  # as a share of the step
NOISE_BAND = 4  # in standard deviations of the sensor's noise; the settling band is never narrower
MIN_STEP = 10  # likewise; the overshoot of a smaller step would be mostly noise


def last_part(paths: Sequence[Trajectory], share: float) -> list[Trajectory]:
    """Return the last `share` of each episode's steps, and at least one."""
    starts = [int(len(path.rewards) * (1 - share)) for path in paths]
    return [
        Trajectory(path.observations[start:], path.actions[start:], path.rewards[start:], path.terminated)
        for path, start in zip(paths, starts, strict=True)
    ]


def travel(paths: Sequence[Trajectory], scale: np.ndarray) -> float:
    """Return the distance that the commands move in a mean episode, each in units of its `scale`."""
    return float(np.mean([abs(np.diff(path.actions, axis=0) / scale).sum() for path in paths]))


def movement(paths: Sequence[Trajectory], scale: np.ndarray) -> float:
    """Return the root mean square of the commands' moves in one step, each in units of its `scale`."""
    moves = np.concatenate([np.diff(path.actions, axis=0) / scale for path in paths])
    return math.sqrt(np.square(moves).sum() / max(len(moves), 1))


def sensor_noise(paths: Sequence[Trajectory]) -> np.ndarray:
    """Estimate the standard deviation of each reading's white noise.

    Third differences remove a smooth signal, and multiply the noise's variance by 20. Their median ignores jumps.
    """
    rough = np.concatenate([np.diff(path.observations, 3, axis=0) for path in paths])
    return np.median(abs(rough), axis=0) / (0.6745 * math.sqrt(20)) if len(rough) else np.zeros(rough.shape[1])


def dies_away(responses: Sequence[np.ndarray]) -> bool:
    """Return whether these responses to a kick decay. Each has a row for each step, and is cut into thirds.

    None may swing more in its last third than in its first. Together, their swing must halve, and not grow again.
    A swing that is tiny counts for neither. A shift that stays constant is no instability, but one that grows is.
    """
    thirds = [np.array_split(each, 3) for each in responses]
    swings = np.array([[part.var(axis=0).sum() for part in parts] for parts in thirds])
    sizes = np.sum([[np.square(part).sum() / len(part) for part in parts] for parts in thirds], axis=0)
    (first, middle, last), each = np.sqrt(swings.mean(axis=0)), np.sqrt(swings)
    tiny = first / 20
    if (each[:, 2] > np.maximum(each[:, 0], tiny)).any() or (sizes[1:] > 1.02 * sizes[:-1]).all():
        return False
    return bool(last <= first / 2 and last <= max(1.2 * middle, tiny))


def set_point_pairs(task: Task, paths: Sequence[Trajectory]) -> dict[int, int]:
    """Return the reading that follows each set point: by name and unit, and among equals the nearest in value."""
    seen = np.concatenate([path.observations for path in paths])
    return {
        target: readings[abs(seen[:, readings] - seen[:, [target]]).mean(axis=0).argmin()]
        for target, readings in find_set_points(task.observation.names, task.facts.observation_units).items()
    }


def tracking(paths: Sequence[Trajectory], target: int, reading: int, noise: float) -> dict[str, Any] | None:
    """Return how a reading follows its set point, or None if that never stays put.

    `offset` is the size of the mean error in the last fifth of a stretch of constant set point, averaged over the
    stretches. `overshoot`, as a share of the step, and `settling_steps` are medians over the `set_point_steps` that
    stand out from the noise. `settling_steps` is None if the median step had not settled by that last fifth.
    """
    offsets, overshoots, settling = [], [], []
    for path in paths:
        wanted, errors = path.observations[:, target], path.observations[:, reading] - path.observations[:, target]
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(wanted)) + 1), len(wanted)]):
            if stop - start < MIN_HOLD_STEPS:
                continue
            error, tail = errors[start:stop], (stop - start) // 5
            offsets.append(abs(error[-tail:].mean()))
            step = wanted[start] - wanted[start - 1] if start else -error[0]
            if abs(step) > MIN_STEP * noise:
                overshoots.append(max((error / step).max(), 0.0))
                outside = np.flatnonzero(abs(error) > max(SETTLING_BAND * abs(step), NOISE_BAND * noise))
                settled = outside.max(initial=-1) + 1
                settling.append(settled if settled <= len(error) - tail else math.inf)
    if not offsets:
        return None
    typical = sorted(settling)[len(settling) // 2] if settling else math.inf
    return {
        "offset": float(np.mean(offsets)),
        "overshoot": float(np.median(overshoots)) if overshoots else None,
        "settling_steps": int(typical) if typical < math.inf else None,
        "set_point_steps": len(settling),
    }


GAINS = (1.5, 2, 3, 4)  # tried in this order, and likewise their inverses
DELAYS = (1, 2, 4, 8, 16)
BISECTIONS = 3  # these place a gain margin within 5%, and a delay margin exactly
MAX_COST = 5  # the multiple of the undisturbed cost at which a loop has broken
MAX_COST_UNPROVEN = 2  # the same, where a kick cannot show whether the loop is stable
MAX_MOVEMENT = 3  # the multiple of the commands' undisturbed movement that counts as oscillation
MAX_ON_BOUND = 0.2  # the further share of the steps that a command may spend on a bound
MAX_ARRIVALS = 0.08  # the further share of the steps in which it may arrive at one, as it does in a limit cycle
KICK = 0.01  # as a share of the span that a command covers when undisturbed

FAILS, ENDS, UNSTABLE = "fails", "ends episodes early", "is unstable or barely damped"
USELESS = "is no better than doing nothing"
UNSETTLED = "is unstable, or too slow to settle within an episode"
SATURATED = "cannot be judged, since its commands are on their bounds for most of the time"


class Loop:
    """One policy on one plant, with its undisturbed episodes. It counts the episodes and steps that it plays."""

    def __init__(self, backend: Backend, task: Task, limits: Limits, policy: Policy, seeds: Sequence[int]) -> None:
        self.backend, self.task, self.limits, self.policy, self.seeds = backend, task, limits, policy, list(seeds)
        self.episodes = self.steps = 0
        self.commands = continuous_commands(task.action)
        self._played: dict[Disturbance, Episodes] = {}
        self._breaks: dict[Disturbance, str | None] = {}
        played = self.play()
        self.seeds = [seed for place, seed in enumerate(seeds) if place not in played.failures]
        self.base = played.without_failures()
        self.paths = self.base.trajectories  # empty if no episode works even undisturbed

    def play(
        self, disturbances: Sequence[Disturbance] | None = None, policy: Policy | None = None, backend: Any = None
    ) -> Episodes:
        """Play the first seeds, one for each disturbance, or all of them undisturbed."""
        seeds = self.seeds[: len(disturbances)] if disturbances else self.seeds
        played: Episodes = (backend or self.backend).evaluate([policy or self.policy], seeds, True, disturbances)[0]
        self.episodes, self.steps = self.episodes + len(seeds), self.steps + int(played.lengths.sum())
        return played

    def under(self, disturbance: Disturbance) -> Episodes:
        """Return every seed's episode under one disturbance. They are played only once."""
        if disturbance not in self._played:
            self._played[disturbance] = self.play([disturbance] * len(self.seeds))
        return self._played[disturbance]

    def with_gain(self, gain: float) -> Disturbance:
        return Disturbance(gain=gain, usual=usual_commands(self.paths))

    @cached_property
    def span(self) -> np.ndarray:
        """The span that each command covers when undisturbed, or else its range, or else 1."""
        span = np.ptp(np.concatenate([path.actions for path in self.paths]), axis=0)
        return np.where(span > 0, span, np.nan_to_num(self.task.action.high - self.task.action.low, posinf=1.0))

    @cached_property
    def scale(self) -> np.ndarray:
        """Each continuous command's range, or 1 if it has none. It is infinite for the other entries."""
        return np.where(self.commands, np.nan_to_num(self.task.action.high - self.task.action.low, posinf=1.0), np.inf)

    def cost(self, paths: Sequence[Trajectory]) -> float:
        """Return the mean cost of these episodes. It is never quite zero."""
        best = max(path.rewards.max() for path in self.paths)
        return max(float(np.mean([(best - path.rewards).sum() for path in paths])), 1e-9 * abs(best), 1e-12)

    def violation_rate(self, played: Episodes) -> float | None:
        """Return the share of the episodes that broke a limit or failed, or None if there are no limits."""
        if not self.limits or played.failure:
            return 1.0 if self.limits else None
        paths = played.without_failures().trajectories
        broken = sum(self.limits.measure(path.observations, path.actions, path.info)[0] > 0 for path in paths)
        return (broken + len(played.failures)) / len(played.returns)

    def stops(self, played: Episodes) -> str | None:
        """Return how one of the episodes came to an end that its undisturbed one did not, or None."""
        if played.failure or played.failures:
            return FAILS
        base, some = self.base, slice(len(played.returns))
        is_sooner = (2 * played.lengths < base.lengths[some]) & (played.returns < base.returns[some])
        return ENDS if (played.terminated & (~base.terminated[some] | is_sooner)).any() else None

    def overspends(self, played: Episodes, most: float = MAX_COST) -> str | None:
        """Return in what way the episodes cost too much, or None."""
        if self.cost(played.trajectories) > most * self.cost(self.paths):
            return f"costs over {most} times as much"
        return USELESS if played.returns.mean() <= self._idle_return < self.base.returns.mean() else None

    def lingers(self, played: Episodes, share: float, most: float) -> bool:
        """Return whether a step in the last `share` of the episodes costs over `most` times an undisturbed one."""
        late, *usual = (
            self.cost(paths) / np.mean([len(path.rewards) for path in paths])
            for paths in (last_part(played.trajectories, share), last_part(self.paths, share), self.paths)
        )
        return bool(late > most * max(usual))

    def oscillates(self, played: Episodes, gain: float = 1.0) -> str | None:
        """Return a reason if the commands go on moving far more than undisturbed. Less gain calls for larger moves."""
        late, *usual = (
            movement(paths, self.scale)
            for paths in (last_part(played.trajectories, 0.5), last_part(self.paths, 0.5), self.paths)
        )
        least = KICK * np.max(self.span / self.scale)
        return "oscillates" if min(gain, 1) * late > max(MAX_MOVEMENT * max(usual), least) else None

    def breaks(self, disturbance: Disturbance) -> str | None:
        """Return how the loop breaks under a gain or a delay, or None if it holds."""
        if disturbance not in self._breaks:
            self._breaks[disturbance] = self._judge(disturbance)
        return self._breaks[disturbance]

    def _judge(self, disturbance: Disturbance) -> str | None:
        """Apply each test of a loop in turn, and return the first that it fails.

        The kick alone would do on a linear plant. But saturation turns instability into a limit cycle, in which a kick
        may die away, and a stable loop may still be useless.
        """
        played, gain = self.under(disturbance), float(np.max(disturbance.gain))
        if stopped := self.stops(played):
            return stopped
        responses = self._kick_responses(disturbance, played) if self.is_stable else []
        if responses is None or (responses and not dies_away(responses)):
            return UNSTABLE
        added = self._saturation(played, disturbance) - self._saturation(self.base)
        if gain >= 1 and (added.max(axis=1) > (MAX_ON_BOUND, MAX_ARRIVALS)).any():
            return "keeps hitting its bounds"
        if oscillates := self.oscillates(played, gain):
            return oscillates
        if not responses:
            return self.overspends(played, MAX_COST_UNPROVEN)
        if self.lingers(played, 0.5, MAX_COST):
            return f"costs over {MAX_COST} times as much"
        # Near the plant as it is, even a transient must stay cheap. Further out, one may ring for as long as it decays.
        is_near = 1 / GAINS[0] <= gain <= GAINS[0] and disturbance.delay <= DELAYS[0]
        return self.overspends(played) if is_near else None

    @cached_property
    def is_stable(self) -> bool:
        """Whether a kick is seen to die away in the undisturbed loop."""
        return bool(self._own_responses) and dies_away(self._own_responses)

    def margins(self) -> dict[str, Any]:
        """Return the largest gains and delay that were seen to hold, and how the loop `breaks` just beyond each.

        An entry of `breaks` is None if the loop held as far as it was tried. `undisturbed` says why there are no
        margins at all. `sweep` has the [value, cost as a multiple of the undisturbed, held] of each trial.
        """
        sweep: dict[str, list[Any]] = {"gain": [], "delay": []}
        flaw = self._flaw()
        found: dict[str, tuple[Any, str | None]] = {"low": (1.0, flaw), "high": (1.0, flaw), "delay": (0, flaw)}

        def attempt(kind: str, value: Any) -> str | None:
            disturbance = self.with_gain(value) if kind == "gain" else Disturbance(delay=value)
            how, played = self.breaks(disturbance), self.under(disturbance)
            cost = None if self.stops(played) else self.cost(played.trajectories) / self.cost(self.paths)
            sweep[kind].append([value, cost, not how])
            return how

        def gain_margin(gains: Sequence[float]) -> tuple[float, str | None]:
            return _last_to_hold(lambda gain: attempt("gain", gain), 1.0, gains, _between_gains)

        if not flaw:
            is_saturated = self._saturation(self.base)[0, self.commands].min() > 0.5
            found["low"] = gain_margin([1 / gain for gain in GAINS])
            found["high"] = (1.0, SATURATED) if is_saturated else gain_margin(GAINS)
            # A longer delay would leave too little of an episode to show an instability.
            delays = [delay for delay in DELAYS if delay <= max(self.base.lengths.max() // 10, 1)]
            found["delay"] = _last_to_hold(
                lambda delay: attempt("delay", delay), 0, delays, lambda held, broke: (held + broke) // 2
            )
        return {
            "gain_margin": [found["low"][0], found["high"][0]],
            "delay_margin": found["delay"][0],
            "breaks": {"undisturbed": flaw} | {side: how for side, (_, how) in found.items()},
            "stability_shown": not flaw and self.is_stable,
            "sweep": {kind: sorted(trials) for kind, trials in sweep.items()},
        }

    def _flaw(self) -> str | None:
        """Return why the loop has no margins to measure, or None."""
        if not self.paths:
            return FAILS
        if self.base.returns.mean() <= self._idle_return:
            return USELESS
        if self.is_stable or not self._own_responses or any(dies_away([each]) for each in self._own_responses):
            return None
        # A switch, a dead band or backlash may keep a kick alive too, but does not answer a larger one in proportion.
        pairs = zip(self._own_responses, self._kick_responses(Disturbance(), self.base, 10) or (), strict=False)
        gaps = [(abs(big / 10 - small).sum(), abs(small).sum()) for small, big in pairs if small.shape == big.shape]
        return UNSETTLED if sum(gap for gap, _ in gaps) < 0.2 * sum(size for _, size in gaps) else None

    @cached_property
    def _idle_return(self) -> float:
        """The mean return of doing nothing, or minus infinity if that fails, ends early or breaks more limits."""
        idle = self.play(policy=idle_policy(self.task.observation, self.task.action))
        is_unsafe = self.stops(idle) or (self.violation_rate(idle) or 0) > (self.violation_rate(self.base) or 0)
        return -math.inf if is_unsafe else float(idle.returns.mean())

    def _saturation(self, played: Episodes, disturbance: Disturbance | None = None) -> np.ndarray:
        """Return two rows: the share of the steps in which each command is on a bound, and in which it arrives at one.

        Both the command as sent and as received count.
        """
        action, sent = self.task.action, np.concatenate([path.actions for path in played.trajectories])
        gain, usual, _ = (disturbance or Disturbance()).by_entry(action)
        both = np.array([sent, usual + gain * (sent - usual)])
        side = (both >= action.high).any(axis=0) * 1 - (both <= action.low).any(axis=0)
        arrives = (side != 0) & (np.diff(side, axis=0, prepend=0) != 0)
        return np.asarray(np.mean([side != 0, arrives], axis=1) * self.commands)

    @cached_property
    def _own_responses(self) -> list[np.ndarray]:
        return self._kick_responses(Disturbance(), self.base) or []

    def _kick_responses(self, disturbance: Disturbance, played: Episodes, size: int = 1) -> list[np.ndarray] | None:
        """Play the episodes again with a small pulse on the commands, and return the difference that it makes to them.

        Noise and loads are the same in both plays, and so cancel. A kick that saturation swallowed gives no response.
        Return None if a kicked episode fails.
        """
        kicks, usual = [], np.array(usual_commands(self.paths))
        for place, path in enumerate(played.trajectories):
            # After the start-up, at another moment for each seed, and away from the bound that a command may be on.
            start = len(path.actions) * (10 + place % 10) // 50
            inwards = np.where(path.actions[max(start - disturbance.delay, 0)] > usual, -size, size)
            offset = tuple((KICK * inwards * self.span).tolist())
            kicks.append(replace(disturbance, offset=offset, offset_from=start, offset_until=start + 1))
        kicked = self.play(kicks)
        if kicked.failure or kicked.failures:
            return None
        responses = []
        for kick, one, other in zip(kicks, kicked.trajectories, played.trajectories, strict=True):
            after = slice(kick.offset_from, min(len(one.actions), len(other.actions)))
            responses.append((one.actions[after] - other.actions[after]) / self.scale)
        return [each for each in responses if len(each) >= MIN_KICK_STEPS and each.any()]


def _between_gains(held: float, broke: float) -> float:
    return round(math.sqrt(held * broke), 2)


def _last_to_hold(
    breaks: Callable[[Any], str | None], held: Any, ladder: Sequence[Any], between: Callable[..., Any]
) -> tuple[Any, str | None]:
    """Climb the ladder to the first value that breaks, and bisect below it. Return the last to hold, and the reason.

    Values beyond the first break are never tried: a loop that seems to hold there is only saturated.
    """
    for broke in ladder:
        if how := breaks(broke):
            break
        held = broke
    else:
        return held, None
    for _ in range(BISECTIONS):
        if (middle := between(held, broke)) == held:
            break
        if nearer := breaks(middle):
            broke, how = middle, nearer
        else:
            held = middle
    return held, how
