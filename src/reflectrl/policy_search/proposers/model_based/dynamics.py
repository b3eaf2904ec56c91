"""What a step does and earns: ridge regression on random Fourier features (Rahimi and Recht, 2007)."""

import numpy as np

from reflectrl.policy_search.proposers.model_based.transitions import Transitions

WAVES = 300
FREQUENCIES = (0.3, 3.0)  # per standard deviation of the states
ACTION_FREQUENCY = 0.7
LINEAR_WEIGHT = 3.0  # so that the ridge prefers a straight line to waves
RIDGE = 1e-5


class Dynamics:
    def __init__(self, steps: Transitions, random: np.random.Generator) -> None:
        inputs, outputs = steps.states.shape[1], steps.actions.shape[1]
        by_state = random.normal(size=(inputs, WAVES)) / np.sqrt(inputs)
        by_action = random.normal(size=(outputs, WAVES)) * ACTION_FREQUENCY / np.sqrt(outputs)
        by_action *= random.random(WAVES) < 0.5  # half of the waves serve what all actions have in common
        waves = np.vstack([by_state, by_action]) * np.geomspace(*FREQUENCIES, WAVES)
        self._waves = waves.astype(np.float32)
        self._phases = random.uniform(0, 2 * np.pi, WAVES).astype(np.float32)

        # A prize or penalty at the end is too sharp to fit. It is left for `surprise` to find.
        fitted = steps.ends == 0 if steps.ends.mean() < 0.5 else slice(None)
        features = self._features(steps.states[fitted], steps.actions[fitted]).astype(float)
        outcomes = np.column_stack([steps.changes, steps.rewards])[fitted]
        self._usual, self._least, self._most = outcomes.mean(axis=0), outcomes.min(axis=0), outcomes.max(axis=0)
        penalty = RIDGE * len(features) * np.eye(features.shape[1])
        weights = np.linalg.solve(features.T @ features + penalty, features.T @ (outcomes - self._usual))
        self._weights = weights.astype(np.float32)

    def predict(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The changes of state and the rewards, neither beyond any that was seen."""
        outcomes = np.clip(self._features(states, actions) @ self._weights + self._usual, self._least, self._most)
        return outcomes[:, :-1], outcomes[:, -1]

    def surprise(self, steps: Transitions) -> np.ndarray:
        """What each step earned beyond the prediction."""
        return np.asarray(steps.rewards - self.predict(steps.states, steps.actions)[1])

    def _features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.hstack([states, actions], dtype=np.float32)
        return np.hstack([np.cos(inputs @ self._waves + self._phases), LINEAR_WEIGHT * inputs])
