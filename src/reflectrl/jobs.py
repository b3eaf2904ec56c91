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
from reflectrl.runs.stored import SUMMARY, StoredRun, discard_unused, fresh_folder, locked, write_record

if TYPE_CHECKING:
    from reflectrl.policies.policy import Policy

# Settings that say where work is done, not what is done, and so may change when a run is resumed.
MOVABLE_SETTINGS = frozenset(
    {"base_url", "api_key_env", "critic_base_url", "critic_api_key_env", "timeout", "workers", "ray", "device"}
    | {"python", "parallel", "batch_tokens", "gradient_checkpointing"}
)
RAISABLE_BUDGETS = {"search": "episodes", "train": "steps"}


@dataclass(frozen=True)
class Job:
    """A package with `settings.py`, `job.py` (`execute(settings, run) -> summary`) and `sections.py`."""

    package: str
    settings_class: str
    outputs: tuple[str, ...]  # what it writes into the run folder
    page: str = ""  # the module with `sections`, if that is not the package's own

    def load(self, module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"reflectrl.{self.package}.{module}"), name)

    def sections(self, run: StoredRun, **plant: Any) -> Any:
        """The content of the run's report."""
        return importlib.import_module(f"reflectrl.{self.page or f'{self.package}.sections'}").sections(run, **plant)

    def parse(self, values: dict[str, Any]) -> Settings:
        settings: Settings = self.load("settings", self.settings_class).parse(**values)
        return settings


JOBS = {
    "search": Job("policy_search", "SearchSettings", ("policy.json", "earlier"), "reports.search_page"),
    "reward": Job("prof", "RewardSettings", ("reward.py", "relabelled.npz", "policy.json", "checkpoints")),
    "explore": Job("pde", "ExploreSettings", ("pool.json", "policy.safetensors", "frames", "checkpoints")),
    "train": Job("r3l", "TrainSettings", ("checkpoint", "resume-state", "earlier")),
    # Only studies start these.
    "baseline": Job("studies.baselines", "BaselineSettings", ()),
    "function": Job("studies.functions", "FunctionSettings", ()),
    "salience": Job("studies.salience", "SalienceSettings", ()),
}


@dataclass(frozen=True)
class Result:
    """A finished run. Each key of `summary` is an attribute too, as in `result.heldout_return`."""

    folder: Path
    summary: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["summary"][name]
        except KeyError:
            raise AttributeError(f"The summary has no '{name}'.") from None

    @property
    def policy(self) -> "Policy":
        """The policy that a search found."""
        from reflectrl.policies.storage import load_policy

        return load_policy(self.folder)


def start(job: str, values: dict[str, Any], out: str | Path | None, callback: Callback | None) -> Result:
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
    """Finish an interrupted run, repeating no finished call. A finished run is returned as it is.

    Pass again whatever was a Python object (`task=env`, `model=function`). Settings that only say where the
    work is done, such as `base_url` and `workers`, may be changed, and so may the folder of the task's file.
    `episodes` gives a search a larger total budget, and `steps` a training run, even a finished one.
    """
    if Path(folder, "study.json").exists():
        raise InputError(f"{folder} is a study. Go on by running `reflectrl study FILE --out {folder}` again.")
    stored = StoredRun(folder)
    job, is_search = JOBS[stored.job], stored.job == "search"
    budget = RAISABLE_BUDGETS.get(stored.job, "")
    more = changes.get(budget) not in (None, stored.settings.get(budget))
    if stored.summary is not None and not more:
        if is_search:
            job.load("stages", "restore")(stored)
            for warning in job.load("problem", "changes")(stored):
                getLogger(__name__).warning(warning)
        return Result(stored.folder, stored.summary)
    objects = {key for key, value in stored.settings.items() if str(value).startswith(PYTHON_OBJECT)}
    if missing := sorted(objects - changes.keys()):
        arguments = ", ".join(f"{key}=..." for key in missing)
        raise InputError(
            f"This run was given Python objects. Resume it in Python: reflectrl.resume('{folder}', {arguments})."
        )
    settings = job.parse(stored.settings | changes | ({"iterations": None} if more and is_search else {}))
    recorded = settings.model_dump(mode="json")
    for key in changes.keys() - objects - MOVABLE_SETTINGS - ({budget} if more else set()):
        has_moved = key == "task" and Path(recorded[key]).name == Path(stored.settings[key]).name
        if recorded[key] != stored.settings.get(key) and not has_moved:
            raise InputError(f"'{key}' cannot change when a run is resumed. Leave it out, or start a new run.")
    _assist_if_not_first(stored.job, settings)
    with locked(stored.folder):
        if more:
            try:
                job.load("stages" if is_search else "job", "raise_budget")(stored, recorded[budget])
            except OSError as error:
                raise RunError(f"Cannot write to {folder}: {error.strerror}. Make room, then try again.") from error
        return _execute(job, settings, stored.folder, callback)


def _assist_if_not_first(job: str, settings: Settings) -> None:
    """Under `accelerate launch` the first process owns the folder. The others serve it, then exit."""
    if job == "train" and os.environ.get("RANK", "0") != "0":
        JOBS[job].load("job", "assist")(settings)


def _execute(job: Job, settings: Settings, folder: Path, callback: Callback | None) -> Result:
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
    if callback:
        callback(Event("finished", summary))
    return Result(folder, summary)
