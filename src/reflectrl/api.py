"""The public functions of reflectrl. Each docstring is the function's page in the reference.

A keyword argument is the command's flag of the same name, with `_` for `-`. The work is done by other packages, which
are imported only when they are called. After changing a signature, a docstring or a setting, run
scripts/write_stubs.py, which writes the api.pyi that editors read.

`with_settings` replaces a function's `**settings`, `**changes` or `**options` with the fields of the class that it is
given. The options say which plant a finished policy is played on: the task, its limits and its scenarios.
"""

from __future__ import annotations

from logging import getLogger
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from reflectrl import jobs
from reflectrl.base.errors import InputError
from reflectrl.models.settings import ModelSettings
from reflectrl.options import ModelCheckOptions, ReportOptions, ResumeOptions, ScoringOptions
from reflectrl.pde.settings import ExploreSettings
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.prof.settings import RewardSettings
from reflectrl.r3l.settings import TrainSettings
from reflectrl.runs.settings import with_settings

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence  # noqa: F401  (for `Accepts` and the stub)

    from reflectrl.jobs import Result
    from reflectrl.pde.task import PromptTask
    from reflectrl.policies.policy import Policy
    from reflectrl.policy_search.proposer import Proposer  # noqa: F401
    from reflectrl.runs.run import Event


class Environment(Protocol):
    """Any object with `reset` and `step`, such as a Gymnasium environment or a text task for `train`."""

    def reset(self, *args: Any, **kwargs: Any) -> Any: ...

    def step(self, *args: Any, **kwargs: Any) -> Any: ...


@with_settings(SearchSettings)
def search(
    task: str | Path | Environment | Callable[..., Environment],
    *,
    out: str | Path | None = None,
    callback: Callable[[Event], object] | None = None,
    **settings: Any,
) -> Result:
    """Search for a small, readable policy for a simulator, and score it on held-out episodes.

    Every episode and model call is written to the run folder as it ends, so `resume` can finish an interrupted
    search. A setting that is left out takes its value from the task file, if that has one.

    Args:
        task: A catalogue name, a Gymnasium id, `file.py:factory`, a TOML task file, an environment, or a function
            that makes one.
        out: The run folder. Default: a new one under ./runs.
        callback: A function that is called with each `Event` of the run.

    Returns:
        The finished run. `policy` is the best policy, `heldout_return` its mean return on fresh episodes, and
        `heldout_ci` the 95% interval of that mean.

    Raises:
        InputError: A setting or the task is wrong. Both are checked before anything is spent.
        RunError: The simulator, the model's server or the disk failed. The run can be resumed.

    Examples:
        >>> result = reflectrl.search("CartPole-v1", model="none", episodes=300, out="runs/cartpole")
        >>> result.heldout_return > 400
        True
        >>> result.policy.act([0.0, 0.0, 0.1, 1.0]) in (0, 1)
        True
    """
    return jobs.start("search", {"task": task, **settings}, out, callback)


@with_settings(RewardSettings)
def design_reward(
    data: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    callback: Callable[[Event], object] | None = None,
    **settings: Any,
) -> Result:
    """Write a reward function from logs that have no rewards, and from at least one good episode.

    The method is PROF, a framework for reward code preference optimisation. The model writes candidates, which are
    ranked by their dominance score: how often they prefer the expert to the logged episodes, and to noisy copies of
    the expert. The run folder gets the best as `reward.py`, and the logs with its rewards as `relabelled.npz`.

    Args:
        data: The logs, as an NPZ, HDF5 or CSV file, `minari:ID`, a Minari folder, or a dict of arrays.
        out: The run folder. Default: a new one under ./runs.
        callback: A function that is called with each `Event` of the run.

    Returns:
        The finished run. `score` is the best reward's dominance score, from 0 to 1. With `train`, `policy` is the
        trained policy, and with `env` as well, `heldout_return` is its mean return.

    Raises:
        InputError: A setting or a file is wrong. Both are checked before the model is called.
        RunError: The model's server or the disk failed. The run can be resumed.

    Examples:
        >>> logs = reflectrl.record("runs/pole", out="logs", episodes=10)
        >>> result = reflectrl.design_reward(
        ...     "logs/data.npz", expert="logs/expert.npz", describe="logs/task.md", model=my_model, rounds=0, copies=100
        ... )
        >>> "def reward(" in (result.folder / "reward.py").read_text()
        True
    """
    return jobs.start("reward", {"data": data, **settings}, out, callback)


