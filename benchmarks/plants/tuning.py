"""`--start` with gains ten times off, against Optuna's TPE and plain CMA-ES: a table of docs/results/programs.md.

python benchmarks/plants/tuning.py [--plants ...] [--seeds 0 1 2 3 4]

Each gain of the textbook controller is multiplied or divided by ten, as the seed decides. A cell is the share of the
gain that 2,000 episodes of `--start` bring. It resumes where it stopped; `--seeds` with no number only prints.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import optuna
from cmaes import CMA
from harness import OUT, PLANTS, controller, play, print_row, read_scores, save_score, search, task_of, textbook

from reflectrl.policies.policy import Policy

BUDGETS, FULL_BUDGET = (50, 100, 300), 2000
METHODS = ("reflectrl", "tpe", "cma")
REACH = 1.5  # powers of ten either way, in which the rivals search for a gain


def is_gain(start: Policy) -> np.ndarray:
    """All but the bias and the constants that have a range."""
    return np.array([each.name != "BIAS" and each.high == np.inf for each in start.form.constants])


def spoiled(plant: str, seed: int) -> Policy:
    policy = controller(plant, textbook(plant))
    factors = 10.0 ** np.random.default_rng(seed).choice([-1, 1], policy.form.size)
    return Policy(policy.form, np.where(is_gain(policy), policy.params * factors, policy.params))


def box(plant: str, start: Policy) -> tuple[np.ndarray, Callable[[np.ndarray], Policy]]:
    """The start in a box from -1 to 1, and the policy at any point of it. The rivals are told what is a gain."""
    gains, action = is_gain(start), task_of(plant).action
    ranges = [
        (each.low, each.high) if each.high < np.inf else (action.low[0], action.high[0])
        for each in start.form.constants
    ]
    low, high = np.array(ranges).T

    def policy_at(point: np.ndarray) -> Policy:
        values = np.where(gains, start.params * 10 ** (REACH * point), low + (high - low) * (point + 1) / 2)
        return Policy(start.form, values)

    return np.where(gains, 0.0, 2 * (start.params - low) / (high - low) - 1), policy_at


def tpe(plant: str, start: Policy, seed: int) -> Iterator[Policy]:
    """Its best after each episode. All trials share one seed, since TPE has no way to set luck aside."""
    first, policy_at = box(plant, start)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    names = [each.name for each in start.form.constants]
    study.enqueue_trial(dict(zip(names, first, strict=True)))
    while True:
        trial = study.ask()
        point = np.array([trial.suggest_float(name, -1, 1) for name in names])
        study.tell(trial, play(plant, policy_at(point), [seed])[0])
        yield policy_at(np.array([study.best_params[name] for name in names]))


def cma(plant: str, start: Policy, seed: int) -> Iterator[Policy]:
    """Its mean after each episode. A generation shares a fresh seed."""
    first, policy_at = box(plant, start)
    optimiser = CMA(first, 0.4, np.array([[-1.0, 1.0]] * len(first)), seed=seed)
    while True:
        points, common = [optimiser.ask() for _ in range(optimiser.population_size)], 1000 * seed + optimiser.generation
        yield from [policy_at(optimiser.mean)] * (len(points) - 1)
        optimiser.tell([(point, -play(plant, policy_at(point), [common])[0]) for point in points])
        yield policy_at(optimiser.mean)


def run(plant: str, seed: int, out: Path) -> None:
    start, start_file = spoiled(plant, seed), out / f"{plant}-start-{seed}.py"
    if not start_file.exists():
        save_score(plant, start, out / f"{plant}-start-0-{seed}.json")
        start_file.write_text(start.describe())
    for budget in (*BUDGETS, FULL_BUDGET):
        if not (file := out / f"{plant}-reflectrl-{budget}-{seed}.json").exists():
            save_score(
                plant, search(plant, file.with_suffix(""), start=str(start_file), episodes=budget, seed=seed), file
            )
    for rival in tpe, cma:
        files = {budget: out / f"{plant}-{rival.__name__}-{budget}-{seed}.json" for budget in BUDGETS}
        if not files[BUDGETS[-1]].exists():
            for spent, policy in zip(range(1, BUDGETS[-1] + 1), rival(plant, start, seed), strict=False):
                if spent in files:
                    save_score(plant, policy, files[spent])


def print_table(out: Path) -> None:
    def mean(plant: str, method: str, budget: int) -> float:
        return np.mean([each["returns"] for each in read_scores(out, f"{plant}-{method}-{budget}-*.json")])

    cells = [(method, budget) for budget in BUDGETS for method in METHODS]
    print_row("plant", "start", f"{FULL_BUDGET:,}", *(f"{method} {budget}" for method, budget in cells), "runs")
    print_row("---", *["--:"] * (len(cells) + 3))
    shares = []
    for plant in PLANTS:
        if runs := len(read_scores(out, f"{plant}-cma-{BUDGETS[-1]}-*.json")):
            start, full = mean(plant, "start", 0), mean(plant, "reflectrl", FULL_BUDGET)
            shares.append([(mean(plant, *cell) - start) / (full - start) for cell in cells])
            print_row(plant, f"{start:.4g}", f"{full:.4g}", *(f"{share:.1%}" for share in shares[-1]), runs)
    print_row("mean", "", "", *(f"{share:.1%}" for share in np.mean(shares, axis=0)), "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plants", nargs="*", default=PLANTS, choices=PLANTS)
    parser.add_argument("--seeds", nargs="*", type=int, default=range(5))
    parser.add_argument("--out", type=Path, default=OUT / "tuning")
    flags = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for each_seed in flags.seeds:
        for each_plant in flags.plants:
            run(each_plant, each_seed, flags.out)
    print_table(flags.out)
