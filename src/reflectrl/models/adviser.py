"""How a method calls a model: each call is journalled, charged to a budget, and repeated if its reply is unusable."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from logging import getLogger
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from reflectrl.base.errors import RunError
from reflectrl.models.chat import BadReply, ChatModel, Reply, Request, encodable
from reflectrl.models.costs import cost_of
from reflectrl.models.providers import LONGER_REPLIES, find_model
from reflectrl.models.relay import Relay
from reflectrl.models.replay import Recording
from reflectrl.models.replies import strip_thoughts
from reflectrl.models.server import ServerModel
from reflectrl.models.settings import ModelSettings
from reflectrl.runs.run import Run, derive_seed


class Budget:
    """What a run has spent on models, and its limits.

    All of a run's advisers share one. A resumed run rebuilds it as it replays the journal.
    """

    def __init__(self, settings: ModelSettings, run: Run) -> None:
        self._limits = settings
        self._run = run
        self._out_of_time = False
        self.advisers = 0
        self.calls = 0
        self.requests_by_role: Counter[str] = Counter()
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.cost: float | None = None if settings.prompt_price is None and settings.completion_price is None else 0.0
        self.replay_ended = False
        self.replay_parted_at: int | None = None
        self.faults: list[str] = []  # why each unusable reply of this stage of the run was so

    def charge(self, call: dict[str, Any]) -> None:
        """Count one "call" entry of the journal."""
        self.calls += call.get("counts", True)
        self.requests_by_role[call["role"]] += 1
        self.prompt_tokens += call["prompt_tokens"]
        self.completion_tokens += call["completion_tokens"]
        if "cost" in call:
            self.cost = (self.cost or 0.0) + call["cost"]

    def exhausted(self, calls: int = 1) -> str | None:
        """Return the name of the limit that forbids `calls` more calls, or None. With `calls=0` only time counts.

        The size of a reply is not known beforehand, so the last call can overshoot the tokens and the money.
        """
        if calls and (limit := self.spent_limit(calls)):
            return limit
        self._out_of_time = self._out_of_time or self._run.out_of_time(self._limits.max_seconds)
        return "max_seconds" if self._out_of_time else None

    def spent_limit(self, calls: int = 1) -> str | None:
        """Return what `exhausted` does, but leave out the time, since looking at the clock is a step of the run."""
        limits = self._limits
        if limits.max_calls is not None and self.calls + calls > limits.max_calls:
            return "max_calls"
        if limits.max_tokens is not None and self.prompt_tokens + self.completion_tokens >= limits.max_tokens:
            return "max_tokens"
        if limits.max_cost is not None and (self.cost or 0.0) >= limits.max_cost:
            return "max_cost"
        return "replay_ended" if self.replay_ended else None

    def has_room(self, calls: int) -> bool:
        """Return whether this many more calls, of the mean size so far, would leave every limit unspent."""
        limits, growth = self._limits, 1 + calls / max(self.calls, 1)
        spent = (self.prompt_tokens + self.completion_tokens, limits.max_tokens), (self.cost or 0.0, limits.max_cost)
        is_near = any(limit is not None and amount * growth >= limit for amount, limit in spent)
        return not (is_near or self._out_of_time or self.spent_limit(calls))

    @property
    def failure(self) -> str | None:
        """The sentences that say so if the run has called a model and no reply was usable, and otherwise None."""
        if not self.faults or len(self.faults) < self.requests_by_role.total():
            return None
        return f"No reply of the model was usable, in {len(self.faults):,} tried. The last fault: {self.faults[-1]}"

    def summary(self) -> dict[str, Any]:
        """Return what was spent, as keys of the run's summary."""
        spent: dict[str, Any] = {
            "model_calls": self.calls,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "cost": None if self.cost is None else round(self.cost, 9),
        }
        spent |= {"model_failure": self.failure} if self.failure else {}
        return spent if self.replay_parted_at is None else spent | {"replay_parted_at_call": self.replay_parted_at}


T = TypeVar("T")
Question = tuple[Request, Callable[[str], T]]  # a request, and the parser of its reply
ATTEMPTS = 3
MAX_REPLY_CHARACTERS = 1_000_000
MAX_QUOTED_CHARACTERS = 4_000
_FACTS = ("name", "context_tokens", "embedded", "sees_images")
_log = getLogger(__name__)


def open_adviser(
    settings: ModelSettings, run: Run, vision: bool = False, budget: Budget | None = None
) -> "Adviser | None":
    """Return the adviser for `settings.model`, or None for `none`. With `vision`, a bare `local` is a vision model.

    This writes to the journal, so check all other input first; `find_model` checks a second model.
    """
    model = find_model(settings, vision)
    if isinstance(model, Relay):
        model.open(run)
    return None if model is None else Adviser(model, settings, run, budget or Budget(settings, run))


