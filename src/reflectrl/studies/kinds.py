"""What a study needs to know about each job: its methods, which keys apply to them, its measures and its curves."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, get_args

from reflectrl.base.errors import InputError
from reflectrl.jobs import JOBS
from reflectrl.models.costs import Workload
from reflectrl.models.settings import ModelSettings
from reflectrl.policy_search.llm.vectors import TOKENS_PER_NUMBER
from reflectrl.policy_search.settings import NUMERIC_METHODS, VARIANTS, Method
from reflectrl.r3l.settings import PDE_PARTS, R3L_PARTS, TrainSettings
from reflectrl.runs.stored import StoredRun
from reflectrl.runs.user_code import is_factory_reference
from reflectrl.studies.baselines import Algorithm
from reflectrl.studies.functions import Optimiser
from reflectrl.studies.salience import Revision, read_revisions
from reflectrl.tasks.loading import load_task

Curve = list[tuple[int, float]]
MODEL_KEYS = set(ModelSettings.model_fields) - {"max_seconds"}


class Reading(NamedTuple):
    """What is read from one finished run."""

    figures: dict[str, Any]
    curves: dict[str, Curve]  # by the name of the horizontal axis
    revisions: tuple[Revision, ...] = ()
    pairs: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A kind of study. Its keys are the fields of its jobs' settings."""

    methods: dict[str, str]  # the job that runs each method
    task_setting: str = "task"  # the setting that an item of `tasks` gives
    # These make another problem, so they are the same for every method, and a list of them adds rows, not columns.
    task_keys: set[str]
    analysis_keys: set[str] = field(default_factory=set)
    unused_keys: Callable[[dict[str, Any]], set[str]]  # given a run's values, the keys that would not affect it
    need_a_model: tuple[str, ...] = ()  # these methods skip "none" in a list of models
    # A search has no use for the next three, since it plans its own spending once its task is loaded.
    # `check_task` raises `InputError` for a bad task, and returns what identifies it besides the files that it names.
    check_task: Callable[[Any], Any] = lambda settings: None
    episodes: Callable[[Any], int] = lambda settings: 0  # the most that a run plays
    workloads: Callable[[Any], list[Workload]] = lambda settings: []  # its model calls
    one_at_a_time: bool = False  # by default, because each run holds a large network

    read: Callable[[StoredRun], Reading]
    measures: dict[str, str]  # the words for each figure in the tables
    scores: tuple[str, ...]  # the measures on which the methods are compared and tested
    minimises: bool = False
    scores_success: bool = False  # whether the score is a share of episodes, which is sampled at checkpoints
    measures_title: str = "Other measures"
    measures_note: str = ""
    curve_name: str
    curve_note: str = ""


def kind_of(job: str) -> Kind:
    """Return the kind of study that has runs of this job."""
    return KINDS.get(job, SEARCH)


def fields_of(job: str) -> dict[str, Any]:
    """Return the fields of a job's settings, by name."""
    return dict(JOBS[job].load("settings", JOBS[job].settings_class).model_fields)


def _methods_of(job: str) -> dict[str, str]:
    return dict.fromkeys(get_args(fields_of(job)["method"].annotation), job)