@with_settings(ExploreSettings)
def explore(
    task: str | PromptTask | Callable[[], PromptTask],
    *,
    out: str | Path | None = None,
    callback: Callable[[Event], object] | None = None,
    **settings: Any,
) -> Result:
    """Find prompts under which a failing policy succeeds, then train it to succeed under its original prompt.

    The method is prompt-driven exploration (PDE).

    Args:
        task: `demo`, `file.py:factory`, a `PromptTask`, or a function that returns one.
        out: The run folder. Default: a new one under ./runs.
        callback: A function that is called with each `Event` of the run.

    Returns:
        The finished run. `best_prompt` is the prompt that succeeded most often. `heldout_before` and `heldout_after`
        are the success rates under the original prompt, before and after training.

    Raises:
        InputError: A setting or the task is wrong. Both are checked before the model is called.
        RunError: The environment, the model's server or the disk failed. The run can be resumed.

    Examples:
        >>> import gymnasium
        >>> def policy(observation, prompt):
        ...     return 2 if "right" in prompt else 0
        >>> lake = gymnasium.make("FrozenLake-v1", desc=["SFG"], is_slippery=False)
        >>> task = reflectrl.PromptTask(lake, policy, "reach the goal", max_steps=5)
        >>> result = reflectrl.explore(task, model=my_model, method="discovery-only", rounds=1, proposals=1)
        >>> result.heldout_before, result.best_prompt, result.heldout_best_prompt
        (0.0, 'walk to the right', 1.0)
    """
    return jobs.start("explore", {"task": task, **settings}, out, callback)


@with_settings(TrainSettings)
def train(
    task: str | Path | Environment | Callable[..., Environment],
    *,
    out: str | Path | None = None,
    callback: Callable[[Event], object] | None = None,
    **settings: Any,
) -> Result:
    """Fine-tune a language-model agent on a text task, by reflecting on its episodes and retrying them.

    The method is reflect-then-retry reinforcement learning (R3L).

    Args:
        task: `demo`, `countdown`, `scienceworld`, `searcher`, a JSONL or CSV file of problems and answers,
            `file.py:factory`, a text task, or a function that makes one.
        out: The run folder. Default: a new one under ./runs.
        callback: A function that is called with each `Event` of the run.

    Returns:
        The finished run. `heldout_before` and `heldout_after` are the shares of held-out problems that were solved,
        and `checkpoint` is the folder of the trained model, which `transformers` loads.

    Raises:
        InputError: A setting, the task or the model is wrong. All are checked before training begins.
        RunError: The task, the device or the disk failed. The run can be resumed.

    Examples:
        >>> result = reflectrl.train(
        ...     "countdown", model="my-model", method="grpo", steps=1, problems=2, reply_tokens=8, heldout_problems=4
        ... )
        >>> (result.folder / "checkpoint" / "config.json").exists()
        True
    """
    return jobs.start("train", {"task": task, **settings}, out, callback)


