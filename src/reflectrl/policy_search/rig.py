"""A back end whose episodes are run by the caller of ask/tell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Episodes, Trajectory, seed_rows


@dataclass(frozen=True)
class Trial:
    """Run `policy` once for each seed. A real rig ignores the seeds' values."""

    policy: Policy
    seeds: tuple[int, ...]

    def read(self, outcomes: Any) -> Episodes:
        """One outcome for each seed: all returns, or all dicts of observations, actions, rewards and terminated."""
        if outcomes is None:
            return Episodes.failed("the rig reported a failure")
        try:
            outcomes = [outcomes] if np.isscalar(outcomes) or isinstance(outcomes, dict) else list(outcomes)
            if len(outcomes) != len(self.seeds):
                raise ValueError(f"{len(outcomes)} episodes were given")
            paths = [self._trajectory(outcome) for outcome in outcomes] if isinstance(outcomes[0], dict) else []
            returns = np.array([path.rewards.sum() for path in paths] or outcomes, float).reshape(len(self.seeds))
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"This trial takes {len(self.seeds)} returns, or as many dicts with T + 1 `observations`, T `actions` "
                f"and T `rewards` ({error!r}). Tell it again."
            ) from None
        if not (np.isfinite(returns).all() and all(np.isfinite(path.observations).all() for path in paths)):
            return Episodes.failed("the rig reported a value that is not finite")
        return Episodes(returns, np.array([len(path.rewards) for path in paths] or [0] * len(returns)), paths)

    def _trajectory(self, outcome: dict[str, Any]) -> Trajectory:
        observation, action = self.policy.form.observation, self.policy.form.action
        rewards = np.array(outcome["rewards"], float).ravel()
        if not len(rewards):
            raise ValueError("an episode has no steps")
        return Trajectory(
            np.reshape([*map(observation.values, outcome["observations"])], (len(rewards) + 1, observation.size)),
            np.reshape([*map(action.values, outcome["actions"])], (len(rewards), action.size)),
            rewards,
            bool(outcome.get("terminated", False)),
        )


@dataclass(frozen=True)
class Rig:
    """Stands where the task does in the settings. `task` gives the spaces and the words, and is never stepped."""

    task: Any
    ask: Callable[[Trial], Episodes]
    name = "ask/tell"

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes]:
        rows = seed_rows(policies, seeds).tolist()
        return [self.ask(Trial(policy, tuple(row))) for policy, row in zip(policies, rows, strict=True)]

    def close(self) -> None:
        pass
