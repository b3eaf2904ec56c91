"""Offline learning with true rewards, and PROF against its baselines: the tables of docs/results/reward.md.

python benchmarks/reward/quality.py [ranks] [policies] [learners] [--sets ...] [--seeds ...]
python benchmarks/reward/quality.py ranks --sets Pendulum --seeds 3 --model relay:DIR

Without `--model`, PROF replays the replies kept in replies/. Run it again to go on after an interruption.
"""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import reflectrl
from reflectrl.base.files import write_json

HERE = Path(__file__).resolve().parent
OUT = HERE.parent / "out" / "reward"
Summary = dict[str, Any]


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


def finish(folder: Path, job: Callable[..., Any], *arguments: Any, **options: Any) -> Summary:
    if (folder / "run.json").exists():
        return reflectrl.resume(folder).summary
    return job(*arguments, out=folder, **options).summary


def recorded(name: str) -> Summary:
    chosen, folder = DATA_SETS[name], OUT / name
    if not (folder / "recorded.json").exists():
        finish(folder / "search", reflectrl.search, chosen.task, model="none", workers=1, **chosen.search)
        facts = reflectrl.record(folder / "search", out=folder, task=chosen.task, episodes=chosen.episodes, seed=1)
        Path(facts["describe"]).write_text(chosen.goal or name)
        write_json(folder / "recorded.json", facts)
    return json.loads((folder / "recorded.json").read_text())


def labelled(name: str, arm: str, seed: int, model: str | None) -> Path:
    options = {"seed": seed, "copies": COPIES} | LABELS[arm]
    if "method" not in options:
        options.setdefault("model", model or f"replay:{HERE / 'replies' / f'{name}-{seed}.json'}")
    folder = OUT / name / f"{arm}-{options['seed']}"
    files = {key: recorded(name)[key] for key in ("data", "expert", "describe")}
    finish(folder, reflectrl.design_reward, **files, **options)
    return folder


def rank_correlation(name: str, arm: str, seed: int, model: str | None) -> float:
    return reflectrl.resume(labelled(name, arm, seed, model)).summary["spearman"]


def heldout_return(name: str, arm: str, learner: str, seed: int, model: str | None) -> float:
    """The labels are given as if they were true, so that all are scaled alike and serve several learners."""
    labels, chosen = labelled(name, arm, seed, model) / "relabelled.npz", DATA_SETS[name]
    options = {"method": "oracle", "updates": UPDATES, "env": chosen.task, "heldout_episodes": chosen.heldout}
    folder = OUT / name / f"{learner} on {arm}-{seed}"
    return finish(folder, reflectrl.design_reward, labels, seed=seed, **options | LEARNERS[learner])["heldout_return"]


def print_table(title: str, rows: Any, sets: list[str], seeds: list[int], figure: Callable[..., float]) -> None:
    print(f"\n| {title} | {' | '.join(sets)} |\n|---{'|--:' * len(sets)}|")
    for row in rows:
        cells = [[figure(name, row, seed) for seed in seeds] for name in sets]
        spreads = (f"{np.mean(each):.4g} \N{PLUS-MINUS SIGN} {np.std(each, ddof=len(each) > 1):.2g}" for each in cells)
        print(f"| {row} | {' | '.join(spreads)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["ranks", "policies", "learners"])
    parser.add_argument("--sets", nargs="*", default=list(DATA_SETS), choices=list(DATA_SETS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[3, 4, 5])  # the defaults were chosen on 0 to 2
    parser.add_argument("--model")
    flags = parser.parse_args()
    logging.getLogger("reflectrl").setLevel(logging.ERROR)  # a replay under other settings says so at length
    described, model = [name for name in flags.sets if DATA_SETS[name].goal], flags.model
    if "ranks" in flags.parts:
        arms = ["PROF"] if model else list(LABELS)[:-1]
        print_table("Spearman", arms, described, flags.seeds, lambda *cell: rank_correlation(*cell, model))
    if "policies" in flags.parts:
        print_table("IQL on", TRAINED_ON, described, flags.seeds, lambda n, a, s: heldout_return(n, a, "IQL", s, model))
    if "learners" in flags.parts:
        true = "true rewards"
        print_table(true, LEARNERS, flags.sets, flags.seeds, lambda n, by, s: heldout_return(n, true, by, s, None))
