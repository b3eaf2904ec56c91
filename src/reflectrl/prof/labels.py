"""The rewards that label the logs: a program's values after rescaling, and those of the baselines."""

import ast
import re
import warnings
from typing import NamedTuple

import numpy as np

from reflectrl.prof.data.dataset import Transitions
from reflectrl.prof.reward_code import SIGNATURE
from reflectrl.programs.constants import replace_nodes

RETURN_SPAN = 1000
OTR_ALPHA = OTR_BETA = 5
OTR_EPSILON = 0.01
OTR_ITERATIONS = 100
SEABO_BETA = 0.5
NEARNESS_STEPS = 50  # the steps of each episode at which nearness to the expert is measured
NEARNESS_EXPERT_STEPS = 5000


def ends_in_success(data: Transitions, experts: Transitions) -> bool:
    """Return whether ending an episode is the aim: every expert reaches a terminal, and sooner than usual."""
    return bool(experts.terminals.sum() == experts.episode_count and experts.lengths.mean() < data.lengths.mean())


class Scaling(NamedTuple):
    """The affine map from a program's values to the reward that is ranked, written to reward.py and trained on."""

    scale: float
    offset: float

    @classmethod
    def fit(cls, values: np.ndarray, success: bool) -> "Scaling":
        """Return the map onto [0, 2], so that lasting longer pays, or onto [-2, 0] where ending is success.

        These ranges are our reconstruction of the paper's.
        """
        scale = 2 / (float(np.ptp(values)) or 1.0)
        return cls(scale, -scale * float(values.min()) - 2 * success)

    def apply(self, values: np.ndarray, steps: np.ndarray | int = 1) -> np.ndarray:
        """Rescale values, each of which is a sum over `steps` transitions."""
        return self.scale * values + self.offset * steps

    def wrap_source(self, source: str) -> str:
        """Return the program with its function renamed, followed by a new `reward` that rescales it."""
        name, tree = "unscaled_reward", ast.parse(source)
        while name in source:
            name += "_"
        calls = [x.func for x in ast.walk(tree) if isinstance(x, ast.Call) and ast.unparse(x.func) == "reward"]
        source = replace_nodes(source, [(call, name) for call in calls])
        source = re.sub(r"^def reward\b", f"def {name}", source, flags=re.MULTILINE)
        return (
            f"{source.rstrip()}\n\n\n{SIGNATURE}:\n"
            "    # The offset is paid at every step, so it decides whether an episode should last or end.\n"
            f"    scale, offset = {self.scale!r}, {self.offset!r}\n"
            f"    return scale * {name}(obs, action, next_obs) + offset\n"
        )


def scale_return_range(rewards: np.ndarray, data: Transitions) -> np.ndarray:
    """Scale the rewards so that the best and the worst episode are 1000 apart, as is usual for IQL."""
    span = np.ptp(data.returns(rewards))
    return rewards * RETURN_SPAN / span if span else rewards


def nearness(data: Transitions, experts: Transitions, success: bool) -> np.ndarray:
    """Return how near each episode stays to the expert.

    That is the sum over its steps of exp(-d / median d), where d is the standardised distance to the nearest expert
    step. The sum is estimated from evenly spaced steps. Where ending is success, each step also costs 1.
    """
    from scipy.spatial import KDTree

    rows = data.starts[:, None] + data.lengths[:, None] * np.arange(NEARNESS_STEPS) // NEARNESS_STEPS
    measured, places = np.unique(rows.ravel(), return_inverse=True)
    ours = np.hstack([data.next_observations[measured], data.actions[measured]])
    theirs = np.hstack([experts.next_observations, experts.actions])[:: 1 + len(experts) // NEARNESS_EXPERT_STEPS]
    scale = ours.std(axis=0) + 1e-9
    distances = KDTree(theirs / scale).query(ours / scale)[0][places].reshape(rows.shape)
    return data.lengths * (np.exp(-distances / (np.median(distances) + 1e-9)).mean(axis=1) - success)


def seabo_rewards(data: Transitions, experts: Transitions, success: bool) -> np.ndarray:
    """Return SEABO's rewards (Lyu et al., 2024): exp(-beta d / |A|).

    Here d is the distance to the nearest expert transition (s, a, s'), and |A| is the size of the action.
    """
    from scipy.spatial import KDTree

    ours, theirs = (np.hstack([each.observations, each.actions, each.next_observations]) for each in (data, experts))
    distances, _ = KDTree(theirs).query(ours)
    return np.exp(-SEABO_BETA * distances / data.actions.shape[1]) - success


def otr_rewards(data: Transitions, experts: Transitions, success: bool) -> np.ndarray:
    """Return OTR's rewards (Luo et al., 2023). Each episode is matched to the expert episode that pays most."""
    demonstrations = experts.by_episode(experts.observations)
    rewards = [
        max((transport_rewards(episode, expert) for expert in demonstrations), key=np.sum)
        for episode in data.by_episode(data.observations)
    ]
    return scale_return_range(np.concatenate(rewards), data) - 2 * success


def transport_rewards(episode: np.ndarray, expert: np.ndarray) -> np.ndarray:
    """Return alpha exp(-beta T c_i / D) for each step i of an episode of T steps with D entries.

    Here c_i is the cosine cost of moving that step onto the expert's episode under the Sinkhorn plan.
    """
    import ot

    ours, theirs = (x / (np.linalg.norm(x.astype(float), axis=1, keepdims=True) + 1e-12) for x in (episode, expert))
    costs = 1 - ours @ theirs.T
    with warnings.catch_warnings(action="ignore"):  # the authors stop early too
        # POT's last step makes the rows' masses exact, and those are the ones that the reward reads.
        plan = ot.sinkhorn(ot.unif(len(ours)), ot.unif(len(theirs)), costs, OTR_EPSILON, numItermax=OTR_ITERATIONS)
    return OTR_ALPHA * np.exp(-OTR_BETA * len(episode) * (plan * costs).sum(axis=1) / episode.shape[1])