class Adviser:
    """A model as a method uses it: `ask` sends a request, parses the reply, and asks again if that fails."""

    def __init__(self, model: ChatModel | Recording, settings: ModelSettings, run: Run, budget: Budget) -> None:
        self._model, self._settings, self._run = model, settings, run
        self.budget = budget
        self._warned = False
        self._cut_offs = 0
        self._fetched: Reply | None = None  # a reply to the next call, which `ask_each` has paid for already
        # Prompts depend on these facts. Journalled, they spare a resumed or replayed run from asking the model.
        facts = run.recall("model", None, self._model_facts)
        budget.advisers += 1
        self.name: str = facts["name"]
        self.context_tokens: int = facts["context_tokens"]
        self.embedded: bool = facts["embedded"]
        self.sees_images: bool = facts["sees_images"]

    def ask(self, role: str, request: Request, parse: Callable[[str], T], attempts: int = ATTEMPTS) -> T | None:
        """Return `parse(reply)`, or None when every attempt gave a bad reply or the budget ran out.

        Raise `RunError` if every attempt was cut off and no reply has been usable yet, so that no more is paid for.
        """
        attempt, budget, earlier_cut_offs = request, self.budget, self._cut_offs
        for _ in range(attempts):
            if (call := self._whole_call(role, attempt)) is None:
                return None
            answer = strip_thoughts(call["text"])
            self._cut_offs += call["cut_off"]
            try:
                self._require_complete(answer, call["cut_off"], request)
                return parse(answer)
            except BadReply as fault:
                attempt = self._with_correction(request, answer, call["cut_off"], fault)
                cut_off = f"It was cut off after {call['completion_tokens']:,} tokens.{LONGER_REPLIES}"
                budget.faults.append(cut_off if call["cut_off"] else encodable(str(fault)))
        is_live = isinstance(self._model, ServerModel) and not self._run.last_replayed
        if is_live and self._cut_offs - earlier_cut_offs == attempts and budget.failure and not budget.spent_limit():
            raise RunError(budget.failure)
        if not self._warned:
            self._warned = True
            _log.warning("%s gave no usable reply as '%s'; going on. %s", self.name, role, budget.faults[-1])
        return None

    def ask_each(self, role: str, questions: Sequence[Question[T]], at_once: int) -> list[T | None]:
        """Return what `ask` gives for each question, sending a server up to `at_once` first attempts together.

        Each reply is journalled when it arrives, so none is lost. The calls are then journalled in order, as by `ask`.
        """
        fetched: dict[int, Reply] = {}
        answers = []
        for number, (request, parse) in enumerate(questions):
            while (entry := self._run.journal.upcoming) and entry["kind"] == "fetched":
                stored: dict[str, Any] = self._run.recall("fetched", None, dict)
                fetched[stored["number"]] = Reply(**stored["reply"])
            if not fetched and not self._run.replaying:
                fetched = self._fetch(role, {n: each[0] for n, each in enumerate(questions[number:][:at_once], number)})
            self._fetched = fetched.pop(number, None)
            answers.append(self.ask(role, request, parse))
        return answers

    def _fetch(self, role: str, requests: dict[int, Request]) -> dict[int, Reply]:
        """Return a server's replies to requests that are sent together, or none if they must go one at a time."""
        model, budget, first = self._model, self.budget, min(requests)
        # Until a reply has been usable, a fault in the settings would be paid for many times over.
        is_proven = isinstance(model, ServerModel) and model.endpoint.has_answered and not budget.failure
        if len(requests) == 1 or not is_proven or not budget.has_room(ATTEMPTS * len(requests)):
            return {}

        def send(number: int) -> tuple[int, Reply | RunError]:
            assert isinstance(model, ServerModel)
            request = self._prepared(role, budget.requests_by_role[role] + number - first, requests[number])
            try:
                return number, model.fork().complete(request)
            except RunError as error:
                return number, error

        for _ in requests:
            self._run.emit("calling", role=role)
        replies, errors = {}, []
        with ThreadPool(len(requests)) as threads:  # its threads do not hold up Ctrl-C
            for number, reply in threads.imap_unordered(send, requests):
                if isinstance(reply, RunError):
                    errors.append(reply)
                else:
                    replies[number] = reply
                    self._run.record("fetched", number=number, reply=asdict(reply))
        if errors:
            raise errors[0]
        return replies

    def _whole_call(self, role: str, request: Request) -> dict[str, Any] | None:
        """Return the entry of the first call whose reply is not lost, or None when the budget runs out before that."""
        while (self._fetched or not self.budget.exhausted()) and (call := self._call(role, request)):
            if "failure" not in call:
                return call
            self.budget.faults.append(call["failure"])
        return None

    def _model_facts(self) -> dict[str, Any]:
        if isinstance(self._model, Recording):
            return self._model.model(self.budget.advisers)
        return {fact: getattr(self._model, fact) for fact in _FACTS}

    def _call(self, role: str, request: Request) -> dict[str, Any] | None:
        """Make one journalled call and return its entry, or None when a replay has no reply left."""
        index = self.budget.requests_by_role[role]
        reply, self._fetched = self._fetched, None
        if isinstance(self._model, Recording) and not (
            reply := self._recorded_reply(self._model, role, index, request)
        ):
            return None
        identity = [role, list(request.messages), [zlib.crc32(image) for image in request.images]]
        call = self._run.recall(
            "call", identity, lambda: self._entry(role, request, reply or self._complete(role, index, request))
        )
        self.budget.charge(call if "cost" in call else self._priced(call))  # earlier releases had no list prices
        return call

    def _complete(self, role: str, index: int, request: Request) -> Reply:
        assert not isinstance(self._model, Recording)
        self._run.emit("calling", role=role)
        return self._model.complete(self._prepared(role, index, request))

    def _prepared(self, role: str, index: int, request: Request) -> Request:
        """Return the request as it is sent."""
        settings = self._settings
        return replace(
            request,
            # The index makes a retry, or a second sample of one prompt, a fresh draw.
            seed=derive_seed(getattr(settings, "seed", 0), int(request.seed), role, index),
            temperature=request.temperature if settings.temperature is None else settings.temperature,
            images=request.images if self.sees_images else (),
            cut_offs=self._cut_offs,
        )

    def _recorded_reply(self, recording: Recording, role: str, index: int, request: Request) -> Reply | None:
        """Return a replay's next reply. Warn if there is none, or if it answered another prompt."""
        budget = self.budget
        reply = recording.reply(role, index)
        if reply is None:
            budget.replay_ended = True
            _log.warning("%s holds only %d '%s' calls, so the replay ends here.", recording.source, index, role)
        elif budget.replay_parted_at is None and not recording.matches(role, index, request):
            budget.replay_parted_at = budget.calls + 1
            _log.warning(
                "The replay parts from %s at call %d ('%s'): the prompt differs, so the recorded replies no longer "
                "answer what is asked. For an exact replay, use the settings in its run.json.",
                *(recording.source, budget.replay_parted_at, role),
            )
        return reply

    def _entry(self, role: str, request: Request, reply: Reply) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "role": role,
            "messages": list(request.messages),
            "text": encodable(reply.text[:MAX_REPLY_CHARACTERS]),
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "cut_off": reply.cut_off or len(reply.text) > MAX_REPLY_CHARACTERS,
        }
        entry |= {"failure": encodable(reply.failure), "counts": reply.counts} if reply.failure else {}
        return self._priced(entry)

    def _priced(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return the entry with its cost, if the model's prices are known."""
        cost = cost_of(self.name, self._settings, call["prompt_tokens"], call["completion_tokens"])
        return call if cost is None else call | {"cost": cost}

    def _require_complete(self, answer: str, cut_off: bool, request: Request) -> None:
        """Raise `BadReply` if the answer is empty or was cut off."""
        # A small model's free prose runs on until it is stopped, and is still of use.
        is_prose = self.embedded and not (request.json_schema or request.grammar)
        if cut_off and not is_prose:
            raise BadReply("The reply was cut off at the token limit. Think less and answer more briefly.")
        if not answer:
            raise BadReply("The reply was empty. Give the answer itself, outside any thinking.")

    def _with_correction(self, request: Request, answer: str, cut_off: bool, fault: BadReply) -> Request:
        """Return the request with the latest bad reply and its fault added. Earlier bad replies do not pile up."""
        quoted = answer[: min(MAX_QUOTED_CHARACTERS, self.context_tokens // 16)]
        note = f"Your last reply began:\n{quoted}\n\nIt" if quoted else "Your last reply"
        *earlier, last = request.messages
        content = f"{last['content']}\n\n{note} could not be used. {fault} Answer again, in the format asked for."
        request = replace(request, messages=[*earlier, last | {"content": content}])
        if (cut_off or not answer) and not self.embedded:
            # A schema makes some servers send nothing, and others whitespace without end.
            return replace(request, vector=None, schema=None)
        return request
