"""The losses of IQL and TD3+BC beside d3rlpy's, for the same weights and the same batch.

Install d3rlpy==2.8.1 in an environment of its own, since it pins an older Gymnasium. --data is an .npz file.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from reflectrl.prof.data.formats import load_dataset
from reflectrl.prof.learners import IQL, TD3BC, Batch, Critics, Logs, advantage_weights, expectile_loss
from reflectrl.prof.offline import TrainingPlan
from reflectrl.prof.settings import RewardSettings


@torch.no_grad()
def copy_weights(learner: IQL | TD3BC, ours: Critics, theirs: list[nn.Module]) -> None:
    """Copy our weights into their networks. Those give plain values, so our offset and unit go into the last layer."""
    for index, network in enumerate(theirs):
        layers = [each for each in network.modules() if isinstance(each, nn.Linear)]
        for layer, (weight, bias) in zip(layers, ours.layers, strict=True):
            layer.weight.copy_(weight[index].T)
            layer.bias.copy_(bias[index, 0])
        layers[-1].weight *= learner.unit
        layers[-1].bias.mul_(learner.unit).add_(learner.offset)


def reference(config: Any, learner: IQL | TD3BC, batch: Batch) -> Any:
    algorithm = config.create()
    algorithm.create_impl(batch.states.shape[1:], batch.actions.shape[1])
    for weight in learner.target_critics.parameters():  # so that mixing up the two sets of critics would show
        weight += 0.01 * torch.randn_like(weight)
    copy_weights(learner, learner.critics, algorithm.impl.modules.q_funcs)
    copy_weights(learner, learner.target_critics, algorithm.impl.modules.targ_q_funcs)
    return algorithm.impl


def show(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    print(f"{name}: {ours.item():.7g} against {theirs.item():.7g}")
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def main(data: str) -> None:
    from d3rlpy.algos import IQLConfig, TD3PlusBCConfig

    settings = RewardSettings.parse(data=data, method="oracle", train="iql", hidden=256, beta=3)
    dataset = load_dataset(settings.data)
    logged, rewards = dataset.transitions, dataset.true_rewards
    form = TrainingPlan.make(dataset, ((), ()), settings).form
    columns = (logged.observations, logged.actions.clip(-1, 1), rewards, logged.next_observations, logged.terminals)
    steps = Batch(*(torch.from_numpy(np.float32(column)) for column in columns))
    logs = Logs(steps, logged, rewards, 0, settings.discount)
    batch = logs.draw(10_000)
    same = SimpleNamespace(observations=batch.states, actions=batch.actions, next_observations=batch.next_states)
    vars(same).update(rewards=batch.rewards[:, None], terminals=batch.terminals[:, None], intervals=1, device="cpu")

    iql = IQL(form, settings, logs)
    theirs, square = reference(IQLConfig(), iql, batch), iql.unit**2
    copy_weights(iql, iql.value, [theirs.modules.value_func])
    losses, advantages = theirs.compute_critic_loss(same, theirs.compute_target(same)), iql.advantages(batch)
    # They add the two critics' losses, and we take their mean.
    show("IQL's critics", 2 * square * iql.critic_loss(batch, iql.value(batch.next_states)[0]), losses.q_loss)
    show("IQL's value", square * expectile_loss(advantages, settings.expectile), losses.v_loss)
    show("IQL's mean weight", advantage_weights(iql.unit * advantages, 3).mean(), theirs._compute_weight(same).mean())

    td3 = TD3BC(form, settings, logs)
    theirs = reference(TD3PlusBCConfig(), td3, batch)
    # Their actor squashes its output where ours clips, so both get our actions.
    actions, next_actions = (td3.actor(states).clamp(-1, 1) for states in (batch.states, batch.next_states))
    theirs.modules.targ_policy.forward = lambda _: SimpleNamespace(mu=next_actions, squashed_mu=next_actions)
    torch.manual_seed(0)
    ours = 2 * square * td3.critic_loss(batch, td3.next_values(batch))
    torch.manual_seed(0)
    show("TD3+BC's critics", ours, theirs.compute_critic_loss(same, theirs.compute_target(same)).critic_loss)
    losses = theirs.compute_actor_loss(same, SimpleNamespace(squashed_mu=actions))
    show("TD3+BC's actor", td3.actor_loss(batch), losses.actor_loss)
