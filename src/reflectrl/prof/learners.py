"""Trains a policy offline with IQL (Kostrikov et al., 2022), TD3+BC (Fujimoto and Gu, 2021) or behaviour cloning.

The networks come first, then the sampling of batches, each learner's losses, and the training loop with checkpoints.
"""

import copy
import math
from collections.abc import Iterator
from functools import cached_property, partial
from logging import getLogger
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.nn import functional

from reflectrl.base.errors import InputError
from reflectrl.policies.linear import LEAK, MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.prof.data.dataset import Transitions
from reflectrl.prof.settings import RewardSettings
from reflectrl.runs.checkpoints import choose_device, load_state, save_state
from reflectrl.runs.run import Run, derive_seed

ROWS_AT_ONCE = 10_000
MAX_WEIGHT = 100
IQL_CRITIC_SHARE = 0.5  # the share of IQL's updates that train the critic; the actor has the rest
TD3_ALPHA = 2.5
TD3_NOISE, TD3_NOISE_CLIP = 0.2, 0.5
TD3_DELAY = 2


class Actor(nn.Module):
    """The policy network. It has the shape of `MlpForm`, so that the result is a policy.json like any other."""

    def __init__(self, form: MlpForm) -> None:
        super().__init__()
        self.direct = nn.Linear(form.inputs, form.outputs)
        self.hidden = nn.Linear(form.inputs, form.hidden)
        self.output = nn.Linear(form.hidden, form.outputs, bias=False)
        self.discrete = form.action.kinds == ("discrete",)

    def forward(self, states: Tensor) -> Tensor:
        return self.direct(states) + self.output(functional.leaky_relu(self.hidden(states), LEAK))

    def errors(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return each output's loss against the logged action: cross-entropy, or the squared error."""
        if self.discrete:
            return functional.cross_entropy(outputs, actions, reduction="none")
        # The policy clips. The gradient passes the clip, or a wrongly saturated output would stay so.
        clipped = outputs + (outputs.clamp(-1, 1) - outputs).detach()
        return (clipped - actions).square().mean(dim=1)


class Critics(nn.Module):
    """`count` value networks with two hidden layers each, computed in one batched product."""

    def __init__(self, count: int, inputs: int, hidden: int) -> None:
        super().__init__()
        shapes = [(inputs, hidden), (hidden, hidden), (hidden, 1)]
        self.weights = nn.ParameterList(torch.empty(count, i, o).uniform_(-1, 1) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.empty(count, 1, o).uniform_(-1, 1) / i**0.5 for i, o in shapes)
        self.count = count
        self.layers = list(zip(self.weights, self.biases, strict=True))  # a ParameterList is slow to walk

    def forward(self, *inputs: Tensor, frozen: bool = False) -> Tensor:
        x = torch.cat(inputs, dim=1).expand(self.count, -1, -1)
        for depth, layer in enumerate(self.layers):
            weight, bias = (each.detach() for each in layer) if frozen else layer
            x = torch.baddbmm(bias, x.relu_() if depth else x, weight)
        return x.squeeze(2)  # (count, batch)


class Batch(NamedTuple):
    """Transitions as tensors. States are standardised, and actions lie in [-1, 1] or are one-hot."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminals: Tensor


def start_adjusted_returns(returns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the returns less their linear fit to the first state.

    This keeps an easy start from passing for good behaviour. A fit that predicts left-out episodes no better than the
    mean does is noise, and is not subtracted.
    """
    inputs = np.c_[np.ones(len(starts)), starts]
    inverse = np.linalg.pinv(inputs)
    residuals, leverages = returns - inputs @ (inverse @ returns), np.einsum("ij,ji->i", inputs, inverse)
    if np.isclose(leverages.max(), 1):  # an episode is fitted exactly, whatever it earned
        return returns
    return residuals if np.mean((residuals / (1 - leverages)) ** 2) < returns.var() else returns


def episode_weights(returns: np.ndarray, focus: float) -> np.ndarray:
    """Return exp(-focus x the share of episodes that earned more) for each episode.

    This follows Hong et al. (arXiv 2306.13085), but goes by rank.
    """
    return np.asarray(np.exp(-focus * (rankdata(-returns, "min") - 1) / len(returns)))


def discounted_returns(rewards: np.ndarray, discount: float, beyond: float) -> np.ndarray:
    """Return the discounted return from each step of an episode, given the value `beyond` its end."""
    return np.asarray(lfilter([1], [1, -discount], np.r_[beyond, rewards[::-1]])[:0:-1])


class Logs:
    """The labelled transitions, a weight for each that favours good episodes, and the scale of their values."""

    def __init__(self, steps: Batch, data: Transitions, rewards: np.ndarray, focus: float, discount: float) -> None:
        self._steps = steps
        merits = start_adjusted_returns(data.returns(rewards), data.observations[data.starts])
        self.weights = torch.from_numpy(np.repeat(episode_weights(merits, focus), data.lengths))
        value_after_timeout = rewards.mean() / (1 - discount) if discount < 1 else 0.0  # after a time limit
        episodes = zip(data.by_episode(rewards), data.by_episode(data.terminals), strict=True)
        values = np.concatenate(
            [discounted_returns(r, discount, 0 if ends[-1] else value_after_timeout) for r, ends in episodes]
        )
        self.mean_value, self.value_spread = float(values.mean()), float(values.std()) or 1.0

    def draw(self, size: int, cumulative_weights: Tensor | None = None) -> Batch:
        """Draw a batch uniformly, or in proportion to weights that are given as their running sums.

        Drawing by weight has the same expected gradient as weighting a uniform batch, in which a few rows would
        dominate.
        """
        if (totals := cumulative_weights) is None:
            rows = torch.randint(len(self.weights), (size,))
        else:
            rows = torch.searchsorted(totals, totals[-1] * torch.rand(size, dtype=totals.dtype))
        rows = rows.to(self._steps.states.device)
        return Batch(*(column.index_select(0, rows) for column in self._steps))

    def in_order(self) -> Iterator[Batch]:
        """Yield all the transitions, in batches of a bounded size."""
        return map(Batch._make, zip(*(column.split(ROWS_AT_ONCE) for column in self._steps), strict=True))


def cosine_decay(done: int, total: int) -> float:
    """Return a factor that falls from 1 to 0 along half a cosine."""
    return (1 + math.cos(math.pi * done / total)) / 2


def expectile_loss(advantages: Tensor, expectile: float) -> Tensor:
    """Return IQL's value loss, the mean of |tau - 1(u < 0)| u^2."""
    return ((expectile - (advantages < 0).float()).abs() * advantages.square()).mean()


def advantage_weights(advantages: Tensor, beta: float) -> Tensor:
    """Return IQL's actor weights, exp(beta A), with an upper bound."""
    return (beta * advantages).exp().clamp(max=MAX_WEIGHT)


class Learner(nn.Module):
    """Behaviour cloning, and the base of the others. One optimiser serves all of a learner's networks."""

    def __init__(self, form: MlpForm, settings: RewardSettings, logs: Logs) -> None:
        super().__init__()
        self.settings, self.logs = settings, logs
        self.actor = Actor(form)

    def critic_parameters(self) -> list[nn.Parameter]:
        return []

    def decay(self, update: int) -> float:
        """Return the factor on the learning rate. Unless it falls to zero, values are too noisy to rank actions."""
        return cosine_decay(update, self.settings.updates)

    def losses(self, update: int) -> dict[str, Tensor]:
        """Draw a batch, and return the losses of this update by name."""
        return {"actor": self.cloning_loss(self.logs.draw(self.settings.batch_size))}

    def cloning_loss(self, batch: Batch) -> Tensor:
        return self.actor.errors(self.actor(batch.states), batch.actions).mean()


class ActorCritic(Learner):
    """The base of the learners that have twin critics with target networks.

    A critic's output is standardised: the value is `offset + unit * output`.
    """

    offset: Tensor
    unit: Tensor

    def __init__(self, form: MlpForm, settings: RewardSettings, logs: Logs) -> None:
        super().__init__(form, settings, logs)
        self.critics = Critics(2, form.inputs + form.outputs, settings.hidden)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self._target_pairs = list(zip(self.target_critics.parameters(), self.critics.parameters(), strict=True))
        self.register_buffer("offset", torch.tensor(logs.mean_value))
        self.register_buffer("unit", torch.tensor(logs.value_spread))

    def critic_parameters(self) -> list[nn.Parameter]:
        return list(self.critics.parameters())

    def critic_loss(self, batch: Batch, next_values: Tensor) -> Tensor:
        """Return the critics' squared temporal-difference error."""
        future = self.settings.discount * (1 - batch.terminals) * (self.offset + self.unit * next_values)
        targets = (batch.rewards + future - self.offset) / self.unit
        return (self.critics(batch.states, batch.actions) - targets).square().mean()

    @torch.no_grad()
    def _move_targets(self) -> None:
        for slow, fast in self._target_pairs:
            slow.lerp_(fast, self.settings.target_rate)


class IQL(ActorCritic):
    """Implicit Q-learning. Its critics do not depend on the actor, so they are trained first.

    The actor then imitates the logs, weighted by the final advantages.
    """

    def __init__(self, form: MlpForm, settings: RewardSettings, logs: Logs) -> None:
        super().__init__(form, settings, logs)
        self.value = Critics(1, form.inputs, settings.hidden)
        self._critic_updates = int(IQL_CRITIC_SHARE * settings.updates)

    def critic_parameters(self) -> list[nn.Parameter]:
        return [*self.value.parameters(), *self.critics.parameters()]

    def decay(self, update: int) -> float:
        if update < self._critic_updates:
            return cosine_decay(update, self._critic_updates)
        return cosine_decay(update - self._critic_updates, self.settings.updates - self._critic_updates)

    def losses(self, update: int) -> dict[str, Tensor]:
        if update >= self._critic_updates:
            return {"actor": self.cloning_loss(self.logs.draw(self.settings.batch_size, self._cumulative_weights))}
        self._move_targets()
        batch = self.logs.draw(self.settings.batch_size)
        with torch.no_grad():
            next_values = self.value(batch.next_states)[0]
        value_loss = expectile_loss(self.advantages(batch), self.settings.expectile)
        return {"value": value_loss, "critic": self.critic_loss(batch, next_values)}

    def advantages(self, batch: Batch) -> Tensor:
        return self.target_critics(batch.states, batch.actions).amin(dim=0) - self.value(batch.states)[0]

    @cached_property
    def _cumulative_weights(self) -> Tensor:
        with torch.no_grad():
            advantages = self.unit * torch.cat([self.advantages(part) for part in self.logs.in_order()])
        return (self.logs.weights * advantage_weights(advantages.cpu().double(), self.settings.beta)).cumsum(dim=0)


class TD3BC(ActorCritic):
    """TD3 with a behaviour-cloning term in the actor's loss."""

    def __init__(self, form: MlpForm, settings: RewardSettings, logs: Logs) -> None:
        super().__init__(form, settings, logs)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self._target_pairs += zip(self.target_actor.parameters(), self.actor.parameters(), strict=True)
        self._cumulative_weights = logs.weights.cumsum(dim=0)

    def losses(self, update: int) -> dict[str, Tensor]:
        batch = self.logs.draw(self.settings.batch_size)
        losses = {"critic": self.critic_loss(batch, self.next_values(batch))}
        if update % TD3_DELAY == 0:
            self._move_targets()
            losses["actor"] = self.actor_loss(self.logs.draw(self.settings.batch_size, self._cumulative_weights))
        return losses

    @torch.no_grad()
    def next_values(self, batch: Batch) -> Tensor:
        """Return the smaller target value of each next state, at the target actor's action plus noise."""
        noise = (TD3_NOISE * torch.randn_like(batch.actions)).clamp(-TD3_NOISE_CLIP, TD3_NOISE_CLIP)
        actions = (self.target_actor(batch.next_states).clamp(-1, 1) + noise).clamp(-1, 1)
        return self.target_critics(batch.next_states, actions).amin(dim=0)

    def actor_loss(self, batch: Batch) -> Tensor:
        """Return the cloning error less the critic's value, which is normalised by its mean magnitude."""
        outputs = self.actor(batch.states)
        values = self.offset + self.unit * self.critics(batch.states, outputs.clamp(-1, 1), frozen=True)[0]
        gain = TD3_ALPHA * values.mean() / (values.abs().mean().detach() + 1e-8)
        return self.actor.errors(outputs, batch.actions).mean() - gain


LEARNERS: dict[str, type[Learner]] = {"iql": IQL, "td3+bc": TD3BC, "bc": Learner}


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
