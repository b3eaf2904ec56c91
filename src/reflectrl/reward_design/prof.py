"""PROF's loop: write reward programs, rank them, and refine the best by textual gradients."""

from contextlib import suppress
from typing import Any

import numpy as np

from reflectrl.errors import InputError, RunError
from reflectrl.models.adviser import Adviser
from reflectrl.models.budget import Budget
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.reward_design.briefing import Briefing
from reflectrl.reward_design.programs.functions import BUILTINS, MODULES, Rejection
from reflectrl.reward_design.programs.grammar import Grammar, sentence_of
from reflectrl.reward_design.programs.subset import extract_program
from reflectrl.reward_design.ranking import Candidate, Ranking
from reflectrl.reward_design.settings import RewardSettings
from reflectrl.runs.run import Run, derive_seed

TEMPERATURE = 0.7
# The lengths of an answer, for a server's model and for the embedded one.
PROGRAM_TOKENS = (2000, 200)
PROSE_TOKENS = (600, 40)
MAX_PROSE_CHARACTERS = 4000


def design(
    author: "ModelAuthor | RandomAuthor", ranking: Ranking, budget: Budget, settings: RewardSettings, run: Run
) -> str:
    """Fill the ranking, and return why the work stopped."""

    def write_programs(round: int, parent: Candidate | None = None, gradient: str = "") -> str | None:
        for index in range(settings.candidates):
            if stop_reason := budget.exhausted(author.calls):
                return stop_reason
            author.write(round, parent, gradient)
            done, total = round * settings.candidates + index + 1, (settings.rounds + 1) * settings.candidates
            best_score = ranking.best.fitted.score if ranking.candidates else None
            run.progress("programs", done, total, best_score=best_score, rejected=len(ranking.rejections))
        return None

    stop_reason = write_programs(0)
    while not ranking.candidates:
        _give_up(ranking, budget, run)
        stop_reason = write_programs(0)

    for round in range(1, settings.rounds + 1):
        if stop_reason := budget.exhausted(3 * author.calls):
            break
        best, worst = ranking.best, ranking.worst
        loss, gradient = author.criticise(best, worst)
        run.record("round", round=round, best=best.number, worst=worst.number, loss=loss, gradient=gradient)
        stop_reason = write_programs(round, best, gradient)
    return stop_reason or "rounds"


def _give_up(ranking: Ranking, budget: Budget, run: Run) -> None:
    """Stop paying for programs that all fail. A resumed run passes this point, and asks again."""
    cause = f"The last fault: {ranking.rejections[-1]}." if ranking.rejections else "No reply held a program."
    if stop_reason := budget.exhausted():
        raise InputError(f"The budget ({stop_reason}) ran out before a reward was valid. {cause} Start a larger run.")
    is_new = not run.replaying
    run.record("no_candidate")
    if is_new:
        raise RunError(f"No reward program was valid. {cause} Try a stronger model, or ask this one again.")


class ModelAuthor:
    calls = 1  # for each program, at least

    def __init__(self, adviser: Adviser, prompts: Prompts, briefing: Briefing, ranking: Ranking) -> None:
        self._adviser, self._prompts, self._briefing, self._ranking = adviser, prompts, briefing, ranking
        self._grammar = Grammar(briefing.variables) if adviser.embedded else None

    def write(self, round: int, parent: Candidate | None, gradient: str) -> None:
        """Ask for one program. The reason for a rejection goes back to the model, twice at most."""
        known = [candidate.source for candidate in self._ranking.candidates]

        def enter(reply: str) -> Candidate:
            source = self._grammar.program(reply) if self._grammar else extract_program(reply, known)
            known.append(source)
            try:
                return self._ranking.add(source, round, "model", parent)
            except Rejection as rejection:
                raise BadReply(f"The program was rejected: {rejection}.") from None

        role = "update" if parent else "generate"
        messages = self._messages(role, best=parent, gradient=gradient)
        grammar, tokens = self._grammar.lark() if self._grammar else None, PROGRAM_TOKENS[self._adviser.embedded]
        self._adviser.ask(role, Request(messages, grammar=grammar, max_tokens=tokens, temperature=TEMPERATURE), enter)

    def criticise(self, best: Candidate, worst: Candidate) -> tuple[str, str]:
        """The loss says why `best` is preferred; the gradient turns that into edits."""
        loss = self._prose("loss", best=best, worst=worst)
        return loss, self._prose("gradient", best=best, loss=loss)

    def _prose(self, role: str, **values: Any) -> str:
        tokens = PROSE_TOKENS[self._adviser.embedded]
        request = Request(self._messages(role, **values), max_tokens=tokens, temperature=TEMPERATURE)
        return (self._adviser.ask(role, request, str) or "")[:MAX_PROSE_CHARACTERS]

    def _messages(self, role: str, **values: Any) -> list[dict[str, str]]:
        values |= {"task": self._briefing, "embedded": self._adviser.embedded, "sentence_of": sentence_of}
        listed = {"numpy": sorted(MODULES["numpy"]), "builtins": sorted(BUILTINS)}
        return [
            {"role": "system", "content": self._prompts.render("system", **values, **listed)},
            {"role": "user", "content": self._prompts.render(role, **values)},
        ]


class RandomAuthor:
    """Draws from the embedded model's grammar. It shows what ranking and tuning do without a model."""

    calls = 0

    def __init__(self, briefing: Briefing, ranking: Ranking, seed: int) -> None:
        self._grammar, self._ranking = Grammar(briefing.variables), ranking
        self._generator = np.random.default_rng(derive_seed(seed, "programs"))

    def write(self, round: int, parent: Candidate | None, gradient: str) -> None:
        with suppress(Rejection):
            self._ranking.add(self._grammar.program(self._grammar.draw(self._generator)), round, "random", None)

    def criticise(self, best: Candidate, worst: Candidate) -> tuple[str, str]:
        return "", ""
