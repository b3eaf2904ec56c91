"""PROF's loop: describe the task, write reward programs, rank them, and refine the best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectrl.base.csv_tables import distinct_names
from reflectrl.base.errors import InputError, RunError
from reflectrl.models.adviser import Adviser, Budget
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.prof.data.transitions import Transitions
from reflectrl.prof.programs.functions import BUILTINS, MODULES, Rejection
from reflectrl.prof.programs.grammar import Grammar, Variable, identifiers, sentence_of
from reflectrl.prof.programs.subset import extract_program
from reflectrl.prof.ranking import Candidate, Ranking
from reflectrl.prof.settings import RewardSettings
from reflectrl.runs.run import Run, derive_seed

# What the model is told of the task. It is made from transitions alone, so it can hold no true reward.

MAX_LABEL_CHARACTERS = 80


@dataclass(frozen=True)
class Briefing:
    description: str
    variables: Sequence[Variable]
    labels: Sequence[str]  # each variable's name, or the user's own where that name does not tell it
    observation_size: int
    action_size: int
    discrete: bool
    expert_steps: int
    data_steps: int
    terminal_share: float  # of the data's episodes
    ends_in_success: bool
    first_release: bool  # a run that it began goes on with its prompts
    revision: int  # and so does a run of an earlier revision

    @property
    def labelled(self) -> list[tuple[Variable, str]]:
        return list(zip(self.variables, self.labels, strict=True))

    @property
    def glossed_names(self) -> list[str]:
        """For a model that must write the variables' own names."""
        return [x.name if label == x.name else f"{x.name} ({label})" for x, label in self.labelled]


def brief(
    description: str,
    data: Transitions,
    experts: Transitions,
    names: tuple[Sequence[str], Sequence[str]],
    ends_in_success: bool,
    first_release: bool,
    revision: int,
) -> Briefing:
    """`names` are those of the observation's entries and of the action's; either may be empty."""
    sizes = {"obs": data.observations.shape[1], "action": data.actions.shape[1]}
    places = [(group, index) for group, size in sizes.items() for index in range(size)]
    given = [name for own, size in zip(names, sizes.values(), strict=True) for name in own or [""] * size]
    chosen = identifiers(given, [f"{group}_{index}" for group, index in places])
    columns = [*data.next_observations.T, *data.actions.T]
    typical = np.median(np.hstack([experts.next_observations, experts.actions]), axis=0)
    variables = [
        Variable(name, *place, float(column.min()), float(column.max()), float(median))
        for name, place, column, median in zip(chosen, places, columns, typical, strict=True)
    ]
    labels = [
        name if first_release or not own or name == plain else " ".join(own.split())[:MAX_LABEL_CHARACTERS]
        for name, own, plain in zip(chosen, given, distinct_names(given), strict=True)
    ]
    return Briefing(
        description,
        variables,
        labels,
        observation_size=sizes["obs"],
        action_size=sizes["action"],
        discrete=data.action_choices() is not None,
        expert_steps=round(experts.lengths.mean()),
        data_steps=round(data.lengths.mean()),
        terminal_share=float(data.terminals.sum() / data.episode_count),
        ends_in_success=ends_in_success,
        first_release=first_release,
        revision=revision,
    )


# PROF's loop: write reward programs, rank them, and refine the best by textual gradients.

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
