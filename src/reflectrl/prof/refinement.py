"""PROF's loop: write reward programs, rank them, and refine the best with a model's criticism.

Each round follows the paper's textual gradients. The "loss" is the model's account of why the best program beats the
worst, the "gradient" is its list of edits, and an "update" is a new program with those edits.

A run that an earlier revision began cannot be replayed step by step, since its prompts no longer match. It goes on in a
new stage, from the programs and replies in its journal, and no paid call is repeated. Within a stage, a run resumes
exactly.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError, RunError
from reflectrl.compiler.lowering.expressions import FUNCTIONS
from reflectrl.models.adviser import Adviser, Budget
from reflectrl.models.chat import BadReply, Request
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import strip_thoughts
from reflectrl.prof.briefing import Briefing
from reflectrl.prof.grammar import Grammar, sentence_of
from reflectrl.prof.ranking import Candidate, Ranking
from reflectrl.prof.reward_code import Rejection, extract_program
from reflectrl.prof.settings import RewardSettings
from reflectrl.programs.runtime.library import MODULES
from reflectrl.runs.run import Run, derive_seed
from reflectrl.runs.stored import Entry, StoredRun, update_record

REVISION = 4  # raise it whenever a prompt, the reading of a reply or a score changes
AFTER_DESIGN = ("judged", "training")  # the entries that can follow the choice of a reward
PROGRAM_ROLES = ("generate", "update")


@dataclass
class History:
    """What the earlier stages of a run did. It is empty for a run that is still in its first stage."""

    calls: list[dict[str, Any]] = field(default_factory=list)
    candidates: dict[int, dict[str, Any]] = field(default_factory=dict)  # the latest entry for each number
    round: int = 0  # the latest round that was begun
    parent: int | None = None  # the number of the candidate that this round refines
    gradient: str = ""  # the edits that this round applies
    written: int = 0  # programs of this round that were not rejected
    unread_reply: str | None = None  # a program that was paid for, and not yet scored
    critique: dict[str, str] = field(default_factory=dict)  # the next round's loss and gradient, if paid for
    is_finished: bool = False  # the reward was chosen, and training may have begun on its labels


def open_stage(run: Run) -> History:
    """Move the run past its earlier stages, and return what they did. A run of another revision begins a new one."""
    stored = StoredRun(run.folder)
    recorded, stages = stored.record.get("revision", 1), stored.record.get("stages", [])
    if not run.replaying:
        update_record(run.folder, revision=REVISION)
    elif recorded != REVISION:
        getLogger(__name__).warning(
            f"This run began under revision {recorded} of its method, and this is revision {REVISION}. It goes on "
            "from the programs and replies in its journal, and what it has spent still counts."
        )
        stages = [*stages, sum(1 for _ in takewhile(lambda each: each["kind"] not in AFTER_DESIGN, stored.entries()))]
        update_record(run.folder, revision=REVISION, stages=stages)
    history = _read_history(run.pass_over(stages[-1] if stages else 0))
    upcoming = run.journal.upcoming
    history.is_finished = bool(history.candidates and upcoming and upcoming["kind"] in AFTER_DESIGN)
    return history


def _read_history(entries: Iterable[Entry]) -> History:
    """Work out from journal entries how far PROF's loop came, and what it paid for."""
    history = History()
    for entry in entries:
        data = entry["data"]
        match entry["kind"]:
            case "call" if data["role"] in PROGRAM_ROLES:
                history.calls.append(data)
                history.written += not data["cut_off"]
                history.unread_reply = None if data["cut_off"] else strip_thoughts(data["text"])
            case "call":
                history.calls.append(data)
                history.critique[data["role"]] = strip_thoughts(data["text"])
                history.unread_reply = None
            case "candidate":
                if data["number"] not in history.candidates and data["author"] == "model":
                    history.written -= "rejection" in data
                    history.unread_reply = None
                history.candidates[data["number"]] = data
            case "round":
                history.round, history.parent, history.gradient = data["round"], data["best"], data["gradient"]
                history.written, history.unread_reply, history.critique = 0, None, {}
            case "no_candidate":
                history.written = 0
    return history


TEMPERATURE = 0.7
# The lengths of an answer, for a server's model and for the embedded one.
PROGRAM_TOKENS = (2000, 200)
PROSE_TOKENS = (600, 40)
MAX_PROSE_CHARACTERS = 4000
COMPILED_NUMPY = [*sorted(name for name in MODULES["numpy"] if f"numpy.{name}" in FUNCTIONS), "linalg.norm"]


def design(
    author: "ModelAuthor | RandomAuthor",
    ranking: Ranking,
    budget: Budget,
    settings: RewardSettings,
    run: Run,
    history: History,
) -> str:
    """Fill the ranking with programs, round by round from where `history` ends, and return why the work stopped."""

    def write_programs(round: int, parent: Candidate | None = None, gradient: str = "", first: int = 0) -> str | None:
        for index in range(first, settings.candidates):
            if stop_reason := budget.exhausted(author.calls):
                return stop_reason
            author.write(round, parent, gradient)
            done, total = round * settings.candidates + index + 1, (settings.rounds + 1) * settings.candidates
            best_score = ranking.best.fitted.score if ranking.candidates else None
            run.progress("programs", done, total, best_score=best_score, rejected=len(ranking.rejections))
        return None

    for call in history.calls:
        budget.charge(call)
    if history.is_finished:
        ranking.restore([*history.candidates.values()], rescore=False)
        is_whole = history.round == settings.rounds and history.written >= settings.candidates
        return (None if is_whole else budget.exhausted(3 * author.calls)) or "rounds"

    latest, parent, written = author.take_over(history)
    stop_reason = None if history.critique else write_programs(latest, parent, history.gradient, written)
    while not ranking.candidates:
        _stop_without_candidate(ranking, budget, run)
        stop_reason = write_programs(0)

    for round in range(latest + 1, settings.rounds + 1):
        paid = history.critique if round == latest + 1 else {}
        if stop_reason := budget.exhausted((3 - len(paid)) * author.calls):
            break
        best, worst = ranking.best, ranking.worst
        loss, gradient = author.criticise(best, worst, paid)
        run.record("round", round=round, best=best.number, worst=worst.number, loss=loss, gradient=gradient)
        stop_reason = write_programs(round, best, gradient)
    return stop_reason or "rounds"