def _numbers(run: StoredRun) -> dict[str, Any]:
    """Return the numbers in a run's summary, and why it stopped. The items of a table are named `table:item`."""
    flat: dict[str, Any] = {}
    for key, value in (run.summary or {}).items():
        flat |= {f"{key}:{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
    return {
        key: value
        for key, value in flat.items()
        if isinstance(value, int | float) or key in ("reflector", "stop_reason")
    }


# search, with its baselines and ProPS's test functions

_CRITIC_METHODS = ("r2po", "rep-traj", "three-traj", "always-critic")
_PROMPT_KEYS = {
    "description", "hint", "hints", "optimum", "tau_c", "history", "evidence", "prompt_tokens", "critic_model",
    "critic_base_url", "critic_api_key_env",
}  # fmt: skip
_SEARCH_FIGURES = (
    "heldout_return", "search_return", "best_value", "final_value", "episodes", "steps", "model_calls", "prompt_tokens",
    "completion_tokens", "cost", "found_by", "stop_reason",
)  # fmt: skip


def _unused_by_search(values: dict[str, Any]) -> set[str]:
    method, descends = values["method"], values["method"] in ("gradient-descent", "adam")
    unused = MODEL_KEYS | _PROMPT_KEYS if descends or method in NUMERIC_METHODS else set()
    unused |= set() if descends else {"learning_rate"}
    return unused if method in _CRITIC_METHODS else unused | {"salience_proposals"}


def paper_figures(rewards: list[float]) -> dict[str, float | None]:
    """Return R2PO's measures of one run, from its iteration rewards.

    The paper does not define the stability gap. This is our reading of it.
    """
    if not rewards:
        return dict.fromkeys(("mean_reward", "best_reward", "stability_gap"))
    return {"mean_reward": fmean(rewards), "best_reward": max(rewards), "stability_gap": max(rewards) - fmean(rewards)}


def _search_figures(summary: dict[str, Any]) -> dict[str, Any]:
    figures = {name: summary[name] for name in _SEARCH_FIGURES if name in summary}
    if summary.get("heldout_violation_rate") is not None:
        figures["heldout_violation_rate"] = summary["heldout_violation_rate"]
    if by_scenario := summary.get("heldout_by_scenario"):
        figures["heldout_worst"] = min(by_scenario.values())
        figures |= {f"heldout_return:{name}": mean for name, mean in by_scenario.items()}
    return figures


def _read_search(run: StoredRun) -> Reading:
    entries = list(run.entries("iteration", "candidate", "call", "pair"))
    iterations, pairs = ([one["data"] for one in entries if one["kind"] == kind] for kind in ("iteration", "pair"))
    rewards = [one["reward"] for one in iterations if one.get("reward") is not None]
    curve = [(one["episodes"], one["best"]) for one in iterations if one["best"] is not None]
    # `auto` revises its incumbent, whose mean is over other episodes, so the paper's measures do not apply to it.
    revisions = read_revisions(entries) if run.settings["method"] != "auto" else []
    figures = _search_figures(run.summary or {}) | paper_figures(rewards)
    return Reading(figures, {"episodes": curve}, tuple(revisions), tuple(pairs))


def _function_workloads(settings: Any) -> list[Workload]:
    calls, line = settings.iterations, TOKENS_PER_NUMBER * (settings.dimensions + 1)
    return [Workload(settings, calls, 200 + line * calls // 2, 100 + line)] if settings.method == "props" else []


def _read_function(run: StoredRun) -> Reading:
    curve = [(step["step"], step["best"]) for step in run.data("step")]
    return Reading(_search_figures(run.summary or {}), {"steps": curve})


SEARCH = Kind(
    methods=dict.fromkeys(get_args(Method), "search") | dict.fromkeys(get_args(Algorithm), "baseline"),
    task_keys={"episodes", "max_env_steps", "heldout_episodes", "max_steps", "env_kwargs", "limit", "scenario"}
    | {"failure_return", "python", "dimensions", "threshold"},
    analysis_keys={"threshold", "salience_proposals"},
    unused_keys=_unused_by_search,
    need_a_model=tuple(VARIANTS),
    read=_read_search,
    measures={
        "heldout_return": "held-out return",
        "mean_reward": "mean reward",
        "best_reward": "mean best reward",
        "stability_gap": "stability gap",
        "episodes": "episodes",
        "model_calls": "model calls",
    },
    scores=("heldout_return",),
    measures_title="The papers' measures",
    measures_note="Mean reward averages a run's iteration rewards; mean best reward takes their maximum, which luck "
    "raises; the gap is the difference. A baseline's iteration is 20 training episodes. For auto, cma, ars and random "
    "it is a batch of trial policies, poor ones included, and a run stops once it is solved, so these measures "
    "understate them. Only the held-out return is measured on unseen seeds.",
    curve_name="best mean so far",
    curve_note="These are each method's own estimates, not held-out returns.",
)
FUNCTIONS = replace(
    SEARCH,
    methods=dict.fromkeys(get_args(Optimiser), "function"),
    workloads=_function_workloads,
    read=_read_function,
    measures={"best_value": "best value", "final_value": "final value"},
    scores=("best_value",),
    minimises=True,
    measures_title="Final values",
    curve_name="best value so far",
    curve_note="",
)


# train


def _unused_by_train(values: dict[str, Any]) -> set[str]:
    method = values["method"]
    unused = {key for own, keys in (("r3l", R3L_PARTS), ("pde", PDE_PARTS)) if method != own for key in keys}
    if not TrainSettings.model_construct(**values).reflects:
        unused |= {"probe_episodes", "concurrent_calls"} | ({"reflector"} if method != "pde" else set())
    if method == "raft":
        unused |= {"advantage"}
    if method != "pde" and ("reflector" in unused or not values.get("reflector")):
        unused |= {"base_url", "api_key_env", "max_calls", "max_tokens", "max_cost", "reasoning_effort"}
    return unused


def _check_text_task(settings: TrainSettings) -> Any:
    from reflectrl.r3l.tasks.loading import load_task

    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("A study trains each run in one process. Start it without `accelerate launch`.")
    with closing(load_task(settings)) as task:
        return task.fingerprint()


def _training_episodes(settings: TrainSettings) -> int:
    discovery = settings.rollouts * (1 + settings.rounds * settings.proposals) if settings.method == "pde" else 0
    group = max(settings.group_size, settings.first_tries * (1 + settings.reflects))  # DAPO may redraw it, too
    return discovery + settings.steps * settings.problems * group


def _read_training(run: StoredRun) -> Reading:
    episodes, curves = 0, dict[str, Curve]({"episodes": [], "generated tokens": []})
    for entry in run.entries("prompt_trial", "stretch", "heldout"):
        data = entry["data"]
        if entry["kind"] == "heldout":
            for axis, spent in zip(curves, (episodes, data["generated_tokens"]), strict=True):
                curves[axis].append((spent, data["solved"] / data["problems"]))
        elif entry["kind"] == "stretch":
            episodes += sum(step["counts"].get("episodes", 0) for step in data["steps"])
        else:
            episodes += data["outcome"]["episodes"]
    return Reading(_numbers(run), curves)


TRAIN = Kind(
    methods=_methods_of("train"),
    task_keys={"model", "task_kwargs", "steps", "generated_tokens", "max_turns", "heldout_problems"}
    | {"eval_temperature", "target_success"},
    analysis_keys={"target_success"},
    unused_keys=_unused_by_train,
    check_task=_check_text_task,
    episodes=_training_episodes,
    workloads=lambda settings: JOBS["train"].load("job", "workloads")(settings),
    one_at_a_time=True,
    read=_read_training,
    measures={
        "heldout_after": "held-out success",
        "heldout_by_set": "success on",
        "heldout_before": "before training",
        "steps": "steps",
        "episodes": "episodes",
        "generated_tokens": "generated tokens",
        "flat_groups": "flat groups",
        "retries_helped": "retries that helped",
        "probe:retries": "probe: retries",
        "probe:guided_wins": "probe: guided wins",
        "probe:unguided_wins": "probe: unguided wins",
        "model_calls": "model calls",
    },
    scores=("heldout_after", "heldout_by_set"),
    measures_note="Episodes include retries, and tokens include reflections. In a flat group all rewards are equal.",
    scores_success=True,
    curve_name="held-out success",
    curve_note="A run is scored before and after training, and every eval_every steps.",
)


# reward

_DESIGN_KEYS = MODEL_KEYS | {
    "candidates", "rounds", "tuning", "delta", "noise", "observation_noise", "action_noise", "copies", "agreement",
    "holdout", "code_seconds",
}  # fmt: skip
_LEARNER_KEYS = {
    "env", "heldout_episodes", "updates", "batch_size", "hidden", "learning_rate", "discount", "target_rate",
    "expectile", "beta", "focus", "device",
}  # fmt: skip


def _unused_by_reward(values: dict[str, Any]) -> set[str]:
    unused = set() if values["method"] == "prof" else set(_DESIGN_KEYS)
    if values["method"] == "bc":
        return unused | {"train"}
    return unused if values.get("train") else unused | _LEARNER_KEYS


def _check_logs(settings: Any) -> Any:
    for logs in (settings.data, settings.expert):
        if isinstance(logs, str) and not (logs.startswith("minari:") or Path(logs).exists()):
            raise InputError(f"There is no file {logs}. Check the path, which is relative to the study file.")
    return settings.env and load_task(settings.env).inputs.identity


def _read_reward(run: StoredRun) -> Reading:
    from reflectrl.prof.ranking import Candidate

    scored = [Candidate.from_entry(entry) for entry in run.data("candidate") if "rejection" not in entry]
    best = accumulate((candidate.fitted.score for candidate in scored), max)
    return Reading(_numbers(run), {"programs scored": list(enumerate(best, 1))})


REWARD = Kind(
    methods=_methods_of("reward"),
    task_setting="data",
    task_keys={"expert", "describe", "env", "heldout_episodes", "observation_columns", "action_columns", "encoding"}
    | {"episode_steps", "termination"},
    unused_keys=_unused_by_reward,
    check_task=_check_logs,
    workloads=lambda settings: JOBS["reward"].load("job", "workloads")(settings),
    read=_read_reward,
    measures={
        "score": "dominance score",
        "heldout_score": "score on held-out data",
        "spearman": "rank correlation with the true return",
        "heldout_return": "held-out return",
        "candidates": "programs",
        "model_calls": "model calls",
    },
    scores=("heldout_return", "spearman"),
    measures_note="A dominance score depends on the ranking's settings, so compare only runs that share them.",
    curve_name="best dominance score so far",
)


# explore

_DISCOVERY_KEYS = MODEL_KEYS | {"rounds", "proposals", "rollouts", "evidence"}
_PPO_KEYS = {"learning_rate", "entropy_bonus", "discount", "batch_episodes", "minibatch", "epochs", "eval_every"}


def _unused_by_explore(values: dict[str, Any]) -> set[str]:
    unused = {
        "ppo": _DISCOVERY_KEYS | {"pool", "threshold", "fallback", "original_weight"},
        "discovery-only": _PPO_KEYS | {"fallback", "original_weight"},
        "paraphrase": {"pool"},
    }.get(values["method"], set())
    return unused | _DISCOVERY_KEYS if values.get("pool") and "pool" not in unused else unused


def _check_prompt_task(settings: Any) -> None:
    """Check only the task's name, since making its policy can take minutes."""
    if isinstance(settings.task, str) and settings.task != "demo" and not is_factory_reference(settings.task):
        raise InputError(f"Unknown task '{settings.task}'. Give demo, or a file.py:factory.")


def _read_exploration(run: StoredRun) -> Reading:
    figures = _numbers(run)
    # The weights are frozen during discovery.
    curve = [(spent, figures["heldout_before"]) for spent in sorted({0, figures["discovery_episodes"]})]
    curve += [(stretch["episodes"], stretch["heldout"]) for stretch in run.data("transfer")]
    return Reading(figures, {"episodes": curve})


EXPLORE = Kind(
    methods=_methods_of("explore"),
    task_keys={"episodes", "heldout_episodes", "target_success"},
    analysis_keys={"target_success"},
    unused_keys=_unused_by_explore,
    need_a_model=("pde", "discovery-only", "best-prompt", "paraphrase"),
    check_task=_check_prompt_task,
    episodes=lambda settings: settings.episodes if settings.trains else settings.most_discovery_episodes,
    workloads=lambda settings: JOBS["explore"].load("job", "workloads")(settings),
    one_at_a_time=True,
    read=_read_exploration,
    measures={
        "heldout_after": "held-out success",
        "heldout_before": "before training",
        "heldout_best_prompt": "under the best new prompt",
        "prompts_tried": "prompts tried",
        "pool_size": "prompts that worked",
        "episodes": "episodes",
        "model_calls": "model calls",
    },
    scores=("heldout_after",),
    measures_note="Success is under the original prompt, unless the column says otherwise.",
    scores_success=True,
    curve_name="held-out success",
    curve_note="The episodes include those of discovery.",
)

KINDS = {"search": SEARCH, "function": FUNCTIONS, "train": TRAIN, "reward": REWARD, "explore": EXPLORE}
