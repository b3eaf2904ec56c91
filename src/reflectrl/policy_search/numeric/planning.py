"""Model-based planning: collect transitions, plan on a model fitted to them, and distil the plan into a network.

An optimiser that sees only returns settles in the nearest local optimum, such as spinning a pendulum. A plan can find
the better behaviour beyond it. The plan comes from fitted value iteration (Gordon, 1995).
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from reflectrl.policies.linear import LEAK, LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.numeric.coordinates import Scales, rounded
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer
from reflectrl.policy_search.state import Stream
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.spaces import Layout

STEPS_KEPT = 48  # the steps that are kept of each episode
LARGEST_VALUE = 1e15  # the model computes in single precision


class Transitions(NamedTuple):
    """Observed steps, one in each row, with standardised states."""

    states: np.ndarray
    changes: np.ndarray
    actions: np.ndarray  # the actions, as `encode` gives them
    rewards: np.ndarray
    starts: np.ndarray  # whether each step began its episode
    ends: np.ndarray  # whether each step terminated its episode

    @classmethod
    def of(cls, digests: Sequence[dict[str, Any]]) -> "Transitions":
        """Join results of `digest`."""
        return cls(*(np.concatenate([digest[name] for digest in digests]) for name in cls._fields))


def digest(episodes: Episodes, form: LinearForm, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any] | None:
    """Return some transitions of the first episode as JSON, or None if there are none or their values are too large.

    They are spaced by the distance travelled, so that a long wait in one place counts once.
    """
    if not episodes.trajectories:
        return None
    path = episodes.trajectories[0]
    states = (form.features(path.observations) - mean) / deviation
    if not all(np.abs(values).max() < LARGEST_VALUE for values in (states, path.actions, path.rewards)):
        return None
    changes = np.diff(states, axis=0)
    travelled = np.cumsum(np.linalg.norm(changes, axis=1))
    last = len(changes) - 1
    kept = np.union1d(np.searchsorted(travelled, np.linspace(0, travelled[-1], STEPS_KEPT)), [last])
    return {
        "states": rounded(states[kept]),
        "changes": rounded(changes[kept]),
        "actions": rounded(encode(form.action, path.actions[kept])),
        "rewards": path.rewards[kept].tolist(),
        "starts": (kept == 0).astype(int).tolist(),
        "ends": ((kept == last) & path.terminated).astype(int).tolist(),
    }


def levels(action: Layout) -> list[int]:
    """Return how many values of each action entry planning tries. The more entries there are, the fewer values."""
    return [count or {1: 9, 2: 5}.get(action.size, 3) for count in action.counts]


def choices(action: Layout) -> np.ndarray:
    """Return every action that planning tries, encoded, one in each row."""
    values = map(np.linspace, action.low, action.high, levels(action))
    return encode(action, np.array(list(itertools.product(*values))))


def encode(action: Layout, values: np.ndarray) -> np.ndarray:
    """Return the policy outputs, between -1 and 1, that would give these actions. A discrete entry is one-hot."""
    columns = []
    for entry, (kind, low, high) in enumerate(zip(action.kinds, action.low, action.high, strict=True)):
        column = values[:, [entry]]
        if kind == "discrete":
            columns.append(np.where(column == np.arange(low, high + 1), 1.0, -1.0))
        else:
            columns.append(2 * (column - low) / (high - low) - 1)
    return np.hstack(columns)


FOURIER_FEATURES = 300  # the number of random Fourier features
FREQUENCIES = (0.3, 3.0)  # their lowest and highest frequency, per standard deviation of the states
ACTION_FREQUENCY = 0.7
LINEAR_WEIGHT = 3.0  # scales up the linear features, so that the ridge prefers them to the Fourier ones
RIDGE = 1e-5


class Dynamics:
    """Predicts a step's change of state and its reward.

    It is a ridge regression on random Fourier features (Rahimi and Recht, 2007).
    """

    def __init__(self, steps: Transitions, random: np.random.Generator) -> None:
        inputs, outputs = steps.states.shape[1], steps.actions.shape[1]
        by_state = random.normal(size=(inputs, FOURIER_FEATURES)) / np.sqrt(inputs)
        by_action = random.normal(size=(outputs, FOURIER_FEATURES)) * ACTION_FREQUENCY / np.sqrt(outputs)
        by_action *= random.random(FOURIER_FEATURES) < 0.5  # half of the features ignore the action
        frequencies = np.vstack([by_state, by_action]) * np.geomspace(*FREQUENCIES, FOURIER_FEATURES)
        self._frequencies = frequencies.astype(np.float32)
        self._phases = random.uniform(0, 2 * np.pi, FOURIER_FEATURES).astype(np.float32)

        # A terminal reward is too sharp to fit, so it is left out here and recovered by `reward_residuals`.
        fitted = steps.ends == 0 if steps.ends.mean() < 0.5 else slice(None)
        features = self._features(steps.states[fitted], steps.actions[fitted]).astype(float)
        outcomes = np.column_stack([steps.changes, steps.rewards])[fitted]
        self._mean, self._least, self._most = outcomes.mean(axis=0), outcomes.min(axis=0), outcomes.max(axis=0)
        penalty = RIDGE * len(features) * np.eye(features.shape[1])
        weights = np.linalg.solve(features.T @ features + penalty, features.T @ (outcomes - self._mean))
        self._weights = weights.astype(np.float32)

    def predict(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the changes of state and the rewards, clipped to the range that was observed."""
        outcomes = np.clip(self._features(states, actions) @ self._weights + self._mean, self._least, self._most)
        return outcomes[:, :-1], outcomes[:, -1]

    def reward_residuals(self, steps: Transitions) -> np.ndarray:
        """Return each step's reward minus the predicted reward."""
        return np.asarray(steps.rewards - self.predict(steps.states, steps.actions)[1])

    def _features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.hstack([states, actions], dtype=np.float32)
        return np.hstack([np.cos(inputs @ self._frequencies + self._phases), LINEAR_WEIGHT * inputs])


