"""Starting and resuming jobs. A job's package is imported only when it runs."""

import importlib
import os
from contextlib import closing
from dataclasses import dataclass
from logging import getLogger
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reflectrl.base.errors import InputError, RunError, command
from reflectrl.base.files import write_json
from reflectrl.runs.credentials import refuse_keys, refuse_keys_in_task_file
from reflectrl.runs.run import Callback, Event, Run
from reflectrl.runs.settings import PYTHON_OBJECT, Settings
from reflectrl.runs.stored import SUMMARY, StoredRun, discard_unused, fresh_folder, locked, update_record, write_record

if TYPE_CHECKING:
    from reflectrl.policies.policy import Policy

# Settings that say where work is done, not what is done, and so may change when a run is resumed.
MOVABLE_SETTINGS = frozenset(
    {"base_url", "api_key_env", "critic_base_url", "critic_api_key_env", "timeout", "workers", "ray", "device"}
    | {"python", "parallel", "batch_tokens", "gradient_checkpointing", "concurrent_calls"}
)
RAISABLE_BUDGETS = {"search": "episodes", "train": "steps"}


@dataclass(frozen=True)
class Job:
    """A kind of run, and the package that implements it.

    The package has `settings.py`, `job.py` with `execute(settings, run) -> summary`, and `sections.py` for the report.
    """

    package: str
    settings_class: str
    outputs: tuple[str, ...]  # what it writes into the run folder
    page: str = ""  # the module with `sections`, if that is not the package's own
    single_module: str = ""  # a small job has all three parts in this one module of the package

    def load(self, module: str, name: str) -> Any:
        """Import a module of the job's package, and return one of its names."""
        return getattr(importlib.import_module(f"reflectrl.{self.package}.{self.single_module or module}"), name)

    def sections(self, run: StoredRun, **plant: Any) -> Any:
        """Return the content of the run's report."""
        module = self.page or f"{self.package}.{self.single_module or 'sections'}"
        return importlib.import_module(f"reflectrl.{module}").sections(run, **plant)

    def parse(self, values: dict[str, Any]) -> Settings:
        """Validate `values` as the job's settings."""
        settings: Settings = self.load("settings", self.settings_class).parse(**values)
        return settings


JOBS = {
    "search": Job("policy_search", "SearchSettings", ("policy.json", "earlier"), "reports.search_page"),
    "reward": Job("prof", "RewardSettings", ("reward.py", "relabelled.npz", "policy.json", "checkpoints")),
    "explore": Job("pde", "ExploreSettings", ("pool.json", "policy.safetensors", "frames", "checkpoints")),
    "train": Job("r3l", "TrainSettings", ("checkpoint", "resume-state", "earlier")),
    # Only studies start these.
    "baseline": Job("studies", "BaselineSettings", (), single_module="baselines"),
    "function": Job("studies", "FunctionSettings", (), single_module="functions"),
    "salience": Job("studies", "SalienceSettings", (), single_module="salience"),
}


class _SummaryKeys:
    """The types of the main keys of a summary, which `Result` offers as attributes."""

    task: str
    method: str
    model: str
    seed: int
    episodes: int
    steps: int
    stop_reason: str
    model_calls: int
    prompt_tokens: int
    completion_tokens: int
    cost: float | None
    model_failure: str
    heldout_ci: list[float] | None
    heldout_return: float | None
    heldout_violation_rate: float | None
    warnings: list[str]
    program: str | None
    constants: dict[str, float] | None
    params: list[float]
    protections: list[str]
    margins: dict[str, Any] | None
    score: float
    heldout_before: float | None
    heldout_after: float | None
    best_prompt: str | None
    checkpoint: str


@dataclass(frozen=True)
class Result(_SummaryKeys):
    """A finished run or study.

    Each key of `summary` is also an attribute. The main ones are listed here, and a key that the job does not write
    raises `AttributeError`.

    Attributes:
        folder: The run folder.
        summary: The contents of summary.json, which is also what `--json` prints.
        task: The name of the task.
        method: The method that was used.
        model: The name of the model, or `none`.
        seed: The random seed.
        episodes: The number of episodes that were spent, without the held-out ones. For `design_reward`, the number in
            the logs.
        steps: The number of simulator steps. For `train`, the number of batches.
        stop_reason: The budget or condition that ended the run.
        model_calls: The number of model calls.
        prompt_tokens: The number of tokens in all prompts.
        completion_tokens: The number of tokens in all replies.
        cost: The cost of the model calls, or None if no price is given or listed.
        model_failure: Why no reply of the model was usable. The summary has this key only then.
        heldout_ci: The 95% interval of `heldout_return`, or of `heldout_after`.
        heldout_return: The policy's mean return on fresh episodes, or None if it was not scored.
        heldout_violation_rate: The share of those episodes that broke a limit, or None if there are no limits.
        warnings: What to know before trusting the result of a search.
        program: The source of the program that a search found, or None for another class of policy.
        constants: The program's tuned constants, by name.
        params: The parameters of the policy that a search found.
        protections: The protections of the start, which the search kept.
        margins: The margins that a search asked for and how its result did in each case, or None if they were off.
        score: The dominance score of the reward that `design_reward` chose, from 0 to 1.
        heldout_before: The success rate before `train` or `explore`.
        heldout_after: The success rate after `train` or `explore`.
        best_prompt: The most successful prompt that `explore` found, or None.
        checkpoint: The folder of the model that `train` saved.

    Examples:
        >>> result = reflectrl.resume("runs/pole")
        >>> low, high = result.heldout_ci
        >>> low <= result.heldout_return <= high
        True
        >>> result.summary["stop_reason"] == result.stop_reason
        True
    """

    folder: Path
    summary: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["summary"][name]
        except KeyError:
            raise AttributeError(f"The summary has no '{name}'.") from None

    @property
    def policy(self) -> "Policy":
        """The policy that a search found, or that `design_reward` trained."""
        from reflectrl.policies.storage import load_policy

        return load_policy(self.folder)