@with_settings(ResumeOptions)
def resume(folder: str | Path, *, callback: Callable[[Event], object] | None = None, **changes: Any) -> Result:
    """Finish an interrupted run without repeating a finished episode or call. A finished run is returned as it is.

    A task, method, model or data set that was given as a Python object is not stored, so pass it again. `episodes` or
    `steps` raises the budget, even of a finished run. Only these other settings may change: `base_url`, `api_key_env`,
    `critic_base_url`, `critic_api_key_env`, `timeout`, `reply_tokens`, `python`, `workers`, `ray`, `device`,
    `parallel`, `batch_tokens`, `gradient_checkpointing` and `concurrent_calls`.

    Args:
        folder: The run folder.
        callback: A function that is called with each `Event` of the run, including those already in its journal.

    Returns:
        The finished run.

    Raises:
        InputError: The folder holds no run, an object is missing, or a setting was given that cannot change.
        RunError: The run failed again. It can still be resumed.

    Examples:
        >>> reflectrl.resume("runs/pole").task
        'CartPole'
    """
    return jobs.resume(folder, callback=callback, **changes)


@with_settings(ScoringOptions)
def evaluate(
    folder: str | Path,
    *,
    episodes: int = 100,
    seed: int = 0,
    trace: str | Path | None = None,
    video: str | Path | None = None,
    stress: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score the policy of a search, or your own controller, on fresh episodes.

    Args:
        folder: The run folder of a search, or a controller's .py file.
        episodes: The number of episodes in each scenario.
        seed: The seed of the first episode. Episode i starts from `reset(seed=seed + i)`.
        trace: Also write every step into this CSV file.
        video: Also draw the first episode into this GIF file.
        stress: Also run the stress test, on the first 10 episodes' seeds, and give its figures under `stress`.

    Returns:
        The score, with the keys that `reflectrl eval --json` prints. `mean_return` has the 95% interval `ci`,
        `returns` has each episode's return, and `violation_rate` is the share of episodes that broke a limit.

    Raises:
        InputError: The policy cannot be loaded, does not fit the task, or has no score because its episodes failed.

    Examples:
        >>> score = reflectrl.evaluate("runs/pole", episodes=5, limit="abs(obs[0]) <= 3")
        >>> len(score["returns"]), score["violation_rate"]
        (5, 0.0)
    """
    from reflectrl.evaluation import commands

    return commands.evaluate(folder, episodes=episodes, seed=seed, trace=trace, video=video, stress=stress, **options)


@with_settings(ScoringOptions)
def compare(
    a: str | Path, b: str | Path, *, episodes: int = 100, seed: int = 0, stress: bool = False, **options: Any
) -> dict[str, Any]:
    """Play two policies on the same seeds, and say which is better.

    Fewer failures of the simulator count first, then keeping the limits, then the return.

    Args:
        a: The run folder of a search, or a controller's .py file.
        b: Another run folder or controller file.
        episodes: The number of episodes in each scenario.
        seed: The seed of the first episode. Episode i starts from `reset(seed=seed + i)`.
        stress: Also run the stress test on both, and give its figures under `stress` in each score.

    Returns:
        The comparison, with the keys that `reflectrl compare --json` prints. `verdict` is a sentence, `difference` is
        the mean return of `a` less that of `b`, and `ci` is its 95% interval. `a` and `b` hold the two scores.

    Raises:
        InputError: A policy cannot be loaded, or the two have no plant in common and no `task` was given.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("left.py").write_text("def act(obs, memory): return 0")
        >>> comparison = reflectrl.compare("runs/pole", "left.py", episodes=20)
        >>> comparison["verdict"]
        'runs/pole is better, by ...'
    """
    from reflectrl.evaluation import commands

    return commands.compare(a, b, episodes=episodes, seed=seed, stress=stress, **options)


@with_settings(ScoringOptions)
def export(
    folder: str | Path,
    *,
    out: str | Path | None = None,
    wrapper: bool = False,
    precision: Literal["double", "float"] = "double",
    prefix: str = "policy",
    episodes: int | None = None,
    **options: Any,
) -> Path:
    """Write a policy as Python that needs only NumPy, as C, or as an FMU. Or write a learned reward, or its labels.

    C is compiled and played on the simulator beside the Python policy before it is written.

    Args:
        folder: The run folder of a search or of `reward`, or a controller's .py file.
        out: The file to write, whose suffix is .py, .c or .fmu. It must be new, or an export that was not edited.
            Default: policy.py, or wrapper.py. `minari:ID` writes the labels of a `reward` run as a Minari data set.
        wrapper: Write the reward of a `reward` run as a Gymnasium wrapper.
        precision: The type of the numbers in C.
        prefix: The prefix of the symbols in C, as in `policy_step`.
        episodes: The number of episodes on which C is scored, or 0 for none. Default: the run's held-out episodes.

    Returns:
        The path of the file or the data set. A .c file has its header and a self-test beside it.

    Raises:
        InputError: The policy cannot be written in this format, or `out` would overwrite your own work.
        RunError: The C does not act as the Python policy does. Nothing is written.

    Examples:
        >>> import runpy
        >>> path = reflectrl.export("runs/pole", out="policy.py")
        >>> runpy.run_path(path)["act"]([0.0, 0.0, 0.1, 1.0]) in (0, 1)
        True
    """
    from reflectrl.exporting.export import write_export

    paths, findings = write_export(
        folder, out, precision=precision, prefix=prefix, episodes=episodes, wrapper=wrapper, **options
    )
    for note in findings.notes:
        getLogger(__name__).info(note)
    return paths[0]


@with_settings(ReportOptions)
def report(*folders: str | Path, out: str | Path | None = None, **options: Any) -> Path:
    """Write one self-contained HTML page that shows what happened in a run or a study, finished or not.

    A controller file is played for the page, and two policies are compared on the same seeds.

    Args:
        *folders: A run folder or a controller file, several of those, or the folder of a study.
        out: The file to write. Default: report.html in the one folder given, or else in the working directory.

    Returns:
        The path of the page.

    Raises:
        InputError: A folder holds no run, or `out` exists and is not a report.

    Examples:
        >>> reflectrl.report("runs/pole").as_posix()
        'runs/pole/report.html'
    """
    from reflectrl.studies.report import report

    return report(*folders, out=out, **options)


def study(
    file: str | Path,
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    callback: Callable[[Event], object] | None = None,
    model: str | None = None,
    base_url: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **keys: Any,
) -> Result:
    """Compare methods over the tasks and seeds of a study file. Call it again to go on with an unfinished study.

    Args:
        file: The study's TOML file.
        out: The study's folder. Default: the file's name under ./runs.
        dry_run: Only check the file, and say what it would take in episodes, model calls, tokens and money.
        callback: A function that is called with each `Event` of the study.
        model: A model to use in place of the file's.
        base_url: The address of your own model server.
        workers: The number of runs at a time. Default: one for each core.
        ray: Do the runs on the Ray cluster at this address.
        **keys: Any other key of the study file, to use in place of the file's.

    Returns:
        The study, whose folder holds report.html, results.csv, tables.md and tables.tex. A failed run raises nothing:
        the summary counts the `runs`, and those that are `finished`, `failed` and `unfinished`.

    Raises:
        InputError: The file is wrong. Every run's settings are checked before the first begins.
        RunError: The study's folder cannot be written.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("nim.toml").write_text('''
        ... tasks = ["Nim"]
        ... methods = ["random", "auto"]
        ... model = "none"
        ... episodes = 100
        ... ''')
        >>> plan = reflectrl.study("nim.toml", seeds=[0, 1, 2], dry_run=True)
        >>> plan.runs, plan.planned_episodes
        (6, 600)
    """
    from reflectrl.studies.study import study

    keys |= {"model": model, "base_url": base_url, "workers": workers, "ray": ray}
    return study(file, out=out, dry_run=dry_run, callback=callback, **keys)


@with_settings(ModelCheckOptions)
def check(
    task: str | Path | Environment | Callable[..., Environment] | None = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    max_steps: int | None = None,
    python: str | None = None,
    episode_timeout: float = 120.0,
    **options: Any,
) -> dict[str, Any]:
    """Play a few episodes of a task and say what is wrong with it. With `model`, make one tiny call to that model.

    Args:
        task: A catalogue name, a Gymnasium id, `file.py:factory`, an FMU, a TOML task file, an environment, or a
            function that makes one. The CSV log of a step test gives only the text of a `task_file` to start from.
        env_kwargs: Keyword arguments of the environment.
        max_steps: The most steps in an episode.
        python: The Python interpreter that runs the simulator.
        episode_timeout: The number of seconds after which an episode counts as hung.

    Returns:
        What was found: the names in the `observation` and the `action`, the default class of `policy`, its number of
        `parameters`, the `random_return`, and `warnings` about lesser faults. For a model: its `reply`, the variable
        whose `key` was sent, the cap of `reply_tokens` that the server took, any `refused_options`, and the `cost`.
        For a task whose env is a log: the `fitted_model`.

    Raises:
        InputError: A search could not use the task or the model. The message gives the cause and the remedy.
        RunError: The model's server is down, or refused the key, the name or the cap.

    Examples:
        >>> findings = reflectrl.check("CartPole-v1")
        >>> findings["policy"], findings["warnings"]
        ('linear', [])
    """
    findings: dict[str, Any] = {}
    if options.get("model") is None and (task is None or any(options.values())):
        raise InputError("`check` takes a task, or --model with its options, or both. Add what is missing.")
    if task is not None:
        from reflectrl.rollouts.check import check

        findings = check(
            task, env_kwargs=env_kwargs, max_steps=max_steps, python=python, episode_timeout=episode_timeout
        )
    if options.get("model") is not None:
        from reflectrl.models.providers import check_model

        findings |= check_model(ModelSettings.parse(**options))
    return findings


def record(
    folder: str | Path,
    *,
    out: str | Path,
    episodes: int = 200,
    experts: int = 1,
    noise: float = 0.1,
    seed: int = 0,
    task: str | Path | Environment | Callable[..., Environment] | None = None,
) -> dict[str, Any]:
    """Record logs of mixed quality from the policies that a search tried, as input for `design_reward`.

    Args:
        folder: The run folder of a search.
        out: The folder that gets data.npz, expert.npz and task.md.
        episodes: The number of episodes to record.
        experts: How many of the best episodes go into expert.npz.
        noise: The noise on actions, as a share of half their range, or as the chance of another discrete choice.
        seed: The random seed. One seed gives one data set.
        task: The task's file if it has moved, or the task again if it was a Python object.

    Returns:
        The numbers of `episodes` and `transitions`, the `lowest_return`, `median_return` and `expert_return`, and the
        paths of the files.

    Raises:
        InputError: The folder holds no search, or a file in `out` would be overwritten.

    Examples:
        >>> logs = reflectrl.record("runs/pole", out="logs", episodes=10)
        >>> logs["episodes"], logs["expert_return"] >= logs["median_return"]
        (10, True)
    """
    from reflectrl.prof.recording import record

    return record(folder, out=out, episodes=episodes, experts=experts, noise=noise, seed=seed, task=task)


def load_policy(path: str | Path) -> Policy:
    """Load the policy of a search, or the one that `design_reward` trained.

    Args:
        path: The run folder, or its policy.json.

    Returns:
        The policy. `act(observation)` returns an action, `reset()` clears its memory before an episode, `describe()`
        returns it as text, and `predict` works as in Stable-Baselines3.

    Raises:
        InputError: The folder holds no policy, or the file is damaged.

    Examples:
        >>> policy = reflectrl.load_policy("runs/pole")
        >>> policy.act([0.0, 0.0, 0.1, 1.0]) in (0, 1)
        True
    """
    from reflectrl.policies.storage import load_policy

    return load_policy(path)


def list_tasks() -> list[dict[str, str]]:
    """List the built-in tasks of `search`.

    Returns:
        For each task, its `name`, its Gymnasium id as `env`, and the `description` that the model reads.

    Examples:
        >>> {task["name"]: task["env"] for task in reflectrl.list_tasks()}["CartPole"]
        'CartPole-v1'
    """
    from reflectrl.tasks.loading import list_tasks

    return list_tasks()