LANDMARKS = 3000
NEIGHBOURS = 8
SHARPNESS = 3.0  # the farthest neighbour weighs exp(-3) of one at no distance
LONGEST_HOLD = 12  # the most steps for which one action is repeated
MAX_SWEEPS = 600
DISTILLED_STATES = 1000


class DistillationSet(NamedTuple):
    """Training examples for a network: states, the planned action in each, and each example's weight."""

    states: np.ndarray
    actions: np.ndarray
    weights: np.ndarray


def plan(steps: Transitions, choices: np.ndarray, horizon: int, random: np.random.Generator) -> DistillationSet:
    """Solve a model of the transitions by value iteration, and return the plan's actions where they matter most.

    A state's weight grows with how often the plan visits it, and with how much the action changes its value.
    """
    dynamics = Dynamics(steps, random)
    arrivals = steps.states + steps.changes
    picked = np.union1d(_farthest_points(arrivals), np.flatnonzero(steps.ends))
    landmarks = Landmarks(arrivals[picked])
    is_end, terminal_values = steps.ends[picked] == 1, dynamics.reward_residuals(steps)[picked]
    targets, rewards, discounts = _repeat_actions(dynamics, landmarks, choices, discount=1 - 2 / max(horizon, 4))
    moves = sparse.diags_array(discounts) @ landmarks.weights(targets)  # a row for each landmark and choice

    values = np.zeros(len(picked))
    for _ in range(min(2 * horizon, MAX_SWEEPS)):
        action_values = (rewards + moves @ values).reshape(len(picked), -1)
        values = np.where(is_end, terminal_values, action_values.max(axis=1))
    best = action_values.argmax(axis=1)

    onwards = moves[np.arange(len(picked)) * len(choices) + best].T
    occupancy, visits = landmarks.weights(steps.states[steps.starts == 1]).mean(axis=0), np.zeros(len(picked))
    for _ in range(min(horizon, MAX_SWEEPS)):
        occupancy *= ~is_end
        visits += occupancy
        occupancy = onwards @ occupancy
    # The square root gives rarely visited states more weight, since a network will deviate from the plan.
    weights = np.sqrt(visits) * np.ptp(action_values, axis=1)
    kept = np.argsort(-weights)[:DISTILLED_STATES]
    return DistillationSet(landmarks.states[kept], choices[best[kept]], weights[kept] / (weights[kept].sum() or 1.0))