def _stop_without_candidate(ranking: Ranking, budget: Budget, run: Run) -> None:
    """Raise an error that says no program was valid, so that no more calls are paid for.

    The stop is journalled. A resumed run passes it, and asks for programs again.
    """
    cause = f"The last fault: {ranking.rejections[-1]}." if ranking.rejections else "No reply held a program."
    if stop_reason := budget.exhausted():
        raise InputError(f"The budget ({stop_reason}) ran out before a reward was valid. {cause} Start a larger run.")
    is_new = not run.replaying
    run.record("no_candidate")
    if is_new:
        raise RunError(f"No reward program was valid. {cause} Try a stronger model, or ask this one again.")


class ModelAuthor:
    """Asks a language model for programs and criticism, and adds the programs to the ranking.

    The embedded model is too small for free code, so it writes one line of `Grammar` instead.
    """

    calls = 1  # each program takes at least one call

    def __init__(self, adviser: Adviser, prompts: Prompts, briefing: Briefing, ranking: Ranking) -> None:
        self._adviser, self._prompts, self._briefing, self._ranking = adviser, prompts, briefing, ranking
        self._grammar = Grammar(briefing.variables) if adviser.embedded else None

    def take_over(self, history: History) -> tuple[int, Candidate | None, int]:
        """Score the programs of earlier stages. Return their last round, its parent, and how many programs it has."""
        self._ranking.restore([*history.candidates.values()], rescore=True)
        candidates, written = self._ranking.candidates, history.written
        parent = next((each for each in candidates if each.number == history.parent), None)
        if history.unread_reply is not None:
            try:
                self._add(history.unread_reply, [each.source for each in candidates], history.round, parent)
            except BadReply:
                written -= 1
        return history.round, parent, written

    def write(self, round: int, parent: Candidate | None, gradient: str) -> None:
        """Ask for one program. The reason for a rejection goes back to the model, twice at most."""
        known = [candidate.source for candidate in self._ranking.candidates]
        role = "update" if parent else "generate"
        messages = self._messages(role, best=parent, gradient=gradient)
        grammar, tokens = self._grammar.lark() if self._grammar else None, PROGRAM_TOKENS[self._adviser.embedded]
        request = Request(messages, grammar=grammar, max_tokens=tokens, temperature=TEMPERATURE)
        self._adviser.ask(role, request, lambda reply: self._add(reply, known, round, parent))

    def criticise(self, best: Candidate, worst: Candidate, paid: dict[str, str]) -> tuple[str, str]:
        """Return the loss, which says why `best` is preferred, and the gradient, which turns that into edits.

        `paid` holds whichever of the two an earlier stage has already asked for.
        """
        loss = paid.get("loss", "")[:MAX_PROSE_CHARACTERS] or self._prose("loss", best=best, worst=worst)
        return loss, paid.get("gradient", "")[:MAX_PROSE_CHARACTERS] or self._prose("gradient", best=best, loss=loss)

    def _add(self, reply: str, known: list[str], round: int, parent: Candidate | None) -> Candidate:
        """Score the program in a reply. `known` lists the programs that the reply may merely quote."""
        source = self._grammar.program(reply) if self._grammar else extract_program(reply, known)
        known.append(source)
        try:
            return self._ranking.add(source, round, "model", parent)
        except Rejection as rejection:
            raise BadReply(f"The program was rejected: {rejection}.") from None

    def _prose(self, role: str, **values: Any) -> str:
        tokens = PROSE_TOKENS[self._adviser.embedded]
        request = Request(self._messages(role, **values), max_tokens=tokens, temperature=TEMPERATURE)
        return (self._adviser.ask(role, request, str) or "")[:MAX_PROSE_CHARACTERS]

    def _messages(self, role: str, **values: Any) -> list[dict[str, str]]:
        values |= {"task": self._briefing, "embedded": self._adviser.embedded, "sentence_of": sentence_of}
        return [
            {"role": "system", "content": self._prompts.render("system", **values, numpy=COMPILED_NUMPY)},
            {"role": "user", "content": self._prompts.render(role, **values)},
        ]


class RandomAuthor:
    """Draws programs at random from `Grammar`, which shows what ranking and tuning achieve without a model."""

    calls = 0

    def __init__(self, briefing: Briefing, ranking: Ranking, seed: int) -> None:
        self._grammar, self._ranking = Grammar(briefing.variables), ranking
        self._generator = np.random.default_rng(derive_seed(seed, "programs"))

    def take_over(self, history: History) -> tuple[int, Candidate | None, int]:
        """Start again from the first round, since the same programs are drawn at no cost."""
        return 0, None, 0

    def write(self, round: int, parent: Candidate | None, gradient: str) -> None:
        with suppress(Rejection):
            self._ranking.add(self._grammar.program(self._grammar.draw(self._generator)), round, "random", None)

    def criticise(self, best: Candidate, worst: Candidate, paid: dict[str, str]) -> tuple[str, str]:
        return "", ""
