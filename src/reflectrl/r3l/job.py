"""`reflectrl train`: score the model, train it, and score it again.

The journal has one `stretch` entry for the steps between two checkpoints.
"""

import shutil
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from logging import getLogger
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.statistics import wilson_interval
from reflectrl.models.adviser import Adviser, Budget, open_adviser
from reflectrl.models.costs import Workload, announce_cost
from reflectrl.models.providers import find_model
from reflectrl.r3l.sections import probe_verdict, rates, reflection_pays
from reflectrl.r3l.settings import DEMO_MODEL, TrainSettings
from reflectrl.r3l.tasks.loading import load_task
from reflectrl.r3l.tasks.problems import READERS
from reflectrl.runs.run import Run
from reflectrl.runs.stored import SUMMARY, StoredRun, update_record

if TYPE_CHECKING:
    from reflectrl.r3l.trainer import Trainer

CHECKPOINT, STATES, EARLIER = "checkpoint", "resume-state", "earlier"
REVISION = 2
TOO_LONG = "outgrew the context and were stopped. Lower --reply-tokens, or allow a longer context."
_log = getLogger(__name__)


def execute(settings: TrainSettings, run: Run) -> dict[str, Any]:
    """Load and check the task and the model, train, and return the run's summary."""
    if settings.reflector is not None:
        find_model(_for_adviser(settings, ""))
    with _sigterm_as_ctrl_c(), _open_trainer(_with_stored_defaults(settings, run), run) as trainer:
        _check_before_spending(trainer)
        summary = Training(trainer, run).execute()
        trainer.together(trainer.stop)
    return summary


def raise_budget(stored: StoredRun, steps: int) -> None:
    """Make this the run's total of steps. The result so far, if there is one, is kept in `earlier/N`."""
    stretches = stored.data("stretch")
    done, summary = stretches[-1]["steps"][-1]["step"] if stretches else 0, stored.summary
    afresh = f"Start a new run from its model, with --model {stored.folder / CHECKPOINT}."
    if steps <= done:
        raise InputError(f"--steps is the run's total, and it has made {done:,} already. Give a larger number.")
    if summary and summary["stop_reason"] != "steps":
        raise InputError(f"This run has spent another of its budgets ({summary['stop_reason']}). {afresh}")
    if stretches and not (stored.folder / stretches[-1]["state"]).exists():
        raise InputError(f"This run has no {STATES} folder, which holds the optimiser's state. {afresh}")
    if summary:
        kept = stored.folder / EARLIER / str(len(list(stored.folder.glob(f"{EARLIER}/*/{SUMMARY}"))) + 1)
        kept.mkdir(parents=True, exist_ok=True)
        if (stored.folder / CHECKPOINT).exists():
            shutil.copytree(stored.folder / CHECKPOINT, kept / CHECKPOINT, dirs_exist_ok=True)
        (stored.folder / SUMMARY).replace(kept / SUMMARY)
    update_record(stored.folder, settings=stored.settings | {"steps": steps})


def assist(settings: TrainSettings) -> NoReturn:
    """Serve the first process of `accelerate launch` until it stops.

    The other processes never write to the run folder.
    """
    with _open_trainer(settings, None) as trainer:
        trainer.follow()
    raise SystemExit(0)


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM, with which schedulers stop a job, as Ctrl-C, unless the caller has a handler."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def _with_stored_defaults(settings: TrainSettings, run: Run) -> TrainSettings:
    """Return the settings that give a stored run the problems that it began with.

    A run with no `revision` stored none for `context`, which then meant no context columns.
    """
    if not run.replaying:
        update_record(run.folder, revision=REVISION)
    elif "revision" not in StoredRun(run.folder).record and Path(str(settings.task)).suffix.lower() in READERS:
        return settings.model_copy(update={"task_kwargs": settings.task_kwargs | {"context": []}})
    return settings


