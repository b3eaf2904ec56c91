"""IQL (Kostrikov et al., 2022), TD3+BC (Fujimoto and Gu, 2021) and behaviour cloning."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reflectrl.policies.mlp import LEAK, MlpForm
from reflectrl.reward_design.settings import RewardSettings

MAX_WEIGHT = 100
TD3_ALPHA = 2.5
TD3_NOISE, TD3_NOISE_CLIP = 0.2, 0.5
TD3_DELAY = 2


class Batch(NamedTuple):
    """States are standardised. Actions lie in [-1, 1], or are one-hot."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminals: Tensor


def expectile_loss(advantages: Tensor, expectile: float) -> Tensor:
    return ((expectile - (advantages < 0).float()).abs() * advantages.square()).mean()


def advantage_weights(advantages: Tensor, beta: float) -> Tensor:
    return (beta * advantages).exp().clamp(max=MAX_WEIGHT)


class Actor(nn.Module):
    """The MLP of `policies`, so that the result is a policy.json like any other."""

    def __init__(self, form: MlpForm) -> None:
        super().__init__()
        self.direct = nn.Linear(form.inputs, form.outputs)
        self.hidden = nn.Linear(form.inputs, form.hidden)
        self.output = nn.Linear(form.hidden, form.outputs, bias=False)
        self.discrete = form.action.kinds == ("discrete",)

    def forward(self, states: Tensor) -> Tensor:
        return self.direct(states) + self.output(functional.leaky_relu(self.hidden(states), LEAK))

    def errors(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """How far each output is from the logged action."""
        if self.discrete:
            return functional.cross_entropy(outputs, actions, reduction="none")
        # The policy clips. The gradient passes the clip, or a wrongly saturated output would stay so.
        clipped = outputs + (outputs.clamp(-1, 1) - outputs).detach()
        return (clipped - actions).square().mean(dim=1)


class Critics(nn.Module):
    """`count` networks of two hidden layers, computed together."""

    def __init__(self, count: int, inputs: int, hidden: int) -> None:
        super().__init__()
        shapes = [(inputs, hidden), (hidden, hidden), (hidden, 1)]
        self.weights = nn.ParameterList(torch.empty(count, i, o).uniform_(-1, 1) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.empty(count, 1, o).uniform_(-1, 1) / i**0.5 for i, o in shapes)
        self.count = count

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=1).expand(self.count, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu() if layer else x, weight)
        return x.squeeze(2)  # (count, batch)


class Learner(nn.Module):
    """Behaviour cloning, and the base of the others. One optimiser serves all of a learner's networks."""

    def __init__(self, form: MlpForm, settings: RewardSettings) -> None:
        super().__init__()
        self.settings = settings
        self.actor = Actor(form)

    def losses(self, batch: Batch, update: int) -> dict[str, Tensor]:
        return {"actor": self.actor.errors(self.actor(batch.states), batch.actions).mean()}

    def after_update(self, update: int) -> None:
        """Move the target networks."""

    @torch.no_grad()
    def _follow(self, target: nn.Module, source: nn.Module) -> None:
        for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
            slow.lerp_(fast, self.settings.target_rate)

    def _backup(self, batch: Batch, next_values: Tensor) -> Tensor:
        return batch.rewards + self.settings.discount * (1 - batch.terminals) * next_values


class IQL(Learner):
    def __init__(self, form: MlpForm, settings: RewardSettings) -> None:
        super().__init__(form, settings)
        self.value = Critics(1, form.inputs, settings.hidden)
        self.critics = Critics(2, form.inputs + form.outputs, settings.hidden)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)

    def losses(self, batch: Batch, update: int) -> dict[str, Tensor]:
        with torch.no_grad():
            targets = self._backup(batch, self.value(batch.next_states)[0])
            logged_values = self.target_critics(batch.states, batch.actions).amin(dim=0)
        advantages = logged_values - self.value(batch.states)[0]
        weights = advantage_weights(advantages.detach(), self.settings.beta)
        return {
            "value": expectile_loss(advantages, self.settings.expectile),
            "critic": (self.critics(batch.states, batch.actions) - targets).square().mean(),
            "actor": (weights * self.actor.errors(self.actor(batch.states), batch.actions)).mean(),
        }

    def after_update(self, update: int) -> None:
        self._follow(self.target_critics, self.critics)


class TD3BC(Learner):
    def __init__(self, form: MlpForm, settings: RewardSettings) -> None:
        super().__init__(form, settings)
        self.critics = Critics(2, form.inputs + form.outputs, settings.hidden)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)

    def losses(self, batch: Batch, update: int) -> dict[str, Tensor]:
        with torch.no_grad():
            noise = (TD3_NOISE * torch.randn_like(batch.actions)).clamp(-TD3_NOISE_CLIP, TD3_NOISE_CLIP)
            next_actions = (self.target_actor(batch.next_states).clamp(-1, 1) + noise).clamp(-1, 1)
            targets = self._backup(batch, self.target_critics(batch.next_states, next_actions).amin(dim=0))
        losses = {"critic": (self.critics(batch.states, batch.actions) - targets).square().mean()}
        if update % TD3_DELAY == 0:
            outputs = self.actor(batch.states)
            frozen = {name: weight.detach() for name, weight in self.critics.named_parameters()}
            values = torch.func.functional_call(self.critics, frozen, (batch.states, outputs.clamp(-1, 1)))[0]
            gain = TD3_ALPHA * values.mean() / (values.abs().mean().detach() + 1e-8)
            losses["actor"] = self.actor.errors(outputs, batch.actions).mean() - gain
        return losses

    def after_update(self, update: int) -> None:
        if update % TD3_DELAY == 0:
            self._follow(self.target_critics, self.critics)
            self._follow(self.target_actor, self.actor)


LEARNERS: dict[str, type[Learner]] = {"iql": IQL, "td3+bc": TD3BC, "bc": Learner}
