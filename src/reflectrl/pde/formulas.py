"""The formulas of Prompt-Driven Exploration (Jiang et al., arXiv 2607.08837), and of the PPO under it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

SMOOTHING = 0.3
CONSOLIDATION_TARGET = 0.5
ALPHA_FLOOR = 0.05


def update_average(average: float, successes: Sequence[bool]) -> float:
    """Return 0.3 s + 0.7 m, where m is the average and s a batch's success rate under the original prompt."""
    if len(successes) == 0:
        return average
    return SMOOTHING * float(np.mean(successes)) + (1 - SMOOTHING) * average


def adaptive_alpha(average: float) -> float:
    """Return the chance that an episode gets the original prompt: clip(m / 0.5, 0.05, 1)."""
    return min(max(average / CONSOLIDATION_TARGET, ALPHA_FLOOR), 1.0)


def draw_prompt(original: str, pool: Sequence[str], alpha: float, rng: np.random.Generator) -> str:
    """Return the original prompt with probability alpha, else one of the pool. An empty pool gives the original."""
    if not pool or rng.random() < alpha:
        return original
    return pool[int(rng.integers(len(pool)))]


def mixed_log_prob(under_rollout: "Tensor", under_original: "Tensor", weight: float = 0.5) -> "Tensor":
    """Return Eq. 3: (1 - w) log pi(a | o, p) + w log pi(a | o, p_g), with gradients through both terms."""
    return (1 - weight) * under_rollout + weight * under_original


def clipped_loss(ratio: "Tensor", advantages: "Tensor", clip: float = 0.2) -> "Tensor":
    """Return PPO's loss: -mean(min(ratio A, clip(ratio, 1 - c, 1 + c) A))."""
    return -(ratio * advantages).minimum(ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def standardised(advantages: "Tensor") -> "Tensor":
    """Scale to mean 0 and deviation 1. Equal advantages give exactly 0, so that rounding errors are not amplified."""
    mean, deviation = advantages.mean(), advantages.std(correction=0)
    return advantages * 0 if deviation <= 1e-6 * mean.abs() else (advantages - mean) / (deviation + 1e-8)


def generalised_advantages(
    rewards: Sequence[float], values: Sequence[float], discount: float, decay: float
) -> np.ndarray:
    """Return GAE over one episode: A_t = r_t + g V_t+1 - V_t + g lambda A_t+1, with 0 after the last step."""
    advantages = np.zeros(len(rewards))
    advantage = next_value = 0.0
    for t in reversed(range(len(rewards))):
        advantage = rewards[t] + discount * next_value - values[t] + discount * decay * advantage
        advantages[t], next_value = advantage, values[t]
    return advantages
