"""Turns a problem's group of episodes into training samples, by R3L's reflect-then-retry or by one of its baselines.

An episode's `note` is extra text in its prompt: either the guidance that a reflection gives a retry, or a hint of PDE.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from reflectrl.base.errors import InputError
from reflectrl.models.adviser import Adviser, Question
from reflectrl.models.chat import BadReply, Request, encodable, estimate_tokens
from reflectrl.models.grammars import schema_grammar
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_json
from reflectrl.r3l import formulas
from reflectrl.r3l.agent import Agent, Tokens, Turn
from reflectrl.r3l.episodes import Episode, Player, shorten
from reflectrl.r3l.settings import TrainSettings
from reflectrl.runs.user_code import describe_exception, load_factory

OUTCOMES = ("success", "success_but_inefficient", "failure")
FIELDS = (
    "trajectory_summary",
    "root_cause_analysis",
    "trajectory_outcome",
    "improvement_suggestion",
    "retry_from_step",
)
SCAFFOLD_TOKENS = 48  # the tokens that a report's keys and punctuation take
TEXT_LIMITS = (10**6, 4000, 2000, 1000, 500, 250, 120, 60)  # characters of each turn, tried until the prompt fits


@dataclass(frozen=True)
class Report:
    """A valid reflection, and the turn from which it says to retry."""

    text: str  # the report as one line of JSON
    pivot: int | None  # None when the verdict is `success`


@dataclass(frozen=True)
class Reflection:
    """A reflector's answer about one episode, valid or not."""

    turn: Turn  # the reflector's prompt and its answer, for the auxiliary loss
    text: str
    report: Report | None  # None when the text is no valid report


def read_report(text: str, turns: int) -> Report:
    """Parse a reflection on an episode of this many turns. Raises `BadReply` if it is not a valid report."""
    report = read_json(text)
    if missing := [name for name in FIELDS[:3] if name not in report]:
        raise BadReply(f'The report lacks "{missing[0]}".')
    if report["trajectory_outcome"] not in OUTCOMES:
        raise BadReply(f'"trajectory_outcome" must be one of: {", ".join(OUTCOMES)}.')
    line = encodable(json.dumps({name: report.get(name) for name in FIELDS}, ensure_ascii=False))
    if report["trajectory_outcome"] == "success":
        return Report(line, None)
    if not report.get("improvement_suggestion"):
        raise BadReply('Unless the outcome is success, "improvement_suggestion" must say what to do.')
    pivots = {spelling: turn for turn in range(turns) for spelling in (f"{turn}", f"{turn}.0")}
    pivot = pivots.get(str(report.get("retry_from_step")).strip())
    if pivot is None:
        raise BadReply(f'"retry_from_step" must be a whole number from 0 to {turns - 1}.')
    return Report(line, pivot)


def report_schema(turns: int, max_tokens: int, complete: bool) -> dict[str, Any]:
    """Return the JSON schema of a report.

    With `complete`, it admits only reports that `read_report` accepts, which needs `anyOf` at its root.
    """

    def fields(*schemas: dict[str, Any]) -> dict[str, Any]:
        properties = dict(zip(FIELDS, schemas, strict=True))
        return {"type": "object", "properties": properties, "required": list(FIELDS), "additionalProperties": False}

    def or_null(schema: dict[str, Any]) -> dict[str, Any]:
        return {"anyOf": [schema, null]}

    null = {"type": "null"}
    # Three texts at about three characters a token.
    text = {"type": "string", "minLength": 1, "maxLength": max(max_tokens - SCAFFOLD_TOKENS, 40)}
    pivot = {"type": "integer", "minimum": 0, "maximum": turns - 1}
    if not complete:
        return fields(text, or_null(text), {"type": "string", "enum": list(OUTCOMES)}, or_null(text), or_null(pivot))
    success = fields(text, or_null(text), {"enum": OUTCOMES[:1]}, null, null)
    return {"anyOf": [success, fields(text, or_null(text), {"enum": OUTCOMES[1:]}, text, pivot)]}


@cache
def _report_grammar(turns: int, max_tokens: int) -> str:
    return schema_grammar(report_schema(turns, max_tokens, complete=True))


def question(prompts: Prompts, rules: str, episode: Episode, limit: int = TEXT_LIMITS[0]) -> tuple[str, str]:
    """Return the reflector's system and user message. They show what the agent saw and its reward, never an answer."""
    facts = {"solved": episode.solved, "reward": round(episode.reward, 3), "turns": len(episode.replies)}
    return (
        prompts.render("reflect_system", rules=rules),
        prompts.render("reflect_episode", transcript=episode.transcript(limit), **facts),
    )


