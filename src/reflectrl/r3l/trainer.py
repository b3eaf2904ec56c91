"""Does the work of every training process: it plays its share of the problems, builds samples and learns from them.

An update of the weights does not depend on how its batch is split over passes and processes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from reflectrl.base.errors import InputError
from reflectrl.models.adviser import Adviser
from reflectrl.models.prompts import Prompts
from reflectrl.pde.discovery import ModelSupervisor, Outcome, Trial, discover
from reflectrl.pde.formulas import adaptive_alpha, draw_prompt, mixed_log_prob, update_average
from reflectrl.r3l import formulas, groups
from reflectrl.r3l.agent import DIVERGED, Turn, pack
from reflectrl.r3l.episodes import Episode, Player
from reflectrl.r3l.groups import Reflector, Sample
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.tasks.protocol import CheckedTask
from reflectrl.r3l.team import ProcessGroup, shard_like, unsharded
from reflectrl.r3l.weights import Weights
from reflectrl.runs.checkpoints import load_state, save_state
from reflectrl.runs.run import Run

MAX_GRADIENT_NORM = 1.0
WEIGHT_DECAY = 0.01
FILLER = Sample([Turn((0,), (0,))], 0.0)  # the content of a pass that counts for nothing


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
        settings, team = self._settings, self._team
        own_tokens = sum(len(turn.reply) for sample in samples for turn in sample.turns)
        # Without a KL penalty, a sample of no advantage counts in the mean and adds nothing to it.
        passes = list(split([sample for sample in samples if sample.advantage or settings.kl], settings.batch_tokens))
        counts, token_counts, pass_counts = zip(*team.gather([len(samples), own_tokens, len(passes)]), strict=True)
        # Each pass gathers weights from all processes, so one that has fewer passes than another makes up the number.
        fillers = [Pass([FILLER]) for _ in range(max(pass_counts) - len(passes))]
        for _ in range(settings.updates):
            for weight in self._trained:
                weight.grad = torch.zeros_like(weight)
            own_loss = torch.zeros((), device=team.device)
            for each in passes:
                part = self.loss(each, sum(counts), sum(token_counts))
                (part * team.size).backward()  # FSDP takes the mean over processes, and we want the sum
                own_loss += part.detach()
            for each in fillers:
                (self.loss(each, 1, 1) * 0).backward()
            loss = sum(team.gather(own_loss.item()))
            norm = torch.nn.utils.clip_grad_norm_(self._trained, MAX_GRADIENT_NORM).item()
            if not math.isfinite(loss + norm):
                raise InputError(DIVERGED)
            self._optimiser.step()
        self._optimiser.zero_grad()
        return {"loss": loss, "gradient_norm": norm}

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
            trained = log_probs
            if sample.unhinted:
                trained = mixed_log_prob(log_probs, next(under_original), settings.original_weight)
            losses = self._policy_loss(trained, each.sampled[number], sample)
            if settings.kl:
                estimate = formulas.kl_k2 if settings.method == "r3l" else formulas.kl_k3
                losses = losses + settings.kl * estimate(log_probs, each.initial[number])
            parts.append(losses.sum() * formulas.token_weight(len(losses), count, tokens, by_episode))
        return torch.stack(parts).sum()

    def _policy_loss(self, log_probs: torch.Tensor, sampled: torch.Tensor, sample: Sample) -> torch.Tensor:
        advantage = sample.advantage
        match self._settings.method:
            case "r3l":
                return formulas.likelihood_loss(log_probs, advantage, tau=float(self._settings.rule == "code"))
            case "raft":
                return formulas.likelihood_loss(log_probs, advantage)
            case "gspo":
                return formulas.sequence_clipped_loss(log_probs - sampled, advantage)
            case "dapo":
                return formulas.clipped_loss(log_probs - sampled, advantage, above=0.28)
            case "critique-grpo" if sample.shaped:
                return formulas.shaped_loss(log_probs, advantage)
        return formulas.clipped_loss(log_probs - sampled, advantage)

    def state(self) -> dict[str, Any]:
        """Return the whole weights and optimiser state in the first process, so that any number can resume."""
        optimiser = self._optimiser.state_dict()
        optimiser["state"] = {number: self._team.collect(each) for number, each in optimiser["state"].items()}
        return {"weights": self._team.collect(self._weights.trained), "optimiser": optimiser}

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self._weights.trained.items():
            weight.copy_(shard_like(weight, state["weights"][name]))
        for number, each in state["optimiser"]["state"].items():
            each.update({key: shard_like(self._trained[number], each[key]) for key in ("exp_avg", "exp_avg_sq")})
        self._optimiser.load_state_dict(state["optimiser"])


T = TypeVar("T")
MAX_DRAWS = 10  # the most problems that DAPO tries for one place in the batch, as in its authors' recipe
TRACES = 6
TRACE_CHARACTERS = 300  # the most characters of each observation and reply in a trace


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def nth_problem(position: int, size: int, seed: int) -> int:
    """Return the problem at this position of training, which reshuffles the problems in every epoch."""
    epoch, place = divmod(position, size)
    return int(_shuffled(size, seed, epoch)[place])


class Trainer:
    """Runs training steps and held-out scores in one process.

    Every random draw is seeded by its step, problem and episode, so no random state is kept or saved.
    """

    def __init__(self, task: CheckedTask, weights: Weights, settings: TrainSettings, team: ProcessGroup) -> None:
        self.task, self.weights, self.settings, self.team = task, weights, settings, team
        self.prompts = Prompts("reflectrl.r3l", settings.prompts)
        self.player = Player(weights.agent, task, settings)
        self.reflector = Reflector(weights.agent, task.rules, self.prompts, settings)
        self.learner = Learner(weights, settings, team)
        self.advantage = None if settings.advantage is None else groups.load_advantage(settings.advantage)
        self._hints: Sequence[str] = ()
        self._unhinted_success = 0.0  # PDE's running average of success without a hint

    def together(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call one of the methods below in every process. Only the first process calls this."""
        self.team.gather([method.__name__, arguments])
        return method(*arguments)

    def follow(self) -> None:
        """Run the methods that the first process names, until it calls `stop`. Every other process does only this."""
        name = ""
        while name != self.stop.__name__:
            name, arguments = self.team.gather(None)[0]
            getattr(self, name)(*arguments)

    def step(self, number: int, played: Any = None, written: Any = None) -> dict[str, Any]:
        """Train on one batch, and return its figures.

        With another model as reflector, the base episodes have been `played` before, and its reports `written`.
        """
        settings = self.settings
        alpha = adaptive_alpha(self._unhinted_success) if self._hints else None
        with unsharded(self.weights.agent.model):
            batch = self._with_retries(self._play_bases(number) if played is None else self._own(played), written)
        attempts = [attempt for group in batch for attempt in group]
        kept = [group for group in batch if not self._is_dropped([attempt.base for attempt in group])]
        samples = [sample for group in kept for sample in groups.samples_of(group, self.player, self.advantage)]
        if settings.method == "r3l" and settings.auxiliary:
            samples += groups.auxiliary_samples(attempts, self.player)
        learnt = self.learner.learn(samples)

        counts = self._total(groups.tally(batch, self.weights.agent.stop_ids))
        successes = [n < counts["solved"] for n in range(counts["first_tries"])]
        self._unhinted_success = update_average(self._unhinted_success, successes)
        reward = sum(self.team.gather(sum(attempt.base.reward for attempt in attempts)))
        return {
            "step": number + 1,
            "counts": {name: int(count) for name, count in counts.items()},
            "reward": reward / (counts["first_tries"] + counts["hinted"]),
            "alpha": alpha,
            "example": groups.example(attempts),
            **learnt,
        }

    def attempt(self, number: int) -> list[list[dict[str, Any]]]:
        """Play and return a step's base episodes, problem by problem, for another model to reflect on."""
        with unsharded(self.weights.agent.model):
            bases = self._play_bases(number)
        return self._in_order([[asdict(episode) for episode in group] for group in bases])

    def probe(self, played: Any = None, written: Any = None) -> dict[str, int]:
        """Count how often guided and unguided retries win, without training. The arguments are those of `step`."""
        count = self.settings.probe_episodes
        with unsharded(self.weights.agent.model):
            bases = [self._try_problems(count, "probe")] if played is None else self._own(played)
            attempts = [attempt for group in self._with_retries(bases, written) for attempt in group]
            counts = groups.probe(attempts, self.player)
        return dict(self._total(counts))

    def try_hint(self, hint: str, trial: int) -> list[dict[str, Any]]:
        """Play and return the episodes with which PDE's discovery tests a hint."""
        with unsharded(self.weights.agent.model):
            episodes = self._try_problems(self.settings.rollouts, f"hint {trial}", hint)
        return self._in_order([asdict(episode) for episode in episodes])

    def evaluate(self) -> dict[str, Any]:
        """Score one try at each held-out problem, with no reflection, retry or hint, and always the same draws."""
        settings = self.settings
        sets = {name: numbers[: settings.heldout_problems] for name, numbers in self.task.heldout_sets.items()}
        numbers = [number for each in sets.values() for number in each][self.team.rank :: self.team.size]
        episodes = [Episode(number, f"{settings.seed} heldout {number}", heldout=True) for number in numbers]
        with unsharded(self.weights.agent.model):
            self.player.play(episodes, settings.eval_temperature)

        def score(chosen: Sequence[Episode]) -> dict[str, Any]:
            own = {name: sum(getattr(each, name) for each in chosen) for name in ("solved", "reward", "too_long")}
            total = self._total({"problems": len(chosen), **own})
            return {**total, "reward": total["reward"] / total["problems"]}

        by_set = {name: score([e for e in episodes if e.problem in each]) for name, each in sets.items() if name}
        return score(episodes) | ({"sets": by_set} if by_set else {})

    def use_hints(self, hints: Sequence[str]) -> None:
        self._hints = hints

    def load(self, path: str) -> None:
        state = load_state(Path(path))
        self.learner.restore(state["learner"])
        self._unhinted_success = state["unhinted_success"]

    def stop(self) -> None:
        self.team.close()

    def save(self, path: str) -> None:
        """Save the weights and the optimiser."""
        state = {"learner": self.learner.state(), "unhinted_success": self._unhinted_success}
        if self.team.rank == 0:
            save_state(Path(path), state)

    def export(self, folder: str) -> None:
        self.weights.export(Path(folder))

    def _play_bases(self, number: int) -> list[list[Episode]]:
        """Play a group of first tries for each of this process's places in the batch, and again if it is dropped."""
        played: list[list[Episode]] = []
        slots: Sequence[int] = self.team.share(self.settings.problems)
        for draw in range(MAX_DRAWS):
            bases = {slot: self._new_group(number, slot, draw) for slot in slots}
            self.player.play([episode for group in bases.values() for episode in group], self.settings.temperature)
            played += bases.values()
            slots = [slot for slot, group in bases.items() if self._is_dropped(group)]
        return played

    def _new_group(self, number: int, slot: int, draw: int) -> list[Episode]:
        settings, size, alpha = self.settings, self.task.train_size, adaptive_alpha(self._unhinted_success)
        rng = np.random.default_rng([settings.seed, number, slot, 1 + draw])
        problem = (
            int(rng.integers(size)) if draw else nth_problem(number * settings.problems + slot, size, settings.seed)
        )
        seeds = (
            f"{settings.seed} {number} {slot} {draw * settings.first_tries + n}" for n in range(settings.first_tries)
        )
        return [Episode(problem, seed, note=draw_prompt("", self._hints, alpha, rng)) for seed in seeds]

    def _is_dropped(self, group: Sequence[Episode]) -> bool:
        """Return whether DAPO's dynamic sampling leaves this group out of training."""
        return self.settings.method == "dapo" and formulas.is_flat([episode.reward for episode in group])

    def _try_problems(self, count: int, purpose: str, note: str = "") -> list[Episode]:
        """Play this process's share of the first `count` training problems, once each."""
        seed, size = self.settings.seed, self.task.train_size
        share = self.team.share(count)
        episodes = [Episode(nth_problem(n, size, seed), f"{seed} {purpose} {n}", note=note) for n in share]
        self.player.play(episodes, self.settings.temperature)
        return episodes

    def _with_retries(self, bases: list[list[Episode]], written: Any) -> list[list[groups.Attempt]]:
        """Return the groups with their reflections and retries, if the method has any."""
        batch = [[groups.Attempt(episode) for episode in group] for group in bases]
        if self.settings.reflects:
            reports = written and [report for slot in self.team.share(len(written)) for report in written[slot]]
            groups.reflect_and_retry([each for group in batch for each in group], self.player, self.reflector, reports)
        return batch

    def _own(self, played: Any) -> list[list[Episode]]:
        """Return this process's share of the groups that `attempt` gave."""
        return [[Episode(**episode) for episode in played[slot]] for slot in self.team.share(len(played))]

    def _in_order(self, own: list[T]) -> list[T]:
        """Join every process's share of a list."""
        parts, size = self.team.gather(own), self.team.size
        return [parts[n % size][n // size] for n in range(sum(map(len, parts)))]

    def _total(self, own: dict[str, Any]) -> Counter[str]:
        """Return the sum of every process's counts."""
        total: Counter[str] = Counter()
        for part in self.team.gather(own):
            total.update(part)
        return total


def discover_hints(trainer: Trainer, adviser: Adviser, run: Run) -> list[Trial]:
    """Run PDE's discovery (Jiang et al., arXiv 2607.08837) with hints as its prompts, and return the trials.

    The paper does not give its language-model variant, so this is our reconstruction. One pool of hints serves the
    task, and every hint is tried on the same training problems. The supervisor reads episodes, never a reference
    answer.
    """
    settings, task = trainer.settings, trainer.task

    def roll_out(hint: str, trial: int) -> Outcome:
        episodes = [Episode(**episode) for episode in trainer.together(trainer.try_hint, hint, trial)]
        failures_first = sorted(episodes, key=lambda episode: episode.solved)[:TRACES]
        return Outcome(
            successes=sum(episode.solved for episode in episodes),
            episodes=len(episodes),
            steps=sum(episode.generated_tokens for episode in episodes),
            traces=[episode.transcript(TRACE_CHARACTERS) for episode in failures_first],
        )

    supervisor = ModelSupervisor(adviser, trainer.prompts, task.rules, run.folder, feedback=settings.feedback)
    return discover("", roll_out, supervisor, run, rounds=settings.rounds, proposals=settings.proposals)
