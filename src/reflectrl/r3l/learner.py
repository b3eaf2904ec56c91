"""Updating the weights from a batch of samples. The result does not depend on its split over passes and processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from reflectrl.base.errors import InputError
from reflectrl.pde.formulas import mixed_log_prob
from reflectrl.r3l import formulas
from reflectrl.r3l.agent import DIVERGED, pack
from reflectrl.r3l.groups import Sample
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.team import ProcessGroup
from reflectrl.r3l.weights import Weights

MAX_GRADIENT_NORM = 1.0
WEIGHT_DECAY = 0.01


@dataclass
class Pass:
    """The samples of one forward pass, and the log-probabilities that stay fixed over a batch's updates."""

    samples: list[Sample]
    sampled: Sequence[torch.Tensor] = ()  # log-probabilities under the weights that played the episodes
    initial: Sequence[torch.Tensor] = ()  # log-probabilities under the weights that training began with


def split(samples: Sequence[Sample], batch_tokens: int) -> Iterator[Pass]:
    """Divide samples into passes of at most `batch_tokens` padded tokens.

    Neighbours stay together, since they share a prompt. A sample over the limit gets a pass of its own.
    """
    chosen: list[Sample] = []
    widths: list[int] = []
    for sample in samples:
        own = [len(tokens) for turns in (sample.turns, sample.unhinted) for tokens, _ in pack(turns)]
        if chosen and len(widths + own) * max(widths + own) > batch_tokens:
            yield Pass(chosen)
            chosen, widths = [], []
        chosen.append(sample)
        widths += own
    if chosen:
        yield Pass(chosen)


class Learner:
    """The optimiser, and the loss of each method."""

    def __init__(self, weights: Weights, settings: TrainSettings, team: ProcessGroup) -> None:
        self._weights, self._settings, self._team = weights, settings, team
        self._trained = list(weights.trained.values())
        self._optimiser = torch.optim.AdamW(
            self._trained, settings.learning_rate, weight_decay=WEIGHT_DECAY, fused=team.device.type in ("cpu", "cuda")
        )

    def learn(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Update the weights, and return the last loss and gradient norm. Every process passes its own samples."""
        settings = self._settings
        own_tokens = sum(len(turn.reply) for sample in samples for turn in sample.turns)
        count, tokens = map(sum, zip(*self._team.gather([len(samples), own_tokens]), strict=True))
        # Without a KL penalty, a sample of no advantage counts in the mean and adds nothing to it.
        passes = list(split([sample for sample in samples if sample.advantage or settings.kl], settings.batch_tokens))
        for _ in range(settings.updates):
            for weight in self._trained:
                weight.grad = torch.zeros_like(weight)
            loss = torch.zeros((), device=self._team.device)
            for each in passes:
                part = self.loss(each, count, tokens)
                part.backward()
                loss += part.detach()
            self._team.add_up([loss, *(weight.grad for weight in self._trained if weight.grad is not None)])
            norm = torch.nn.utils.clip_grad_norm_(self._trained, MAX_GRADIENT_NORM)
            if not (norm.isfinite() and loss.isfinite()):
                raise InputError(DIVERGED)
            self._optimiser.step()
        self._optimiser.zero_grad()
        return {"loss": loss.item(), "gradient_norm": norm.item()}

    def loss(self, each: Pass, count: int, tokens: int) -> torch.Tensor:
        """Return this pass's part of the loss of a batch with `count` samples and `tokens` trained tokens."""
        agent, settings = self._weights.agent, self._settings
        turns = [sample.turns for sample in each.samples]
        if settings.kl and not each.initial:
            with torch.no_grad(), self._weights.initial() as model:
                each.initial = agent.log_probs(turns, settings.temperature, model)
        unhinted = [sample.unhinted for sample in each.samples if sample.unhinted]
        scored = agent.log_probs(turns + unhinted, settings.temperature)
        current, under_original = scored[: len(turns)], iter(scored[len(turns) :])
        each.sampled = each.sampled or [log_probs.detach() for log_probs in current]
        by_episode = settings.method == "gspo" or settings.rule == "paper"
        parts = []
        for number, (sample, log_probs) in enumerate(zip(each.samples, current, strict=True)):
            trained = mixed_log_prob(log_probs, next(under_original)) if sample.unhinted else log_probs
            losses = self._policy_loss(trained, each.sampled[number], sample.advantage)
            if settings.kl:
                estimate = formulas.kl_k2 if settings.method == "r3l" else formulas.kl_k3
                losses = losses + settings.kl * estimate(log_probs, each.initial[number])
            parts.append(losses.sum() * formulas.token_weight(len(losses), count, tokens, by_episode))
        return torch.stack(parts).sum()

    def _policy_loss(self, log_probs: torch.Tensor, sampled: torch.Tensor, advantage: float) -> torch.Tensor:
        match self._settings.method:
            case "r3l":
                return formulas.likelihood_loss(log_probs, advantage, tau=float(self._settings.rule == "code"))
            case "raft":
                return formulas.likelihood_loss(log_probs, advantage)
            case "gspo":
                return formulas.sequence_clipped_loss(log_probs - sampled, advantage)
        return formulas.clipped_loss(log_probs - sampled, advantage)

    def state(self) -> dict[str, Any]:
        return {"weights": self._weights.trained, "optimiser": self._optimiser.state_dict()}

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self._weights.trained.items():
            weight.copy_(state["weights"][name])
        self._optimiser.load_state_dict(state["optimiser"])