@contextmanager
def _open_trainer(settings: TrainSettings, run: Run | None) -> Iterator["Trainer"]:
    require_extra("train", "torch", "transformers", "llguidance", "peft", "accelerate")
    with closing(load_task(settings)) as task:
        task.try_out(settings.replays)
        # Imported late, so that a fault in the task is reported at once.
        import torch

        from reflectrl.r3l.team import ProcessGroup
        from reflectrl.r3l.trainer import Trainer
        from reflectrl.r3l.weights import Weights

        team, name = ProcessGroup(settings.device), settings.model
        if name == DEMO_MODEL:
            from reflectrl.r3l.tasks.demo_model import demo_model

            name = str(demo_model(run))
        try:
            yield Trainer(task, Weights(name, settings, team), settings, team)
        except torch.OutOfMemoryError:
            raise InputError(
                "The device ran out of memory. Resume with a lower --parallel or --batch-tokens, or with "
                "--gradient-checkpointing. If that is not enough, start a run with --lora-rank."
            ) from None


def _check_before_spending(trainer: "Trainer") -> None:
    """Raise InputError if the first problem does not fit the context, or a grammar or template is faulty."""
    agent, task, settings = trainer.weights.agent, trainer.task, trainer.settings
    state, observation = task.reset(0)
    task.finish(state, 0.0)
    prompt = len(agent.encode((task.rules, observation)))
    if prompt + settings.reply_tokens > agent.context_tokens:
        raise InputError(
            f"The first problem takes {prompt:,} tokens and a reply up to {settings.reply_tokens:,}, but the context "
            f"holds {agent.context_tokens:,}. Lower --reply-tokens, or allow a longer context."
        )
    if task.grammar:
        agent.constraint(task.grammar)
    if settings.reflects:
        trainer.reflector.try_out(observation)
    if trainer.advantage:
        from reflectrl.r3l.episodes import Episode

        made_up: dict[str, Any] = {
            "observations": [observation, ""],
            "replies": ["?"],
            "tokens": [agent.encode_reply("?")],
        }
        wins = [n % 2 == 1 for n in range(settings.group_size)]
        trainer.advantage([Episode(0, "", reward=float(won), solved=won, **made_up) for won in wins])
    if settings.method == "pde":
        from reflectrl.pde.discovery import check_templates

        check_templates(trainer.prompts, task.rules, "")


def _for_adviser(settings: TrainSettings, own_model: str) -> TrainSettings:
    """Return the settings for the reflector or supervisor. PDE's supervisor is by default the untrained model."""
    model = f"local:{own_model}" if settings.reflector is None else settings.reflector
    return settings.model_copy(
        update={"model": model, "temperature": None, "reply_tokens": None, "context_tokens": None}
    )


def workloads(settings: TrainSettings) -> list[Workload]:
    """Return the calls to the reflector or the supervisor, with their rough size."""
    if settings.reflector is None and settings.method != "pde":
        return []
    reflections = settings.steps * settings.problems * settings.first_tries
    calls = _discovery_calls(settings) if settings.method == "pde" else reflections
    advising = _for_adviser(settings, settings.model)
    return [Workload(advising, calls, prompt_tokens=1_500, answer_tokens=settings.reflection_tokens)]


def _discovery_calls(settings: TrainSettings) -> int:
    return 1 + settings.rounds * (settings.proposals + 1)


def _heldout_summary(before: Any, after: Any) -> dict[str, Any]:
    """Return the summary's keys for the held-out scores. Named sets are pooled, and also given one by one."""
    summary = {
        "heldout_before": before and before["solved"] / before["problems"],
        "heldout_after": after and after["solved"] / after["problems"],
        "heldout_ci": after and wilson_interval(after["solved"], after["problems"]),
        "heldout_problems": after["problems"] if after else 0,
        "heldout_reward_before": before and before["reward"],
        "heldout_reward_after": after and after["reward"],
    }
    if after and "sets" in after:
        for key, score in (("heldout_before_by_set", before), ("heldout_by_set", after)):
            summary[key] = {name: each["solved"] / each["problems"] for name, each in score["sets"].items()}
    return summary


