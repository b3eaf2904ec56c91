"""Stage two of PDE: PPO on a fixed pool of prompts, which transfers the skill to the original prompt.

The user's torch module is first adapted, so that batches go in and log-probabilities, entropies and values come out.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from safetensors.torch import save
from torch import Tensor

from reflectrl.base.errors import InputError, RunError
from reflectrl.base.files import write_atomically
from reflectrl.pde.formulas import (
    adaptive_alpha,
    clipped_loss,
    draw_prompt,
    generalised_advantages,
    mixed_log_prob,
    standardised,
    update_average,
)
from reflectrl.pde.settings import ExploreSettings
from reflectrl.pde.task import Decision, EnvironmentPool, Episode, episode_seed, user_code
from reflectrl.runs.checkpoints import load_state, save_state
from reflectrl.runs.run import Run, derive_seed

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


POLICY = "policy.safetensors"
GAE_DECAY = 0.95
VALUE_WEIGHT = 0.5
MAX_GRADIENT_NORM = 0.5


class Transfer:
    """Trains a policy by PPO on the original prompt mixed with the pool's. With an empty pool this is plain PPO."""

    def __init__(
        self,
        actor: TorchActor,
        environments: EnvironmentPool,
        original: str,
        pool: Sequence[str],
        settings: ExploreSettings,
        run: Run,
    ) -> None:
        self.actor, self.environments, self.original, self.pool = actor, environments, original, pool
        self.settings, self.run = settings, run
        self.weights = {name: weight for name, weight in actor.module.named_parameters() if weight.requires_grad}
        self.optimiser = torch.optim.Adam(self.weights.values(), settings.learning_rate, eps=1e-5)
        self._in_memory: str | None = None  # the checkpoint that the weights in memory equal

    def train(self, state: dict[str, Any], evaluate: Callable[[], float]) -> dict[str, Any]:
        """Train from `state` (episodes, steps, heldout) until the budget is spent, and return the last state."""
        settings, run = self.settings, self.run
        state = state | {"average": 0.0, "checkpoint": None}
        while state["episodes"] < settings.episodes and not run.out_of_time(settings.max_seconds):
            previous = state["checkpoint"]
            state = run.recall(
                "transfer", [self.pool, state["episodes"]], partial(self._train_to_checkpoint, state, evaluate)
            )
            if previous:
                (run.folder / previous).unlink(missing_ok=True)
            alpha = state["updates"][-1]["alpha"]
            run.progress("training", state["episodes"], settings.episodes, heldout=state["heldout"], alpha=alpha)
        self._restore(state["checkpoint"])
        write_atomically(run.folder / POLICY, save(dict(plain_tensors(self.actor.module))))
        return state

    def _train_to_checkpoint(self, state: dict[str, Any], evaluate: Callable[[], float]) -> dict[str, Any]:
        """Make a few updates, save a checkpoint, and return the new state. Its held-out score decides nothing."""
        settings = self.settings
        self._restore(state["checkpoint"])
        played, steps, average, updates = state["episodes"], state["steps"], state["average"], []
        for _ in range(settings.eval_every):
            numbers = range(played, min(played + settings.batch_episodes, settings.episodes))
            if not numbers:
                break
            rng = np.random.default_rng(derive_seed(settings.seed, "update", played))
            alpha = adaptive_alpha(average) if self.pool else 1.0
            batch = [
                Episode(episode_seed(settings.seed, "train", n), draw_prompt(self.original, self.pool, alpha, rng))
                for n in numbers
            ]
            self.environments.play(self.actor, batch, keep=True)
            under_original = [episode.success for episode in batch if episode.prompt == self.original]
            under_pool = [episode.success for episode in batch if episode.prompt != self.original]
            average = update_average(average, under_original)
            with user_code(RunError):
                figures = self._update(batch, rng)
            played, steps = played + len(batch), steps + sum(len(episode.rewards) for episode in batch)
            rates = {"original_success": _rate(under_original), "pool_success": _rate(under_pool)}
            updates.append({"episodes": played, "alpha": alpha, **rates, **figures})
            self.run.progress("training", played, settings.episodes, heldout=state["heldout"], alpha=alpha)
        self._in_memory = checkpoint = f"checkpoints/{played:09}.safetensors"
        save_state(self.run.folder / checkpoint, {"weights": self.weights, "optimiser": self.optimiser.state_dict()})
        totals = {"episodes": played, "steps": steps, "average": average}
        return totals | {"heldout": evaluate(), "checkpoint": checkpoint, "updates": updates}

    def _update(self, batch: Sequence[Episode], rng: np.random.Generator) -> dict[str, float]:
        """Run PPO's epochs over one batch, with the mixed log-probability in the ratio."""
        settings, device = self.settings, self.actor.device
        observations = [observation for episode in batch for observation in episode.observations]
        prompts = [episode.prompt for episode in batch for _ in episode.rewards]
        decisions = [decision for episode in batch for decision in episode.decisions]
        samples = torch.stack([decision.sample for decision in decisions]).to(device)
        old_log_probs = torch.tensor([decision.log_prob for decision in decisions], device=device)
        advantages = torch.tensor(np.concatenate([self._advantages(each) for each in batch])).float().to(device)
        returns = advantages + torch.tensor([decision.value for decision in decisions], device=device)
        advantages = standardised(advantages)

        measured = []
        for _ in range(settings.epochs):
            for rows in np.array_split(rng.permutation(len(prompts)), -(-len(prompts) // settings.minibatch)):
                seen, spoken = stack([observations[row] for row in rows], device), [prompts[row] for row in rows]
                log_probs, entropies, values = self.actor.score(seen, spoken, samples[rows])
                if settings.original_weight and set(spoken) != {self.original}:
                    under_original = self.actor.score(seen, [self.original] * len(rows), samples[rows]).log_probs
                    log_probs = mixed_log_prob(log_probs, under_original, settings.original_weight)
                ratio = (log_probs - old_log_probs[rows]).exp()
                loss = clipped_loss(ratio, advantages[rows]) - settings.entropy_bonus * entropies.mean()
                if values is not None:
                    loss = loss + VALUE_WEIGHT * (values - returns[rows]).square().mean()
                self.optimiser.zero_grad()
                loss.backward()
                if not torch.nn.utils.clip_grad_norm_(self.weights.values(), MAX_GRADIENT_NORM).isfinite():
                    raise RunError(
                        "The gradient is not finite. Check the policy, or start with a lower --learning-rate."
                    )
                self.optimiser.step()
                measured.append((ratio.mean().item(), entropies.mean().item()))
        return dict(zip(("ratio", "entropy"), np.mean(measured, axis=0).tolist(), strict=True))

    def _advantages(self, episode: Episode) -> np.ndarray:
        values = [decision.value for decision in episode.decisions]
        # A policy without a critic has no value estimates, so its advantages use whole returns.
        return generalised_advantages(episode.rewards, values, self.settings.discount, GAE_DECAY if any(values) else 1)

    def _restore(self, checkpoint: str | None) -> None:
        """Load a checkpoint, unless the weights already equal it."""
        if checkpoint and checkpoint != self._in_memory:
            stored = load_state(self.run.folder / checkpoint)
            self.actor.module.load_state_dict(stored["weights"], strict=False)
            self.optimiser.load_state_dict(stored["optimiser"])
            self._in_memory = checkpoint


def _rate(successes: Sequence[bool]) -> float | None:
    return sum(successes) / len(successes) if successes else None