class Landmarks:
    """The states at which values are stored. The value of any other state is interpolated between them."""

    def __init__(self, states: np.ndarray) -> None:
        self.states, self._tree = states, KDTree(states)
        self._ranks = list(range(1, min(NEIGHBOURS, len(states)) + 1))
        self.spacing = self._tree.query(states, self._ranks)[0][:, -1]

    def weights(self, states: np.ndarray) -> sparse.csr_array:
        """Return a row of interpolation weights over the landmarks for each state."""
        distances, nearest = self._tree.query(states, self._ranks)
        weights = np.exp(-SHARPNESS * (distances / (distances[:, -1:] + 1e-12)) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        rows = np.arange(0, weights.size + 1, len(self._ranks))
        return sparse.csr_array((weights.ravel(), nearest.ravel(), rows), (len(states), len(self.states)))


def _farthest_points(states: np.ndarray) -> list[int]:
    """Return the indices of well-separated states, by farthest-point sampling."""
    columns = np.ascontiguousarray(states.T, np.float32)
    picked, gaps = [0], np.full(len(states), np.inf, np.float32)
    while len(picked) < LANDMARKS:
        np.minimum(gaps, ((columns - columns[:, picked[-1], None]) ** 2).sum(axis=0), out=gaps)
        if not gaps.any():
            break
        picked.append(int(gaps.argmax()))
    return picked


def _repeat_actions(
    dynamics: Dynamics, landmarks: Landmarks, choices: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the next state, the reward and the discount for each action from each landmark.

    An action is repeated until the state leaves the landmark's neighbourhood, since interpolation would blur a
    shorter move away.
    """
    origins = landmarks.states[:, None, :]
    low, high = landmarks.states.min(axis=0), landmarks.states.max(axis=0)
    states = np.repeat(origins, len(choices), axis=1)
    rewards, discounts = np.zeros(states.shape[:2]), np.ones(states.shape[:2])
    near = np.ones(len(states), bool)
    for _ in range(LONGEST_HOLD):
        for place, choice in enumerate(choices):
            changes, earned = dynamics.predict(states[near, place], np.tile(choice, (near.sum(), 1)))
            states[near, place] = np.clip(states[near, place] + changes, low, high)
            rewards[near, place] += discounts[near, place] * earned
        discounts[near] *= discount
        near &= np.linalg.norm(states - origins, axis=2).mean(axis=1) < landmarks.spacing
    return states.reshape(rewards.size, -1), rewards.ravel(), discounts.ravel()


SOFTNESS = 0.1  # the width of the pseudo-Huber loss, which is robust to the few wrong actions in a plan
DECAY = 1e-5  # the weight decay
ITERATIONS = 200  # the most iterations of L-BFGS


def distil(form: LinearForm, examples: DistillationSet, random: np.random.Generator) -> np.ndarray:
    """Fit a network to the planned actions. Return its parameters, for the scaled states and actions of `examples`."""
    start = random.normal(0, 0.5, form.size)
    fit = minimize(loss, start, (form, examples), "L-BFGS-B", jac=True, options={"maxiter": ITERATIONS})
    return np.asarray(fit.x)


def loss(params: np.ndarray, form: LinearForm, examples: DistillationSet) -> tuple[float, np.ndarray]:
    """Return the network's weighted error on the planned actions, and its gradient by the parameters."""
    layers, (states, actions, weights) = form.layers(params), examples
    inner = states @ layers.hidden_weights + layers.hidden_bias
    slopes = np.where(inner > 0, 1.0, LEAK)
    hidden = inner * slopes
    errors = states @ layers.weights + layers.bias + hidden @ layers.output_weights - actions
    errors[(np.abs(actions) == 1) & (errors * actions > 0)] = 0  # an output beyond a bound is clipped, so no error
    sizes = np.sqrt(errors**2 + SOFTNESS)
    by_output = errors / sizes * weights[:, None]
    by_inner = by_output @ layers.output_weights.T * slopes
    parts = states.T @ by_output, by_output.sum(axis=0), states.T @ by_inner, by_inner.sum(axis=0), hidden.T @ by_output
    gradient = np.concatenate([part.ravel() for part in parts]) + 2 * DECAY * params
    return float(weights @ sizes.sum(axis=1) + DECAY * params @ params), gradient


EXPLORERS = 64  # the number of random policies that collect the first transitions
EXPLORER_STRENGTHS = (0.4, 7.0)  # their weakest and strongest commands, in halves of an action's range
LONG_HORIZON_FACTOR = 20  # how many times longer the horizon is in every second plan, if episodes can terminate
NOISE_SIZES = (0.0, 0.1, 0.3, 0.6)  # sizes of the noise that is added to a policy to see the states near its own


class TransitionBuffer:
    """Collects transitions from episodes, and turns them into networks that follow a plan."""

    def __init__(self, context: Context, form: LinearForm, scales: Scales) -> None:
        self._context, self._form, self._scales = context, form, scales
        self._random = np.random.default_rng([context.seed, Stream.PLANNING])
        self._digests: list[dict[str, Any]] = []
        self._horizon = 1
        self._plans = 0

    def explorers(self) -> list[Candidate]:
        """Return random policies from weak to strong, about half of them linear."""
        form, scales = self._form, self._scales
        steps = self._random.normal(size=(EXPLORERS, form.size))
        layers = form.layers(steps)
        layers.bias[::2] = 0
        layers.output_weights[:] *= 0.3 * (self._random.random((EXPLORERS, 1, 1)) < 0.5)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs.T[:] *= np.geomspace(*EXPLORER_STRENGTHS, EXPLORERS)
        return [Candidate(Policy(form, each), "planner") for each in scales.middle(form) + scales.fold(form, steps)]

    def neighbours(self, policies: list[Policy]) -> list[Candidate]:
        """Return each policy and some noisy copies of it."""
        near = []
        for policy in policies:
            form = policy.form
            assert isinstance(form, LinearForm)
            steps = self._random.normal(size=(len(NOISE_SIZES), form.size)) * np.array(NOISE_SIZES)[:, None]
            near += [Policy(form, params) for params in policy.params + self._scales.fold(form, steps)]
        return [Candidate(policy, "planner") for policy in near]

    def collect(self, batch: list[Candidate]) -> Iterator[Batch]:
        """Play one episode with each candidate, and keep its transitions."""
        scales, rows = self._scales, self._context.seeds.rows(len(batch), 1, Stream.PLANNING)
        yield Batch(batch, rows, partial(digest, form=self._form, mean=scales.mean, deviation=scales.deviation))
        self._digests += [each.digest for each in batch if each.digest]
        self._horizon = max(self._horizon, *(each.steps // (len(self._context.scenarios) or 1) for each in batch))

    def networks(self, count: int) -> list[Policy]:
        """Plan on all transitions so far, and return `count` networks that imitate the plan."""
        if not self._digests:
            return []
        self._plans += 1
        fitted = self._context.run.recall("networks", len(self._digests), lambda: {"params": self._fit(count).tolist()})
        return [Policy(self._form, params) for params in fitted["params"]]

    def _fit(self, count: int) -> np.ndarray:
        """Plan and distil in standardised states, and return the networks' parameters in the task's units."""
        form, scales, steps = self._form, self._scales, Transitions.of(self._digests)
        random = np.random.default_rng([self._context.seed, Stream.PLANNING, len(self._digests)])
        # Standardise again: the steps were scaled by the evolution strategy's states, and the explorers go much
        # farther.
        arrivals = steps.states + steps.changes
        middle, width = arrivals.mean(axis=0), np.where(np.ptp(arrivals, axis=0) > 0, arrivals.std(axis=0), 1.0)
        steps = steps._replace(states=(steps.states - middle) / width, changes=steps.changes / width)
        # A short horizon helps to find a goal, but spends effort on reaching it early. So plans alternate.
        looks_far = steps.ends.any() and self._plans % 2 == 0
        horizon = self._horizon * (LONG_HORIZON_FACTOR if looks_far else 1)
        with threadpool_limits(1):  # the fit magnifies rounding errors, which vary with the number of threads
            examples = plan(steps, choices(form.action), horizon, random)
            params = np.array([distil(form, examples, random) for _ in range(count)])
        layers = form.layers(params)
        for weights, bias in ((layers.weights, layers.bias), (layers.hidden_weights, layers.hidden_bias)):
            weights /= (scales.deviation * width)[:, None]
            bias -= (scales.mean + scales.deviation * middle) @ weights
        scales.scale_outputs(form, params)
        return np.asarray(params + scales.middle(form))


MAX_INPUTS = 8  # with more inputs than this, the landmark states are too sparse
MAX_CHOICES, MAX_HIDDEN = 27, 64
MAX_ROUNDS, PATIENCE = 8, 2  # the most rounds in all, and the most without a better network
NETWORKS, TRIALS = 4, 6  # the networks that a round fits, and the episodes that each plays
FINALISTS, FINAL_TRIALS = 3, 12
# The budget that another round needs, including the final comparison after it.
ROUND_EPISODES = NETWORKS * (TRIALS + len(NOISE_SIZES)) + (FINALISTS + 3) * FINAL_TRIALS
MIN_LEAD = -0.5  # the least lead over the incumbent, as a share of the incumbent's gain over random policies


class ModelBasedPlanner(GeneratorProposer):
    """Proposes networks distilled from plans, in rounds, for as long as they improve and come near the incumbent.

    `is_over` is true from the start if the task has limits, its spaces are too large, or the budget is too small.
    """

    def __init__(self, context: Context, form: LinearForm, scales: Scales) -> None:
        self._context, self._form, self._scales, self._objective = context, form, scales, context.objective
        can_afford = context.state.remaining >= EXPLORERS + TRIALS + ROUND_EPISODES
        self.is_over = bool(context.limits) or not (_can_plan(form) and can_afford and context.state.incumbent)
        self._trials = context.seeds.fresh(TRIALS, Stream.PLANNING)
        self._latest: list[Candidate] = []
        self._leaders: list[Candidate] = []  # each round's best
        self.winner: Candidate | None = None  # set at the end, if planning found anything worth pursuing

    def turn(self) -> Iterator[Batch]:
        """Run one round: collect more transitions, plan again, and score the new networks."""
        objective, state, trials = self._objective, self._context.state, self._trials
        if not self._leaders:
            yield from self._begin()
        followed = [each.policy for each in self._latest or [self._rival] * NETWORKS]
        yield from self._buffer.collect(self._buffer.neighbours(followed))
        self._latest = [Candidate(policy, "planner") for policy in self._buffer.networks(NETWORKS)]
        yield Batch(self._latest, trials, decisive=True)
        if not self._latest:
            self.is_over = True
            return
        self._leaders.append(objective.best(self._latest))

        rounds, leader = len(self._leaders), objective.best(self._leaders, trials)
        promising = objective.value(leader, trials) - objective.value(self._rival) > MIN_LEAD * self._incumbent_gain
        gaining = rounds - 1 - self._leaders.index(leader) < PATIENCE and rounds < MAX_ROUNDS
        self.is_over = state.remaining < ROUND_EPISODES or not (rounds == 1 or (promising and gaining))
        if self.is_over and promising:
            yield from self._choose_winner()

    def recommend(self) -> list[Candidate]:
        return [self.winner] if self.winner else []

    def finalists(self) -> list[Candidate]:
        """Return the best network, even if the search stops in the middle of planning."""
        if self.is_over:
            return [self.winner] if self.winner else []
        return self._objective.ranked(self._leaders, self._trials)[:1]

    def _begin(self) -> Iterator[Batch]:
        """Collect the first transitions, and score the incumbent on the seeds that the networks will play."""
        incumbent = self._context.state.incumbent
        assert incumbent
        self._buffer = TransitionBuffer(self._context, self._form, self._scales)
        yield from self._buffer.collect(explorers := self._buffer.explorers())
        self._incumbent_gain = abs(self._objective.value(incumbent) - (self._objective.mean(*explorers) or 0.0))
        self._rival = Candidate(incumbent.policy, "planner")  # a copy, to play on the networks' seeds
        yield Batch([self._rival], self._trials)

    def _choose_winner(self) -> Iterator[Batch]:
        """Choose the winner by playing the best few networks on fresh seeds."""
        field = self._objective.ranked(self._leaders, self._trials)[:FINALISTS]
        fresh = self._context.seeds.fresh(FINAL_TRIALS, Stream.PLANNING)
        yield Batch(field, fresh, decisive=True)
        self.winner = next(iter(self._objective.ranked(field, self._trials + fresh)), None)


def _can_plan(form: LinearForm) -> bool:
    """Return whether the form is a small network with few inputs and few, bounded actions."""
    ranges = form.action.high - form.action.low
    small = form.inputs <= MAX_INPUTS and math.prod(levels(form.action)) <= MAX_CHOICES
    return small and 0 < form.hidden <= MAX_HIDDEN and bool(np.all(np.isfinite(ranges) & (ranges > 0)))
