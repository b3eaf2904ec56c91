"""PROF against its baselines, and the offline learners on true rewards.

`ranks` is the rank correlation of each kind of label with the true return, `policies` the return of IQL on those
labels, and `learners` the return of each learner on true rewards. Without --model, PROF replays the replies kept for
seeds 3 to 5. The defaults were chosen on seeds 0 to 2.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import reflectrl
from benchmarks.harness import finish, kept_replies, measured, print_table, spread

HERE = Path(__file__).resolve().parent


class DataSet(NamedTuple):
    task: str
    search: dict[str, Any]  # the search whose policies are recorded
    episodes: int
    heldout: int
    goal: str = ""  # in our words, because a task's own description gives its reward away


DATA_SETS = {
    "HalfCheetah": DataSet(
        f"{HERE}/cheetah.toml",
        {"max_env_steps": 12_000_000},
        episodes=100,
        heldout=10,
        goal="A two-legged robot in a vertical plane should run forward as fast as it can, without wasting effort.",
    ),
    "Pendulum": DataSet(
        f"{HERE}/pendulum.toml",
        {"episodes": 4000},
        episodes=200,
        heldout=300,
        goal="A pendulum should swing up and then stay upright and still, with little torque. "
        "cos_angle is 1 when it is upright and -1 when it hangs down.",
    ),
    "reactor": DataSet(
        f"{HERE.parents[1]}/examples/reactor/reactor.toml",
        {"episodes": 2000},
        episodes=200,
        heldout=100,
        goal="The concentration Ca in a stirred tank should follow its set point. T is the tank's temperature, and "
        "the action Tc that of its cooling jacket.",
    ),
    "InvertedDoublePendulum": DataSet("InvertedDoublePendulum", {"episodes": 4000, "seed": 2}, 200, heldout=20),
}
LABELS = {
    "PROF": {},
    "without refinement": {"rounds": 0},
    "without refinement or ranking": {"rounds": 0, "candidates": 1},
    "without refinement, but tuned": {"rounds": 0, "tuning": 200},
    "random programs": {"model": "none"},
    "OTR": {"method": "otr", "seed": 0},  # these draw nothing at random
    "SEABO": {"method": "seabo", "seed": 0},
    "true rewards": {"method": "oracle", "seed": 0},
}
TRAINED_ON = ("true rewards", "PROF", "random programs", "OTR", "SEABO")
LEARNERS = {
    "IQL": {"train": "iql"},
    "TD3+BC": {"train": "td3+bc"},
    "cloning the best tenth": {"train": "bc"},
    "cloning all": {"method": "bc"},
}
COPIES, UPDATES = 1000, 10_000


def record(folder: Path, name: str) -> dict[str, Any]:
    """Record a data set from the policies of a search, and return its files."""
    chosen = DATA_SETS[name]
    finish(folder / "search", reflectrl.search, chosen.task, model="none", workers=1, **chosen.search)
    files = reflectrl.record(folder / "search", out=folder, task=chosen.task, episodes=chosen.episodes, seed=1)
    Path(files["describe"]).write_text(chosen.goal or name)
    return {key: files[key] for key in ("data", "expert", "describe")}


def label(out: Path, name: str, labels: str, seed: int, model: str) -> reflectrl.Result:
    """Label a data set with rewards, in one of the ways of LABELS."""
    files = measured(out / name / "recorded.json", lambda: record(out / name, name))
    settings = {"seed": seed, "copies": COPIES} | LABELS[labels]
    if "method" not in settings:
        settings.setdefault("model", model or kept_replies("reward", f"{name}-{seed}"))
    return finish(out / name / f"{labels}-{settings['seed']}", reflectrl.design_reward, **files, **settings)


def heldout_return(out: Path, name: str, labels: str, learner: str, seed: int, model: str) -> float:
    """Train and score a learner. The labels are given as if they were true, so that all are scaled alike."""
    data, chosen = label(out, name, labels, seed, model).folder / "relabelled.npz", DATA_SETS[name]
    settings = {"method": "oracle", "updates": UPDATES, "env": chosen.task, "heldout_episodes": chosen.heldout}
    folder = out / name / f"{learner} on {labels}-{seed}"
    return finish(folder, reflectrl.design_reward, data, seed=seed, **settings | LEARNERS[learner]).heldout_return


def main(
    out: Path,
    parts: Sequence[Literal["ranks", "policies", "learners"]] = ("ranks", "policies", "learners"),
    tasks: Sequence[str] = tuple(DATA_SETS),
    seeds: Sequence[int] = (3, 4, 5),
    model: str = "",
) -> None:
    def table(title: str, rows: Iterable[str], sets: Sequence[str], figure: Callable[[str, str, int], float]) -> None:
        cells = ([row, *(spread([figure(name, row, seed) for seed in seeds]) for name in sets)] for row in rows)
        print_table([title, *sets], cells)

    logging.getLogger("reflectrl").setLevel(logging.ERROR)  # a replay under other settings says so at length
    described, true = [name for name in tasks if DATA_SETS[name].goal], "true rewards"
    if "ranks" in parts:
        kinds = ["PROF"] if model else [each for each in LABELS if each != true]
        table("Spearman", kinds, described, lambda name, row, seed: label(out, name, row, seed, model).spearman)
    if "policies" in parts:
        table(
            "IQL on", TRAINED_ON, described, lambda name, row, seed: heldout_return(out, name, row, "IQL", seed, model)
        )
    if "learners" in parts:
        table(true, LEARNERS, tasks, lambda name, row, seed: heldout_return(out, name, true, row, seed, ""))