class Reflector:
    """Gets reflections on episodes, from the policy itself or from another model."""

    def __init__(self, agent: Agent, rules: str, prompts: Prompts, settings: TrainSettings) -> None:
        self._agent, self._rules, self._prompts, self._settings = agent, rules, prompts, settings

    def reflect(self, episodes: Sequence[Episode], written: Sequence[str | None] | None) -> list[Reflection | None]:
        """Return each episode's reflection.

        It is sampled from the policy under a grammar, unless another model has `written` it.
        """
        contexts = [self._context(episode) for episode in episodes]
        if written is None:
            answers = self._sample(episodes, contexts)
        else:
            limit = self._settings.reflection_tokens
            answers = {n: self._agent.encode_reply(text)[:limit] for n, text in enumerate(written) if text}
        reflections: list[Reflection | None] = [None] * len(episodes)
        for number, tokens in answers.items():
            text = (written[number] if written else None) or self._agent.decode(tokens)
            try:
                report = read_report(text, len(episodes[number].replies))
            except BadReply:
                report = None
            reflections[number] = Reflection(Turn(contexts[number], tokens), text, report)
        return reflections

    def ask(self, adviser: Adviser, episodes: Sequence[Episode]) -> list[str | None]:
        """Return another model's report on each episode, or None where it gave no valid one."""
        questions = [self._question(adviser, episode) for episode in episodes]
        reports = iter(adviser.ask_each("reflector", list(filter(None, questions)), self._settings.concurrent_calls))
        return [report.text if each and (report := next(reports)) else None for each in questions]

    def _question(self, adviser: Adviser, episode: Episode) -> Question[Report] | None:
        """Return the request for a report and its parser, or None if the episode cannot fit the model's context."""
        turns, limit = len(episode.replies), self._settings.reflection_tokens
        asked = self._fitted(episode, lambda texts: estimate_tokens("".join(texts)) + limit <= adviser.context_tokens)
        if asked is None:
            return None
        messages = [{"role": "system", "content": asked[0]}, {"role": "user", "content": asked[1]}]
        request = Request(messages, schema=report_schema(turns, limit, adviser.embedded), max_tokens=limit)
        return request, partial(read_report, turns=turns)

    def guidance(self, report: Report) -> str:
        """Return the text that a retry is shown at its pivot."""
        return self._prompts.render("guidance", report=report.text)

    def try_out(self, observation: str) -> None:
        """Render every template, and check that the context has room to reflect, before anything is spent."""
        self.guidance(Report("{}", 0))
        for solved in (False, True):
            episode = Episode(0, "", observations=[observation, ""], replies=[""], reward=float(solved), solved=solved)
            if not self._context(episode) and self._settings.reflector is None:
                raise InputError(
                    f"The context of {self._agent.context_tokens:,} tokens has no room for a reflection and its "
                    "prompt. Lower --reflection-tokens, allow a longer context, or give a --reflector."
                )

    def _sample(self, episodes: Sequence[Episode], contexts: Sequence[Tokens]) -> dict[int, Tokens]:
        settings, limit = self._settings, self._settings.reflection_tokens
        numbers = [number for number, context in enumerate(contexts) if context]
        answers: list[Tokens] = []
        for first in range(0, len(numbers), settings.parallel):
            batch = numbers[first : first + settings.parallel]
            answers += self._agent.sample(
                [contexts[n] for n in batch],
                [f"{episodes[n].seed} reflection" for n in batch],
                settings.temperature,
                limit,
                [_report_grammar(len(episodes[n].replies), limit) for n in batch],
            )
        return dict(zip(numbers, answers, strict=True))

    def _context(self, episode: Episode) -> Tokens:
        """Return the tokens of the policy's prompt for reflecting, or none if it cannot fit."""
        room = self._agent.context_tokens - self._settings.reflection_tokens
        asked = self._fitted(episode, lambda texts: len(self._agent.encode(texts)) <= room)
        return self._agent.encode(asked) if asked else ()

    def _fitted(self, episode: Episode, fits: Callable[[tuple[str, str]], bool]) -> tuple[str, str] | None:
        """Return the least shortened question about an episode that `fits`, or None."""
        questions = (question(self._prompts, self._rules, episode, limit) for limit in TEXT_LIMITS)
        return next(filter(fits, questions), None) if episode.replies else None


SHOWN_CHARACTERS = 600  # the most characters of each text in the report's examples
Advantage = Callable[[Sequence[Episode]], list[float]]


@dataclass(frozen=True)
class Sample:
    """Turns to train on, and their advantage."""

    turns: Sequence[Turn]
    advantage: float
    unhinted: Sequence[Turn] = ()  # PDE: the same replies under the original prompt
    shaped: bool = False  # Critique-GRPO: a retry, whose loss has no ratio


