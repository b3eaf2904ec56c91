"""One instance of the environment, which is made again whenever it has been lost."""

from collections.abc import Sequence

from reflectrl.errors import InputError
from reflectrl.rollouts.workers.call import Episode
from reflectrl.tasks.hosts import Host, Lost
from reflectrl.tasks.simulator.stepping import Fault, Outcome
from reflectrl.tasks.task import Task

UNMADE = "making"  # the culprit of an episode for which no environment could be made


class Worker:
    def __init__(self, task: Task, timeout: float, here: bool, host: Host | None = None) -> None:
        self.timeout, self.here, self.host = timeout, here, host
        self._task = task
        self._unmade: str | None = None

    @property
    def is_open(self) -> bool:
        return self.host is not None and self.host.is_open

    def opened(self) -> Host:
        if self.host is None or not self.host.is_open:
            self.host = self._task.open(self.timeout, self.here)
        self.host.patience = self.timeout
        return self.host

    def begin(self, episodes: Sequence[Episode], max_steps: int, record: bool) -> None:
        self._episodes, self._unmade = episodes, None
        try:
            host = self.opened()
        except (InputError, Fault) as error:
            self._unmade = str(error).removesuffix(" Check it and its kwargs.").rstrip(".")
            return
        runners: dict[str, int] = {}
        listed = [(runners.setdefault(player.runner, len(runners)), player.params, seed) for player, seed in episodes]
        host.send("play", runners=list(runners), episodes=listed, max_steps=max_steps, record=record)

    def has_news(self) -> bool:
        return self._unmade is not None or self.host is None or self.host.has_news()

    def finish(self) -> dict[int, Outcome]:
        """The outcomes that are known, by their place among the episodes begun. Only the last can be a failure."""
        if self._unmade is not None or self.host is None:
            return {0: Outcome(failure=self._unmade, culprit=UNMADE)}
        try:
            return {place: Outcome(*outcome) for place, outcome in enumerate(self.host.answer())}
        except Fault as fault:
            place = max(self.host.episodes_begun - 1, 0)
            self.close()
            hung = isinstance(fault, Lost) and fault.hung
            limit = ", the limit set by --episode-timeout" if hung else ""
            reason = f"{fault}{limit} (seed {self._episodes[place].seed})"
            return {place: Outcome(failure=reason, culprit="hang" if hung else "crash")}

    def play(self, episode: Episode, max_steps: int, record: bool = False) -> Outcome:
        self.begin([episode], max_steps, record)
        return self.finish()[0]

    def close(self) -> None:
        if self.host:
            self.host.close()
