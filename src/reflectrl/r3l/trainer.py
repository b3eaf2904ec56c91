"""The work of every training process: playing its share of the problems, building samples and learning from them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from reflectrl.models.adviser import Adviser
from reflectrl.models.prompts import Prompts
from reflectrl.pde.discovery import Outcome, Trial, discover
from reflectrl.pde.formulas import adaptive_alpha, draw_prompt, update_average
from reflectrl.pde.supervisor import ModelSupervisor
from reflectrl.r3l import groups
from reflectrl.r3l.episodes import Episode, Player
from reflectrl.r3l.learner import Learner
from reflectrl.r3l.reflection import Reflector
from reflectrl.r3l.settings import TrainSettings
from reflectrl.r3l.tasks.protocol import CheckedTask
from reflectrl.r3l.team import ProcessGroup
from reflectrl.r3l.weights import Weights
from reflectrl.runs.checkpoints import load_state, save_state
from reflectrl.runs.run import Run

T = TypeVar("T")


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
        settings, share = self.settings, self.team.share(self.settings.problems)
        alpha = adaptive_alpha(self._unhinted_success) if self._hints else None
        bases = self._play_bases(number) if played is None else [[Episode(**e) for e in played[n]] for n in share]
        batch = [[groups.Attempt(episode) for episode in group] for group in bases]
        attempts = [attempt for group in batch for attempt in group]
        if settings.reflects:
            reports = written and [report for slot in share for report in written[slot]]
            groups.reflect_and_retry(attempts, self.player, self.reflector, reports)
        samples = [sample for group in batch for sample in groups.samples_of(group, self.player)]
        if settings.method == "r3l" and settings.auxiliary:
            samples += groups.auxiliary_samples(attempts, self.player)
        learnt = self.learner.learn(samples)

        counts: Counter[str] = Counter()
        for part in self.team.gather(groups.tally(batch, self.weights.agent.stop_ids)):
            counts.update(part)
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
        parts = self.team.gather([[asdict(episode) for episode in group] for group in self._play_bases(number)])
        return [parts[slot % self.team.size][slot // self.team.size] for slot in range(self.settings.problems)]

    def evaluate(self) -> dict[str, Any]:
        """Score one try at each held-out problem, with no reflection, retry or hint, and always the same draws."""
        count = min(self.settings.heldout_problems, self.task.heldout_size)
        episodes = [Episode(n, f"{self.settings.seed} heldout {n}", heldout=True) for n in self.team.share(count)]
        self.player.play(episodes, self.settings.eval_temperature)
        own = [sum(getattr(episode, name) for episode in episodes) for name in ("solved", "reward", "too_long")]
        solved, reward, too_long = map(sum, zip(*self.team.gather(own), strict=True))
        return {"problems": count, "solved": solved, "reward": reward / count, "too_long": too_long}

    def use_hints(self, hints: Sequence[str]) -> None:
        self._hints = hints

    def load(self, path: str) -> None:
        state = load_state(Path(path))
        self.learner.restore(state["learner"])
        self._unhinted_success = state["unhinted_success"]

    def stop(self) -> None:
        self.team.close()

    def save(self, path: Path) -> None:
        """Save the weights and the optimiser. Only the first process calls this, since all hold the same state."""
        save_state(path, {"learner": self.learner.state(), "unhinted_success": self._unhinted_success})

    def _play_bases(self, number: int) -> list[list[Episode]]:
        settings, alpha = self.settings, adaptive_alpha(self._unhinted_success)
        bases = []
        for slot in self.team.share(settings.problems):
            problem = nth_problem(number * settings.problems + slot, self.task.train_size, settings.seed)
            rng = np.random.default_rng([settings.seed, number, slot, 1])
            seeds = (f"{settings.seed} {number} {slot} {n}" for n in range(groups.base_episodes(settings)))
            bases.append([Episode(problem, seed, note=draw_prompt("", self._hints, alpha, rng)) for seed in seeds])
        self.player.play([episode for group in bases for episode in group], settings.temperature)
        return bases


TRACES = 6
TRACE_CHARACTERS = 300  # the most characters of each observation and reply in a trace


def discover_hints(trainer: Trainer, adviser: Adviser, run: Run) -> list[Trial]:
    """Run PDE's discovery (Jiang et al., arXiv 2607.08837) with hints as its prompts, and return the trials.

    The paper does not give its language-model variant, so this is our reconstruction. One pool of hints serves the
    task, and every hint is tried on the same training problems. The supervisor reads episodes, never a reference
    answer.
    """
    settings, task = trainer.settings, trainer.task
    problems = [nth_problem(position, task.train_size, settings.seed) for position in range(settings.rollouts)]

    def roll_out(hint: str, trial: int) -> Outcome:
        episodes = [
            Episode(problem, f"{settings.seed} hint {trial} {n}", note=hint) for n, problem in enumerate(problems)
        ]
        trainer.player.play(episodes, settings.temperature)
        failures_first = sorted(episodes, key=lambda episode: episode.solved)[:TRACES]
        return Outcome(
            successes=sum(episode.solved for episode in episodes),
            episodes=len(episodes),
            steps=sum(episode.generated_tokens for episode in episodes),
            traces=[episode.transcript(TRACE_CHARACTERS) for episode in failures_first],
        )

    supervisor = ModelSupervisor(adviser, trainer.prompts, task.rules, run.folder)
    return discover("", roll_out, supervisor, run, rounds=settings.rounds, proposals=settings.proposals)