@dataclass
class Attempt:
    """A base episode, with the reflection on it and the guided retry, if it got them."""

    base: Episode
    reflection: Reflection | None = None
    retry: Episode | None = None

    @property
    def helped(self) -> bool:
        """Whether the retry earned more than the base episode."""
        return self.retry is not None and self.retry.reward > self.base.reward + formulas.TOLERANCE


def deserves_reflection(episode: Episode, settings: TrainSettings) -> bool:
    """Return whether to reflect on an episode: R3L does on every one, its baselines on failures."""
    return settings.reflects and (settings.method == "r3l" or not episode.solved)


def reflect_and_retry(
    attempts: Sequence[Attempt], player: Player, reflector: Reflector, written: Sequence[str | None] | None
) -> None:
    """Fill in each attempt's reflection and retry. `written` holds another model's reports, one for each attempt."""
    settings = player.settings
    chosen = [number for number, attempt in enumerate(attempts) if deserves_reflection(attempt.base, settings)]
    reflections = reflector.reflect([attempts[n].base for n in chosen], written and [written[n] for n in chosen])
    for number, reflection in zip(chosen, reflections, strict=True):
        attempt = attempts[number]
        attempt.reflection = reflection
        # Retry if the reflection says that the episode failed, whatever its reward. An invalid one is not redone.
        if reflection and reflection.report and reflection.report.pivot is not None:
            pivot = reflection.report.pivot if settings.replays else 0
            attempt.retry = attempt.base.retried(pivot, reflector.guidance(reflection.report))
    player.play([attempt.retry for attempt in attempts if attempt.retry], settings.temperature)
    for attempt in attempts:
        if attempt.retry and not attempt.retry.generated_tokens:  # the guidance left no room in the context
            attempt.retry = None


def probe(attempts: Sequence[Attempt], player: Player) -> Counter[str]:
    """Repeat the retries of failed episodes without their guidance, and count how often each kind beats its base.

    Both kinds start at the same pivot and use the same random draws, so only the guidance differs.
    """
    guided = [attempt for attempt in attempts if attempt.retry and not attempt.base.solved]
    unguided = [Attempt(each.base, retry=each.base.retried(each.retry.start, "")) for each in guided if each.retry]
    player.play([attempt.retry for attempt in unguided if attempt.retry], player.settings.temperature)
    return Counter(
        first_tries=len(attempts),
        retries=len(guided),
        guided_wins=sum(attempt.helped for attempt in guided),
        unguided_wins=sum(attempt.helped for attempt in unguided),
    )


def samples_of(group: Sequence[Attempt], player: Player, own_advantage: Advantage | None = None) -> list[Sample]:
    """Return a group's training samples.

    Base episodes and retries, failed ones too, share one baseline. With `pivot_mask`, a base episode and its retry are
    both trained only from the pivot on, which is the turn at which the retry began to differ. In
    Critique-GRPO only the best retry counts, and it takes the place of its base.
    """
    agent, task, settings = player.agent, player.task, player.settings
    refinement = None
    if settings.method == "critique-grpo":
        refinement = max((each.retry for each in group if each.retry), key=lambda retry: retry.reward, default=None)
        group = [Attempt(each.base) if not refinement or each.retry is not refinement else each for each in group]
    members: list[tuple[Episode, int, bool]] = []  # an episode, its first trained turn, and whether its note stays
    for attempt in group:
        first = attempt.retry.start if attempt.retry and settings.pivot_mask else 0
        if not (attempt.retry and refinement):
            members.append((attempt.base, first, True))
        if attempt.retry:
            members.append((attempt.retry, first, not settings.distill))
    if settings.method == "raft":
        return [Sample(episode.turns(agent, task), 1.0) for episode, _, _ in members if episode.solved]
    episodes = [episode for episode, _, _ in members]
    if own_advantage:
        scores = own_advantage(episodes)
    else:
        rewards = [_shaped_reward(episode, settings) for episode in episodes]
        scores = advantages(rewards, settings, off_scale=any(map(_is_off_scale, episodes)))
    return [
        Sample(
            episode.turns(agent, task, first, with_note),
            advantage,
            episode.turns(agent, task, with_note=False) if settings.method == "pde" and episode.note else (),
            shaped=episode is refinement,
        )
        for (episode, first, with_note), advantage in zip(members, scores, strict=True)
        if episode.replies
    ]


def _shaped_reward(episode: Episode, settings: TrainSettings) -> float:
    """Return the episode's reward, to which DAPO adds the penalty of its longest reply."""
    if settings.method != "dapo":
        return episode.reward
    return episode.reward + formulas.overlong_penalty(max(map(len, episode.tokens), default=0), settings.reply_tokens)


