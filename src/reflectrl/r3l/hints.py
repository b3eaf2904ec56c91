"""PDE's discovery for a language model (Jiang et al., arXiv 2607.08837): a prompt is the problem plus a hint.

The paper does not give its language-model variant, so this is our reconstruction. One pool of hints serves the task.
"""

from reflectrl.models.adviser import Adviser
from reflectrl.pde.discovery import Outcome, Trial, discover
from reflectrl.pde.supervisor import ModelSupervisor
from reflectrl.r3l.episodes import Episode
from reflectrl.r3l.trainer import Trainer, nth_problem
from reflectrl.runs.run import Run

TRACES = 6
TRACE_CHARACTERS = 300  # of each observation and reply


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
