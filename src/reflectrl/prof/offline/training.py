"""Training a learner with regular checkpoints, and turning its actor into a `Policy`."""

import math
from functools import partial
from logging import getLogger
from typing import Any

import numpy as np
import torch

from reflectrl.base.errors import InputError
from reflectrl.policies.linear import MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.prof.data.transitions import Transitions
from reflectrl.prof.offline.learners import LEARNERS, Batch, Logs
from reflectrl.prof.settings import RewardSettings
from reflectrl.runs.checkpoints import choose_device, load_state, save_state
from reflectrl.runs.run import Run, derive_seed

CHECKPOINT_UPDATES = 2000
PROGRESS_UPDATES = 200
IMPOSSIBLE_SCORE = -1e30


def train_policy(data: Transitions, rewards: np.ndarray, form: MlpForm, settings: RewardSettings, run: Run) -> Policy:
    """Train the learner that the settings name, from the last checkpoint if there is one, and return its policy."""
    folder = run.folder / "checkpoints"
    with torch.random.fork_rng():
        trainer = Trainer(data, rewards, form, settings, run)
        for start in range(0, settings.updates, CHECKPOINT_UPDATES):
            stop = min(start + CHECKPOINT_UPDATES, settings.updates)
            fresh = not run.replaying
            run.recall("training", [start, stop], partial(trainer.train_to_checkpoint, start, stop))
            if fresh:
                (folder / f"{start}.safetensors").unlink(missing_ok=True)
        trainer.restore(settings.updates)
    return trainer.policy()


class Trainer:
    """Holds a learner, its optimiser, and the scaling of states and actions that the networks work in."""

    def __init__(
        self, data: Transitions, rewards: np.ndarray, form: MlpForm, settings: RewardSettings, run: Run
    ) -> None:
        self._form, self._settings, self._run = form, settings, run
        self._device = choose_device(settings.device)
        states, next_states = form.features(data.observations), form.features(data.next_observations)
        self._mean, spread = states.mean(axis=0, dtype=float), states.std(axis=0, dtype=float)
        self._spread = np.where(spread > 1e-6, spread, 1.0)
        if form.action.kinds == ("discrete",):
            actions = data.actions == form.action.low + np.arange(form.outputs)
            # A choice that was never logged keeps a score that cannot win, whatever the observation.
            self._centre, self._radius = np.where(actions.any(axis=0), 0.0, IMPOSSIBLE_SCORE), actions.any(axis=0) * 1.0
        else:
            low = np.where(np.isfinite(form.action.low), form.action.low, data.actions.min(axis=0))
            high = np.where(np.isfinite(form.action.high), form.action.high, data.actions.max(axis=0))
            self._centre, self._radius = (low + high) / 2, np.maximum((high - low) / 2, 1e-12)
            actions = np.clip((data.actions - self._centre) / self._radius, -1, 1)
        states, next_states = ((each - self._mean) / self._spread for each in (states, next_states))
        columns = (states, actions, rewards, next_states, data.terminals)
        steps = Batch(*(torch.tensor(column, dtype=torch.float32, device=self._device) for column in columns))
        logs = Logs(steps, data, rewards, settings.focus, settings.discount)

        torch.manual_seed(derive_seed(settings.seed, "networks"))
        self._learner = LEARNERS[settings.learner or "bc"](form, settings, logs).to(self._device)
        groups = [{"params": each} for each in ([*self._learner.actor.parameters()], self._learner.critic_parameters())]
        self._optimiser = torch.optim.Adam(groups, settings.learning_rate, fused=True)
        self._done = 0

    def train_to_checkpoint(self, start: int, stop: int) -> dict[str, Any]:
        """Take the updates from `start` to `stop`, save a checkpoint, and return its journal entry.

        Each such interval has its own seed, so resuming changes nothing.
        """
        self.restore(start)
        losses = self._update(start, stop)
        name = f"checkpoints/{stop}.safetensors"
        save_state(self._run.folder / name, [self._learner.state_dict(), self._optimiser.state_dict()])
        return {"updates": stop, "losses": losses, "checkpoint": name}

    def _update(self, start: int, stop: int) -> dict[str, float]:
        """Take these gradient steps, and return the last value of each loss."""
        settings = self._settings
        torch.manual_seed(derive_seed(settings.seed, "updates", start))
        latest: dict[str, torch.Tensor] = {}
        for update in range(start, stop):
            losses = self._learner.losses(update)
            for group in self._optimiser.param_groups:
                group["lr"] = settings.learning_rate * self._learner.decay(update)
            self._optimiser.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            self._optimiser.step()
            latest |= losses
            if (update + 1) % PROGRESS_UPDATES == 0 or update + 1 == stop:
                self._run.progress(f"training {settings.learner}", update + 1, settings.updates)
        figures = {name: loss.item() for name, loss in latest.items()}
        if not all(map(math.isfinite, figures.values())):
            raise InputError("Training diverged. Start a new run with a lower --learning-rate, and --model replay:DIR.")
        self._done = stop
        return figures

    def restore(self, updates: int) -> None:
        """Load the checkpoint after this many updates, or repeat them if it holds networks of another shape."""
        if updates == self._done:
            return
        networks, optimiser = load_state(self._run.folder / f"checkpoints/{updates}.safetensors")
        own = self._learner.state_dict()
        if any(name not in own or own[name].shape != weights.shape for name, weights in networks.items()):
            getLogger(__name__).warning("The checkpoint's networks have another shape, so training starts again.")
            for start in range(0, updates, CHECKPOINT_UPDATES):
                self._update(start, min(start + CHECKPOINT_UPDATES, updates))
            return
        unscaled = {"offset": torch.tensor(0.0), "unit": torch.tensor(1.0)}  # older checkpoints lack these
        self._learner.load_state_dict((unscaled if self._learner.critic_parameters() else {}) | networks)
        self._optimiser.load_state_dict(optimiser)
        self._done = updates

    def policy(self) -> Policy:
        """Return the actor as a policy, with the scaling of states and actions folded into its weights."""
        stored = {name: tensor.cpu().double().numpy() for name, tensor in self._learner.actor.state_dict().items()}
        direct, hidden = (stored[f"{layer}.weight"].T / self._spread[:, None] for layer in ("direct", "hidden"))
        layers = (
            direct * self._radius,
            (stored["direct.bias"] - self._mean @ direct) * self._radius + self._centre,
            hidden,
            stored["hidden.bias"] - self._mean @ hidden,
            stored["output.weight"].T * self._radius,
        )
        return Policy(self._form, np.concatenate([layer.ravel() for layer in layers]))
