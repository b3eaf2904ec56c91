"""Adapting a user's torch module for PPO: batches go in, and log-probabilities, entropies and values come out."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from reflectrl.base.errors import InputError, RunError
from reflectrl.pde.episodes import Decision

SIGNATURE = "`forward(observations, prompts)` must return a distribution over actions, or a distribution and values"


class Scores(NamedTuple):
    """The policy's outputs for a batch of actions already taken. `values` is None without a critic."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor | None


def stack(observations: Sequence[Any], device: torch.device, name: str = "observation") -> Any:
    """Stack observations into a batch of the same structure: arrays become tensors, and texts a list."""
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: stack([each[key] for each in observations], device, f"{name}['{key}']") for key in first}
    if isinstance(first, tuple):
        return tuple(stack(part, device, f"{name}[{i}]") for i, part in enumerate(zip(*observations, strict=True)))
    if isinstance(first, str):
        return list(observations)
    batch = torch.stack(list(observations)) if isinstance(first, Tensor) else torch.from_numpy(np.array(observations))
    if batch.is_floating_point() and not batch.isfinite().all():
        raise RunError(f"The {name} holds NaN or infinity. Fix the environment.")
    return batch.to(device, torch.float32 if batch.dtype == torch.float64 else None)


def plain_tensors(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a contiguous copy of each tensor, since safetensors refuses views, such as an LSTM's weights on a GPU."""
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            yield name, value.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def weights_hash(module: torch.nn.Module) -> str:
    """Return a short hash of the module's weights, which ties a pool to the policy that it was found for."""
    digest = hashlib.blake2b(digest_size=8)
    for _, tensor in plain_tensors(module):
        digest.update(tensor.view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


class TorchActor:
    """An `Actor` that samples from the distribution that a torch module returns."""

    def __init__(self, module: torch.nn.Module, action_space: Any, device: torch.device) -> None:
        # Always in eval mode: dropout would make an action's probability differ between playing and training.
        self.module = module.to(device).eval()
        self.action_space, self.device = action_space, device

    def begin_episode(self) -> None:
        """Do nothing: a policy that needs history takes it from its observations."""

    @torch.no_grad()
    def decide(self, observations: Sequence[Any], prompts: Sequence[str]) -> list[Decision]:
        distribution, values = self._forward(stack(observations, self.device), prompts)
        samples = distribution.sample()
        if samples.shape[:1] != (len(prompts),):
            raise InputError(f"The policy drew actions of shape {tuple(samples.shape)}. Give one row per observation.")
        log_probs = _per_row(distribution.log_prob(samples)).tolist()
        samples = samples.cpu()
        actions = self._for_environment((samples.float() if samples.is_floating_point() else samples).numpy())
        estimates = [0.0] * len(prompts) if values is None else values.tolist()
        return list(map(Decision, actions, samples, log_probs, estimates))

    def score(self, batch: Any, prompts: Sequence[str], samples: Tensor) -> Scores:
        """Evaluate actions already taken, with gradients."""
        distribution, values = self._forward(batch, prompts)
        log_probs = _per_row(distribution.log_prob(samples))
        try:
            entropies = _per_row(distribution.entropy())
        except (NotImplementedError, AttributeError):
            entropies = -log_probs
        return Scores(log_probs, entropies, values)

    def check_trainable(self, observation: Any, prompt: str) -> None:
        """Raise InputError unless gradients flow. Two rows are used, as one can hide a wrong shape."""
        observations, prompts = [observation] * 2, [prompt] * 2
        samples = torch.stack([decision.sample for decision in self.decide(observations, prompts)])
        scores = self.score(stack(observations, self.device), prompts, samples.to(self.device))
        if not scores.log_probs.requires_grad:
            raise InputError("The policy's log-probabilities have no gradient. Unfreeze the weights to be trained.")
        total = torch.cat([part for part in scores if part is not None]).sum()
        if not total.isfinite():
            raise InputError("The policy's log-probabilities, entropy or values are not finite. Fix its `forward`.")
        total.backward()
        self.module.zero_grad()

    def _forward(self, batch: Any, prompts: Sequence[str]) -> tuple[Any, Tensor | None]:
        output = self.module(batch, list(prompts))
        distribution, values = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
        if not (hasattr(distribution, "sample") and hasattr(distribution, "log_prob")):
            raise InputError(f"The policy returned a {type(distribution).__name__}, but {SIGNATURE}.")
        if values is not None and not (isinstance(values, Tensor) and values.numel() == len(prompts)):
            raise InputError("The policy's values do not fit its batch. Return a tensor of one value per observation.")
        return distribution, None if values is None else values.reshape(len(prompts)).float()

    def _for_environment(self, samples: np.ndarray) -> Any:
        space = self.action_space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return samples + space.start
        if isinstance(space, spaces.Box):
            return np.clip(samples.reshape(-1, *space.shape), space.low, space.high).astype(space.dtype)
        return samples


def _per_row(values: Tensor) -> Tensor:
    """Sum over an action's dimensions, so that a plain `Normal` works like an `Independent` one."""
    return values.float().reshape(len(values), -1).sum(1)