class Training:
    """The main process's part of a run: the journal, the calls to another model, and progress and warnings."""

    def __init__(self, trainer: "Trainer", run: Run) -> None:
        self._trainer, self._run, self._settings = trainer, run, trainer.settings
        self._budget = Budget(self._settings, run)
        self._adviser: Adviser | None = None
        self._steps = 0
        self._totals: Counter[str] = Counter()
        self._unloaded: str | None = None  # the journal's latest checkpoint, if it has not been loaded yet
        self._unexported = False  # whether the weights are newer than the checkpoint folder's
        self._warned: set[str] = set()
        self._probe: dict[str, int] | None = None

    def execute(self) -> dict[str, Any]:
        """Train until a budget is spent, with held-out scores before and after, and return the summary."""
        trainer, run, settings = self._trainer, self._run, self._settings
        run.emit("plan", text=self._plan())
        if settings.reflector is not None or settings.method == "pde":
            own_model = trainer.weights.agent.tokenizer.name_or_path
            self._adviser = open_adviser(_for_adviser(settings, own_model), run, budget=self._budget)
            announce_cost(run, *workloads(settings))
        run.recall("task", trainer.task.fingerprint(), lambda: {"train_problems": trainer.task.train_size})
        before = self._evaluate()
        hints = self._discover() if settings.method == "pde" else None
        if settings.reflects and not self._adviser:
            self._probe_reflections()
        after = before
        while not (stop_reason := self._stop_reason()):
            self._replay_earlier_ending()
            self._train_to_checkpoint()
            after = self._evaluate() if settings.eval_every and self._steps % settings.eval_every == 0 else None
        after = after or self._evaluate()
        run.recall("saved", None, self._export)
        return self._summary(before, after, hints, stop_reason)

    def _probe_reflections(self, *advice: Any) -> None:
        """Test whether guidance helps the untrained model. Another model's `advice` is that of the first step."""
        upcoming = self._run.journal.upcoming
        if not self._settings.probe_episodes or (upcoming and upcoming["kind"] != "probe"):  # stored without one
            return
        self._probe = self._run.recall("probe", None, lambda: self._trainer.together(self._trainer.probe, *advice))
        if not reflection_pays(self._probe):
            _log.warning(probe_verdict(self._probe))

    def _replay_earlier_ending(self) -> None:
        """Replay the final score and save that stand mid-journal in a run that was given more steps."""
        journal = self._run.journal
        if journal.upcoming and journal.upcoming["kind"] == "heldout":
            self._evaluate()
        if journal.upcoming and journal.upcoming["kind"] == "saved":
            self._run.recall("saved", None, self._export)

    def _stop_reason(self) -> str | None:
        if spent := self._spent(self._steps, self._totals):
            return spent
        return self._budget.exhausted(calls=int(self._adviser is not None and self._settings.reflects))

    def _spent(self, steps: int, totals: Counter[str]) -> str | None:
        """Return the name of the budget that has run out, if any."""
        limit = self._settings.generated_tokens
        if limit and totals["generated_tokens"] >= limit:
            return "generated_tokens"
        return "steps" if steps >= self._settings.steps else None

    def _train_to_checkpoint(self) -> None:
        """Train up to the next checkpoint.

        With another model as reflector that is one step, so no call is paid twice.
        """
        trainer, run, settings = self._trainer, self._run, self._settings
        advice = self._ask_reflector(self._adviser) if self._adviser and settings.reflects else ()
        if advice and self._steps == 0:
            self._probe_reflections(*advice)

        def train() -> dict[str, Any]:
            self._load_latest_checkpoint()
            steps: list[dict[str, Any]] = []
            totals = self._totals.copy()
            while True:
                steps.append(trainer.together(trainer.step, self._steps + len(steps), *advice))
                self._unexported = True
                done = steps[-1]["step"]
                totals.update(steps[-1]["counts"])
                self._show(steps[-1], totals)
                pause = any(every and done % every == 0 for every in (settings.save_every, settings.eval_every))
                # Reading the clock does not harm resuming, since the journal records where these steps ended.
                is_late = settings.max_seconds is not None and run.seconds >= settings.max_seconds
                if advice or pause or is_late or done == 1 or self._spent(done, totals):
                    break
            examples = [{"step": step["step"], **example} for step in steps if (example := step.pop("example"))]
            shown = max(reversed(examples), key=lambda e: e.get("retry_reward", 0) - e["base_reward"] > 0)
            state = f"{STATES}/step-{done}.safetensors"
            trainer.together(trainer.save, str(run.folder / state))
            self._export()
            return {"steps": steps, "example": shown, "state": state}

        replayed = run.replaying
        try:
            stretch = run.recall("stretch", self._steps, train)
        except KeyboardInterrupt:
            if self._unexported and trainer.team.size == 1:  # the processes with the other shards may be gone
                _log.warning("Saving the model as it is now in %s.", run.folder / CHECKPOINT)
                self._export()
            raise
        self._steps = stretch["steps"][-1]["step"]
        for step in stretch["steps"]:
            self._totals.update(step["counts"])
        if replayed:
            self._unloaded = stretch["state"]
            return
        for older in set((run.folder / STATES).iterdir()) - {run.folder / stretch["state"]}:
            older.unlink()
        self._warn()

    def _ask_reflector(self, adviser: Adviser) -> tuple[Any, ...]:
        """Play the next step's base episodes, and return them with the other model's reports on them."""
        from reflectrl.r3l.episodes import Episode
        from reflectrl.r3l.groups import deserves_reflection

        trainer = self._trainer

        def attempt() -> dict[str, Any]:
            self._load_latest_checkpoint()
            return {"groups": trainer.together(trainer.attempt, self._steps)}

        played = self._run.recall("attempts", self._steps, attempt)["groups"]
        bases = [[Episode(**episode) for episode in group] for group in played]
        chosen = [episode for group in bases for episode in group if deserves_reflection(episode, self._settings)]
        reports = dict(zip((episode.seed for episode in chosen), trainer.reflector.ask(adviser, chosen), strict=True))
        return played, [[reports.get(episode.seed) for episode in group] for group in bases]

    def _discover(self) -> list[str]:
        """Run PDE's discovery, and return the hints that join the pool."""
        from reflectrl.pde.discovery import admitted
        from reflectrl.r3l.trainer import discover_hints

        assert self._adviser is not None
        if self._settings.model == DEMO_MODEL:
            _log.warning("The demo's tiny model cannot read hints. To see PDE work, give a real --model.")
        trials = discover_hints(self._trainer, self._adviser, self._run)
        for trial in trials:
            self._totals.update(episodes=trial.outcome.episodes, generated_tokens=trial.outcome.steps)
        pool = admitted(trials)
        if self._settings.best_hint:
            pool = sorted(pool, key=lambda trial: -trial.success_rate)[:1]
        hints = [trial.prompt for trial in pool]
        if not hints:
            _log.warning("No hint led to a success, so the pool is empty and this run is plain GRPO.")
        self._trainer.together(self._trainer.use_hints, hints)
        return hints

    def _evaluate(self) -> dict[str, Any] | None:
        """Return the held-out score at the current step, or None if there are no held-out problems."""
        trainer = self._trainer
        if not (self._settings.heldout_problems and trainer.task.heldout_size):
            return None

        def evaluate() -> dict[str, Any]:
            self._load_latest_checkpoint()
            position = {"step": self._steps, "generated_tokens": self._totals["generated_tokens"]}
            return position | trainer.together(trainer.evaluate)

        score = self._run.recall("heldout", self._steps, evaluate)
        if score.get("too_long"):
            self._warn_once(f"Some held-out episodes {TOO_LONG}")
        self._run.progress("held-out", self._steps, self._settings.steps, success=score["solved"] / score["problems"])
        return score

    def _export(self) -> dict[str, Any]:
        self._load_latest_checkpoint()
        self._trainer.together(self._trainer.export, str(self._run.folder / CHECKPOINT))
        self._unexported = False
        return {"folder": CHECKPOINT}

    def _load_latest_checkpoint(self) -> None:
        """Load the journal's latest checkpoint, if replaying has left the weights behind it."""
        if self._unloaded:
            self._trainer.together(self._trainer.load, str(self._run.folder.resolve() / self._unloaded))
            self._unloaded = None

    def _show(self, step: dict[str, Any], totals: Counter[str]) -> None:
        shares = rates(Counter(step["counts"]))
        self._run.progress(
            "training",
            step["step"],
            self._settings.steps,
            success=shares["success"],
            flat_groups=shares["flat_groups"],
            retries_helped=shares["retries_helped"],
            tokens_saved=f"{totals['tokens_saved']:,}" if self._settings.replays else None,
            alpha=step["alpha"],
        )

    def _warn(self) -> None:
        settings, totals = self._settings, self._totals
        faults = {
            "Every group so far had equal rewards, so nothing tells good episodes from bad. Try a stronger model, "
            "easier or harder problems, or a larger --group-size.": totals["flat_groups"] == totals["groups"],
            f"Some training episodes {TOO_LONG}": totals["too_long"] > 0,
            "Some episodes earned more than 1, or 1 without being solved, so their groups get advantages that do not "
            "depend on the scale. Without `solved`, every total of 1 or more counts as a success.": totals["overpaid"]
            > 0
            and (settings.method, settings.rule, settings.amplify) == ("r3l", "code", True),
            "Most replies were cut off. Raise --reply-tokens.": 2 * totals["cut_off"] > totals["replies"],
            "Most episodes got no valid reflection. Raise --reflection-tokens or --context-tokens, or give a "
            "--reflector.": settings.method == "r3l"
            and settings.retry
            and 2 * totals["valid_reflections"] < totals["first_tries"],
        }
        for message, found in faults.items():
            if found:
                self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message)

    def _plan(self) -> str:
        settings, trainer = self._settings, self._trainer
        weights = sum(weight.numel() for weight in trainer.weights.trained.values())
        text = (
            f"{settings.method} trains {weights:,} weights of {settings.model} on {trainer.team.device}: up to "
            f"{settings.steps:,} steps of {settings.problems} problems with {settings.group_size} episodes each."
        )
        if settings.method == "pde":
            text += f" Discovery comes first, with about {_discovery_calls(settings):,} model calls."
        elif settings.reflector is not None:
            text += f" The reflector gets up to {settings.problems * settings.first_tries:,} episodes a step."
        return text

    def _summary(self, before: Any, after: Any, hints: list[str] | None, stop_reason: str) -> dict[str, Any]:
        settings, totals, shares = self._settings, self._totals, rates(self._totals)
        return {
            "task": self._trainer.task.name,
            "method": settings.method,
            "model": settings.model,
            "seed": settings.seed,
            **_heldout_summary(before, after),
            "steps": self._steps,
            "episodes": totals["episodes"],
            "generated_tokens": totals["generated_tokens"],
            "reflection_tokens": totals["reflection_tokens"],
            "tokens_saved": totals["tokens_saved"],
            "flat_groups": shares["flat_groups"],
            "retries_helped": shares["retries_helped"],
            **({"probe": self._probe} if self._probe else {}),
            **({} if hints is None else {"hints": len(hints)}),
            **({"reflector": self._adviser.name, **self._budget.summary()} if self._adviser else {}),
            "checkpoint": str(self._run.folder / CHECKPOINT),
            "stop_reason": stop_reason,
        }
