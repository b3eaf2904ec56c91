"""Ask/tell: a search in which the caller runs the episodes, plays the model, or both."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence  # noqa: F401  (the stub needs Mapping)
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, Self

import gymnasium as gym

from reflectrl import jobs
from reflectrl.base.errors import InputError
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.rollouts.rig import Rig, Trial
from reflectrl.runs.run import Callback
from reflectrl.runs.settings import with_settings

if TYPE_CHECKING:
    from reflectrl.policy_search.proposer import Proposer  # noqa: F401  (for the stub)


@dataclass(frozen=True)
class Question:
    """A prompt to answer in the model's place, with text such as `{"params": [1, 2], "reason": "..."}`."""

    prompt: str

    def read(self, answer: Any) -> str:
        """Check the caller's answer, and return it."""
        if not isinstance(answer, str):
            raise InputError('A question takes text, such as \'{"params": [1, 2], "reason": "..."}\'. Tell it again.')
        return answer


class _Closed(BaseException):
    """Ends the search's thread. It is no `Exception`, so that handlers of model or simulator errors let it pass."""


class _Spaces(gym.Env[Any, Any]):
    """An environment with spaces and nothing else, which stands for a rig that the caller runs."""

    __name__ = "rig"

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class AskTell:
    """A search in which you run the episodes, for example on a test rig, or answer in the model's place.

    It is written to a run folder like any other search. Iterate over it for its requests, and answer each with `tell`.

    Args:
        task: Anything that `search` takes. For a rig, `(observation_space, action_space)` is enough.
        play: What you supply: "rig" for episodes (each request is a `Trial`), "model" for replies (a `Question`),
            or "both".
        out: The run folder. Default: a new one under ./runs.
        resume: Continue the search in `out`.
        **options: The settings of `search`.

    Examples:
        >>> import reflectrl
        >>> from gymnasium.spaces import Box
        >>> spaces = Box(-1, 1, (1,)), Box(-1, 1, (1,))
        >>> with reflectrl.AskTell(spaces, method="cma", episodes=200, heldout_episodes=2) as session:
        ...     for trial in session:
        ...         error = trial.policy.act([1.0])[0] - 0.5
        ...         session.tell([-abs(error) for seed in trial.seeds])
        >>> session.result.heldout_return > -0.1
        True
    """

    result: jobs.Result | None

    @with_settings(SearchSettings)
    def __init__(
        self,
        task: Any,
        *,
        play: Literal["rig", "model", "both"] = "rig",
        out: str | Path | None = None,
        resume: bool = False,
        callback: Callback | None = None,
        **options: Any,
    ) -> None:
        """Begin the search. It takes the arguments of the class, and the settings of `search`.

        Args:
            callback: A function that is called with each `Event` of the run.
        """
        if play not in ("rig", "model", "both"):
            raise InputError("play is 'rig', 'model' or 'both'.")
        if resume and out is None:
            raise InputError("resume=True needs out=, the folder of the run.")
        if play != "model":
            task = Rig(_Spaces(*task) if isinstance(task, tuple) else task, self._wait_for)
        if play != "rig":
            options["model"] = self._caller
        options["task"] = task
        self.result = None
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
        """Return what the search needs next, or None when it has ended and `result` is set.

        Until `tell` is called, the same request is returned again.
        """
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
        """Answer the open request.

        A `Question` takes text. A `Trial` takes a return or a whole episode for each of its seeds, or None if the
        policy failed.
        """
        if self._open is None:
            raise InputError("Nothing was asked. Call ask() first.")
        self._to_search.put(self._open.read(outcome))
        self._open = None
        # Waiting for the next request means that this answer is in the journal when we return.
        self._to_caller.put(self._to_caller.get())

    def close(self) -> None:
        """Stop the search and release the run folder. An unfinished search can be resumed."""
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
        """Hand a request to the caller, and block the search's thread until it is answered."""
        self._to_caller.put(request)
        answer = self._to_search.get()
        if isinstance(answer, _Closed):
            raise answer
        return answer

    def _caller(self, messages: Sequence[dict[str, str]]) -> Any:
        """Act as the search's model, by passing its prompt to the caller."""
        return self._wait_for(Question("\n\n".join(message["content"] for message in messages)))
