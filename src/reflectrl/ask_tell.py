"""Ask/tell: a search in which the caller runs the episodes, plays the model, or both."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Self

import gymnasium as gym

from reflectrl import jobs
from reflectrl.base.errors import InputError
from reflectrl.rollouts.rig import Rig, Trial


@dataclass(frozen=True)
class Question:
    """A prompt to answer in the model's place, with text such as `{"params": [1, 2], "reason": "..."}`."""

    prompt: str

    def read(self, answer: Any) -> str:
        if not isinstance(answer, str):
            raise InputError('A question takes text, such as \'{"params": [1, 2], "reason": "..."}\'. Tell it again.')
        return answer


class _Closed(BaseException):
    """Unwinds the search's thread, past any handler of model or environment errors."""


class _Spaces(gym.Env[Any, Any]):
    __name__ = "rig"

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class AskTell:
    """A search that waits for you. It is journalled like any other; `resume=True` goes on with the one in `out`.

    `play="rig"` asks you for episodes (`Trial`), `"model"` for proposals (`Question`), `"both"` for both.
    For a rig, `task` may be just `(observation_space, action_space)`. `options` are those of `search`.
    """

    def __init__(
        self,
        task: Any,
        *,
        play: Literal["rig", "model", "both"] = "rig",
        out: str | Path | None = None,
        resume: bool = False,
        **options: Any,
    ) -> None:
        if play not in ("rig", "model", "both"):
            raise InputError("play is 'rig', 'model' or 'both'.")
        if resume and out is None:
            raise InputError("resume=True needs out=, the folder of the run.")
        callback = options.pop("callback", None)
        if play != "model":
            task = Rig(_Spaces(*task) if isinstance(task, tuple) else task, self._wait_for)
        if play != "rig":
            options["model"] = self._caller
        options["task"] = task
        self.result: jobs.Result | None = None
        self._open: Trial | Question | None = None
        self._to_caller: SimpleQueue[Any] = SimpleQueue()
        self._to_search: SimpleQueue[Any] = SimpleQueue()
        self._over = False

        def job() -> jobs.Result:
            if resume and out is not None:
                return jobs.resume(out, callback=callback, **options)
            return jobs.start("search", options, out, callback)

        # The search keeps its own stack on a thread, so that every method works here unchanged.
        self._thread = threading.Thread(target=self._work, args=(job,), daemon=True)
        self._thread.start()

    def ask(self) -> Trial | Question | None:
        """What the search needs next; the same again until it is told. None at the end, when `result` is set."""
        if self._open is None and not self._over:
            news = self._to_caller.get()
            if isinstance(news, Trial | Question):
                self._open = news
            else:
                self._over = True
                if isinstance(news, BaseException):
                    raise news
                self.result = news
        return self._open

    def tell(self, outcome: Any) -> None:
        """Answer a question with text; a trial with a return or an episode for each seed, or None if it failed."""
        if self._open is None:
            raise InputError("Nothing was asked. Call ask() first.")
        self._to_search.put(self._open.read(outcome))
        self._open = None
        # Waiting for the next request means that this answer is in the journal when we return.
        self._to_caller.put(self._to_caller.get())

    def close(self) -> None:
        """Stop, and release the run folder. An unfinished search can be resumed."""
        self._to_search.put(_Closed())
        self._thread.join()
        self._open, self._over = None, True

    def __iter__(self) -> Iterator[Trial | Question]:
        return iter(self.ask, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _work(self, job: Callable[[], jobs.Result]) -> None:
        try:
            self._to_caller.put(job())
        except BaseException as error:  # raised again by ask(), on the caller's thread
            self._to_caller.put(error)

    def _wait_for(self, request: Trial | Question) -> Any:
        self._to_caller.put(request)
        answer = self._to_search.get()
        if isinstance(answer, _Closed):
            raise answer
        return answer

    def _caller(self, messages: Sequence[dict[str, str]]) -> Any:
        return self._wait_for(Question("\n\n".join(message["content"] for message in messages)))
