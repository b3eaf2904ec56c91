"""IQL (Kostrikov et al., 2022), TD3+BC (Fujimoto and Gu, 2021) and behaviour cloning."""

import copy
import math
from functools import cached_property

import torch
from torch import Tensor, nn

from reflectrl.policies.mlp import MlpForm
from reflectrl.reward_design.offline.batches import Batch, Logs
from reflectrl.reward_design.offline.networks import Actor, Critics
from reflectrl.reward_design.settings import RewardSettings

MAX_WEIGHT = 100
IQL_CRITIC_SHARE = 0.5  # of the updates; the actor has the rest
TD3_ALPHA = 2.5
TD3_NOISE, TD3_NOISE_CLIP = 0.2, 0.5
TD3_DELAY = 2


def cosine_decay(done: int, total: int) -> float:
    return (1 + math.cos(math.pi * done / total)) / 2


def expectile_loss(advantages: Tensor, expectile: float) -> Tensor:
    return ((expectile - (advantages < 0).float()).abs() * advantages.square()).mean()


def advantage_weights(advantages: Tensor, beta: float) -> Tensor:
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
        """The share of the learning rate. Values stay too noisy to tell actions apart unless it falls to zero."""
        return cosine_decay(update, self.settings.updates)

    def losses(self, update: int) -> dict[str, Tensor]:
        return {"actor": self.cloning_loss(self.logs.draw(self.settings.batch_size))}

    def cloning_loss(self, batch: Batch) -> Tensor:
        return self.actor.errors(self.actor(batch.states), batch.actions).mean()


class ActorCritic(Learner):
    """Twin critics with slow copies. A network gives a value as so many `unit`s from `offset`."""

    offset: Tensor
    unit: Tensor

    def __init__(self, form: MlpForm, settings: RewardSettings, logs: Logs) -> None:
        super().__init__(form, settings, logs)
        self.critics = Critics(2, form.inputs + form.outputs, settings.hidden)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self._followers = list(zip(self.target_critics.parameters(), self.critics.parameters(), strict=True))
        self.register_buffer("offset", torch.tensor(logs.mean_value))
        self.register_buffer("unit", torch.tensor(logs.value_spread))

    def critic_parameters(self) -> list[nn.Parameter]:
        return list(self.critics.parameters())

    def critic_loss(self, batch: Batch, next_values: Tensor) -> Tensor:
        future = self.settings.discount * (1 - batch.terminals) * (self.offset + self.unit * next_values)
        targets = (batch.rewards + future - self.offset) / self.unit
        return (self.critics(batch.states, batch.actions) - targets).square().mean()

    @torch.no_grad()
    def _move_targets(self) -> None:
        for slow, fast in self._followers:
            slow.lerp_(fast, self.settings.target_rate)


class IQL(ActorCritic):
    """Its critics do not depend on the actor. So they go first, and the actor learns from their final advantages."""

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
    def __init__(self, form: MlpForm, settings: RewardSettings, logs: Logs) -> None:
        super().__init__(form, settings, logs)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self._followers += zip(self.target_actor.parameters(), self.actor.parameters(), strict=True)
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
        noise = (TD3_NOISE * torch.randn_like(batch.actions)).clamp(-TD3_NOISE_CLIP, TD3_NOISE_CLIP)
        actions = (self.target_actor(batch.next_states).clamp(-1, 1) + noise).clamp(-1, 1)
        return self.target_critics(batch.next_states, actions).amin(dim=0)

    def actor_loss(self, batch: Batch) -> Tensor:
        outputs = self.actor(batch.states)
        values = self.offset + self.unit * self.critics(batch.states, outputs.clamp(-1, 1), frozen=True)[0]
        gain = TD3_ALPHA * values.mean() / (values.abs().mean().detach() + 1e-8)
        return self.actor.errors(outputs, batch.actions).mean() - gain


LEARNERS: dict[str, type[Learner]] = {"iql": IQL, "td3+bc": TD3BC, "bc": Learner}