def start(job: str, values: dict[str, Any], out: str | Path | None, callback: Callback | None) -> Result:
    """Run a job in a new run folder. If bad input stops it before it spends anything, the folder is removed."""
    settings = JOBS[job].parse(values)
    recorded = settings.model_dump(mode="json")
    refuse_keys(recorded)
    refuse_keys_in_task_file(getattr(values.get("task"), "task", recorded.get("task")))  # a rig holds its task
    _assist_if_not_first(job, settings)
    folder = fresh_folder(job) if out is None else Path(out).expanduser()
    with locked(folder):
        try:
            write_record(folder, job, recorded, JOBS[job].outputs)
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {error.strerror}. Make room, or choose another --out."
            ) from None
        try:
            return _execute(JOBS[job], settings, folder, callback)
        except InputError:
            if all(entry["kind"] == "model" for entry in StoredRun(folder).entries()):
                discard_unused(folder)
            raise


def resume(folder: str | Path, *, callback: Callback | None = None, **changes: Any) -> Result:
    """Run a stored job again from its journal, with `changes` to its settings. See `reflectrl.resume`."""
    if Path(folder, "study.json").exists():
        raise InputError(f"{folder} is a study. Go on by running `reflectrl study FILE --out {folder}` again.")
    stored = StoredRun(folder)
    job, is_search = JOBS[stored.job], stored.job == "search"
    budget = RAISABLE_BUDGETS.get(stored.job, "")
    more = changes.get(budget) not in (None, stored.settings.get(budget))
    if stored.summary is not None and not more:
        if changes.get("reply_tokens") not in (None, stored.settings.get("reply_tokens")):
            getLogger(__name__).warning("This run has finished, so --reply-tokens comes too late. Start a new run.")
        if is_search:
            job.load("warm_start", "restore")(stored)
            from reflectrl.evaluation.problem import changes as changed_inputs

            for warning in changed_inputs(stored):
                getLogger(__name__).warning(warning)
        return Result(stored.folder, stored.summary)
    objects = {key for key, value in stored.settings.items() if str(value).startswith(PYTHON_OBJECT)}
    if missing := sorted(objects - changes.keys()):
        arguments = ", ".join(f"{key}=..." for key in missing)
        raise InputError(
            f"This run was given Python objects. Resume it in Python: reflectrl.resume({str(folder)!r}, {arguments})."
        )
    settings = job.parse(stored.settings | changes | ({"iterations": None} if more and is_search else {}))
    recorded = settings.model_dump(mode="json")
    # The cap on a reply affects only the calls to come, except in `train`, where it is the trained model's.
    cap = {key: recorded[key] for key in changes.keys() & {"reply_tokens"} if stored.job != "train"}
    for key in changes.keys() - objects - MOVABLE_SETTINGS - cap.keys() - ({budget} if more else set()):
        has_moved = key == "task" and Path(recorded[key]).name == Path(stored.settings[key]).name
        if recorded[key] != stored.settings.get(key) and not has_moved:
            raise InputError(f"'{key}' cannot change when a run is resumed. Leave it out, or start a new run.")
    _assist_if_not_first(stored.job, settings)
    with locked(stored.folder):
        if more:
            try:
                job.load("warm_start" if is_search else "job", "raise_budget")(stored, recorded[budget])
            except OSError as error:
                raise RunError(f"Cannot write to {folder}: {error.strerror}. Make room, then try again.") from error
        if cap:
            update_record(stored.folder, settings=StoredRun(folder).settings | cap)
        return _execute(job, settings, stored.folder, callback)


def _assist_if_not_first(job: str, settings: Settings) -> None:
    """In every process of `accelerate launch` but the first, which owns the folder, help to train and then exit."""
    if job == "train" and os.environ.get("RANK", "0") != "0":
        JOBS[job].load("job", "assist")(settings)


def _execute(job: Job, settings: Settings, folder: Path, callback: Callback | None) -> Result:
    """Run the job and store its summary. Errors are raised with a remedy."""
    # Torch's idle threads spin by default, which makes it many times slower beside any other busy process.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    remedy = f"Nothing is lost: go on with `{command('resume', folder)}`."
    if callback:
        callback(Event("opened", {"folder": str(folder)}))
    try:
        run = Run(folder, callback)
        with closing(run.journal), run.closing:
            summary = job.load("job", "execute")(settings, run)
        write_json(folder / SUMMARY, summary)
    except RunError as error:
        raise RunError(f"{error} {remedy}") from error
    except OSError as error:
        raise RunError(f"The system refused the run: {error}. Check disk space and permissions. {remedy}") from error
    except (KeyError, TypeError) as error:
        if not run.last_replayed:
            raise
        raise InputError(
            f"Line {run.last_replayed} of {run.journal.path}, or one just before it, is damaged ({error!r}). Restore "
            "the file from a backup, or delete that line and all after it to go on from there."
        ) from None
    if failure := summary.get("model_failure"):
        getLogger(__name__).warning(failure, extra={"in_summary": True})
    if callback:
        callback(Event("finished", summary))
    return Result(folder, summary)