def load_advantage(reference: Any) -> Advantage:
    """Return the user's advantage function, wrapped so that a fault in it gives an InputError."""
    function = load_factory(reference) if isinstance(reference, str) else reference

    def checked(episodes: Sequence[Episode]) -> list[float]:
        remedy = "It takes a list of episodes, and must return a finite number for each. Fix it."
        try:
            scores = [float(score) for score in function(list(episodes))]
        except Exception as error:
            raise InputError(f"The --advantage function failed with {describe_exception(error)}. {remedy}") from error
        if len(scores) != len(episodes) or not all(map(math.isfinite, scores)):
            raise InputError(f"The --advantage function gave {scores[:8]} for {len(episodes)} episodes. {remedy}")
        return scores

    return checked


def advantages(rewards: Sequence[float], settings: TrainSettings, off_scale: bool = False) -> list[float]:
    """Return a group's advantages by the method's rule.

    The rule in the R3L authors' code treats all rewards of 1 or more alike, so rewards that are `off_scale` are
    standardised instead.
    """
    if settings.method == "critique-grpo":
        return formulas.centred(rewards)
    if settings.method != "r3l" or (off_scale and settings.rule == "code" and settings.amplify):
        return formulas.standardised(rewards)
    if settings.rule == "paper":
        return (
            formulas.amplified_by_paper(rewards, settings.alpha) if settings.amplify else formulas.standardised(rewards)
        )
    return formulas.amplified_by_code(rewards, settings.alpha) if settings.amplify else formulas.centred(rewards)


def auxiliary_samples(attempts: Sequence[Attempt], player: Player) -> list[Sample]:
    """Return samples of the reflections that proved right, and of their guided retries.

    They are imitated with advantage 1, and enter no group's baseline.
    """
    reflections, retries = [], []
    for attempt in attempts:
        base, reflection, retry = attempt.base, attempt.reflection, attempt.retry
        if player.settings.rule == "paper":
            proved = attempt.helped
        elif retry:
            proved = retry.solved and (attempt.helped or len(retry.replies) < len(base.replies))
        else:
            proved = base.solved and bool(reflection and reflection.report and reflection.report.pivot is None)
        if proved and reflection and reflection.turn.context:
            reflections.append(Sample([reflection.turn], 1.0))
        if proved and retry:
            retries.append(Sample(retry.turns(player.agent, player.task, retry.start), 1.0))
    return reflections + retries  # similar prompts stay adjacent, so that a batch computes their prefix once


def tally(groups: Sequence[Sequence[Attempt]], stop_ids: Sequence[int]) -> Counter[str]:
    """Return a step's counts of episodes, tokens and retries, which can be summed over processes and steps."""
    counts: Counter[str] = Counter(groups=len(groups))
    for group in groups:
        episodes = [episode for attempt in group for episode in (attempt.base, attempt.retry) if episode]
        replies = [reply for episode in episodes for reply in episode.tokens[episode.start :]]
        counts.update(
            flat_groups=formulas.is_flat([episode.reward for episode in episodes]),
            episodes=len(episodes),
            too_long=sum(episode.too_long for episode in episodes),
            overpaid=sum(map(_is_off_scale, episodes)),  # rewards above 1, or of 1 without a success
            replies=len(replies),
            cut_off=sum(reply[-1] not in stop_ids for reply in replies),
            generated_tokens=sum(map(len, replies)),
        )
        for attempt in group:
            if attempt.base.note:
                counts.update(hinted=1, hinted_solved=attempt.base.solved)
            else:
                counts.update(first_tries=1, solved=attempt.base.solved)
            if reflection := attempt.reflection:
                tokens = len(reflection.turn.reply)
                counts.update(reflections=1, valid_reflections=reflection.report is not None)
                counts.update(reflection_tokens=tokens, generated_tokens=tokens)
            if attempt.retry:
                counts.update(retries=1, retries_helped=attempt.helped, tokens_saved=attempt.retry.replayed_tokens)
    return counts


def _is_off_scale(episode: Episode) -> bool:
    """Return whether an episode's reward breaks the convention that 1 is the most, and means a success."""
    return episode.reward > 1 + formulas.TOLERANCE or (formulas.is_success(episode.reward) and not episode.solved)


def example(attempts: Sequence[Attempt]) -> dict[str, Any] | None:
    """Return the most informative attempt for the report: if possible, one whose retry helped."""
    if not attempts:
        return None
    best = max(attempts, key=lambda attempt: (attempt.helped, attempt.retry is not None, attempt.base.reward))
    shown: dict[str, Any] = {"base": best.base.transcript(SHOWN_CHARACTERS), "base_reward": best.base.reward}
    if best.base.note:
        shown["hint"] = best.base.note
    if best.reflection:
        shown["reflection"] = shorten(best.reflection.text, 4 * SHOWN_CHARACTERS)
    if retry := best.retry:
        shown |= {"retry": retry.transcript(SHOWN_CHARACTERS), "retry_reward": retry.reward, "pivot": retry.start}
    return shown
