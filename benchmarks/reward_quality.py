"""PROF against its baselines on three recorded data sets. Run it again to go on after an interruption.

python benchmarks/reward_quality.py [--model SPEC] [ranks] [policies] [ablations] [sensitivity]
"""

import argparse
import json
import logging
from contextlib import closing
from pathlib import Path

import numpy as np

import reflectrl
from reflectrl.files import write_json
from reflectrl.reward_design.data.formats import load_dataset
from reflectrl.reward_design.offline.plan import TrainingPlan
from reflectrl.reward_design.settings import RewardSettings
from reflectrl.runs.run import Run

OUT = Path(__file__).parent / "out" / "reward"
SEEDS = (0, 1, 2)
# The goal is in our words, because the catalogue's descriptions give the true reward away.
DATA_SETS = {
    "Hopper": (
        "Hopper",
        {"method": "auto", "seed": 100, "episodes": 8000, "target": 2500},
        "A one-legged robot should hop forward, along x, as fast as it can without falling over.",
    ),
    "InvertedDoublePendulum": (
        "InvertedDoublePendulum",
        {"method": "cma", "episodes": 3000},
        "A cart should keep two stacked poles upright and still for as long as it can.",
    ),
    "Pendulum": (
        str(Path(__file__).with_name("reward_pendulum.toml")),
        {"method": "ars", "policy": "mlp", "episodes": 3000},
        "A pendulum should swing up and then stay upright and still, with little torque. "
        "cos_angle is 1 when it is upright and -1 when it hangs down.",
    ),
}
DESIGN = {"copies": 1000, "tuning": 100}
# Chosen on the oracle's rewards alone.
TRAINING = {"hidden": 64, "batch_size": 128, "learning_rate": 3e-3, "target_rate": 0.1, "heldout_episodes": 20}
UPDATES = {"iql": 4000, "bc": 2000}
LABELS = ("oracle", "prof", "random", "otr", "seabo")
ABLATIONS = {
    "no agreement": {"agreement": 0},
    "no tuning": {"tuning": 0},
    "neither": {"agreement": 0, "tuning": 0},
    "first round only, no tuning": {"rounds": 0, "tuning": 0},
}
SENSITIVITY = {
    "delta 0": {"delta": 0},
    "delta 0.1": {"delta": 0.1},
    "observation noise 0.01": {"observation_noise": 0.01},
    "observation noise 0.25": {"observation_noise": 0.25},
    "action noise 0.01": {"action_noise": 0.01},
    "action noise 0.25": {"action_noise": 0.25},
    "H 100": {"copies": 100},
    "H 10000": {"copies": 10_000},
    "rounds 0": {"rounds": 0},
    "rounds 3": {"rounds": 3},
}


def finish(folder, job, *arguments, **options):
    if (folder / "run.json").exists():
        return reflectrl.resume(folder)
    return job(*arguments, out=folder, **options)


def data_set(name):
    task, search, goal = DATA_SETS[name]
    facts = OUT / name / "recorded.json"
    if not facts.exists():
        searched = finish(OUT / name / "search", reflectrl.search, task, model="none", workers=1, **search)
        recorded = reflectrl.record(searched.folder, out=OUT / name, task=task)
        Path(recorded["describe"]).write_text(goal)
        write_json(facts, recorded)
    return json.loads(facts.read_text())


def run(name, arm, seed, **options):
    recorded = data_set(name)
    files = {key: recorded[key] for key in ("data", "expert", "describe")}
    folder = OUT / name / f"{arm.replace(' ', '_')}-{seed}"
    return finish(folder, reflectrl.design_reward, **files, seed=seed, **DESIGN | options).summary


def labelled(name, arm, seed, model):
    if arm in ("prof", "random"):
        return run(name, arm, seed, model=model if arm == "prof" else "none")
    return run(name, arm, 0, method=arm)  # these draw nothing at random


def trained(name, arm, seed, model, learner):
    """The held-out return. Each set of labels serves two learners, so training is started apart from labelling."""
    folder = OUT / name / f"{learner}-on-{arm}-{seed}"
    folder.mkdir(exist_ok=True)
    if not (folder / "summary.json").exists():
        source = "oracle" if arm == "bc" else arm
        path = OUT / name / f"{source}-{labelled(name, source, seed, model)['seed']}" / "relabelled.npz"
        labels, method = load_dataset(path), "bc" if arm == "bc" else "oracle"
        options = {"method": method, "train": learner, "updates": UPDATES[learner], "env": DATA_SETS[name][0]}
        settings = RewardSettings.parse(data=path, seed=seed, **TRAINING, **options)
        plan, training = TrainingPlan.make(labels.transitions, ((), ()), settings), Run(folder)
        with closing(training.journal):
            write_json(folder / "summary.json", plan.carry_out(labels.true_rewards, training))
    return json.loads((folder / "summary.json").read_text())["heldout_return"]


def replayed(name, arm, seed, model, changes):
    """The main run's replies again, so that only the ranking differs. More rounds need the model itself."""
    labelled(name, "prof", seed, model)
    spec = model if changes.get("rounds", 0) > 1 else f"replay:{OUT / name / f'prof-{seed}'}"
    return run(name, arm, seed, model=spec, **changes)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def spread(values, digits):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def ranks(model):
    row("Spearman (after rescaling)", *DATA_SETS)
    for arm in LABELS[1:]:
        cells = []
        for name in DATA_SETS:
            runs = [labelled(name, arm, seed, model) for seed in SEEDS]
            rescaled = np.mean([each["relabelled_spearman"] for each in runs])
            cells.append(f"{spread([each['spearman'] for each in runs], 2)} ({rescaled:.2f})")
        row(arm, *cells)


def policies(model):
    row("return (% of oracle)", *DATA_SETS)
    for learner in ("bc", "iql"):
        for arm in (*LABELS, "bc"):
            cells = []
            for name in DATA_SETS:
                returns = [trained(name, arm, seed, model, "bc" if arm == "bc" else learner) for seed in SEEDS]
                oracle = np.mean([trained(name, "oracle", seed, model, learner) for seed in SEEDS])
                floor = data_set(name)["lowest_return"]
                cells.append(f"{spread(returns, 0)} ({100 * (np.mean(returns) - floor) / (oracle - floor):.0f})")
            row(f"{learner} on {arm}", *cells)


def ablations(model):
    row("Spearman, model / random", *DATA_SETS)
    for arm, changes in ABLATIONS.items():
        cells = []
        for name in DATA_SETS:
            written = [replayed(name, arm, seed, model, changes)["spearman"] for seed in SEEDS]
            drawn = [run(name, f"random {arm}", seed, model="none", **changes)["spearman"] for seed in SEEDS]
            cells.append(f"{np.mean(written):.2f} / {np.mean(drawn):.2f}")
        row(arm, *cells)


def sensitivity(model):
    row("Spearman (score), seed 0", *DATA_SETS)
    for arm, changes in {"prof": {}, **SENSITIVITY}.items():
        runs = [replayed(name, arm, 0, model, changes) for name in DATA_SETS]
        row(arm, *(f"{each['spearman']:.2f} ({each['score']:.2f})" for each in runs))


if __name__ == "__main__":
    parts = {"ranks": ranks, "policies": policies, "ablations": ablations, "sensitivity": sensitivity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM2-360M-Instruct")
    given = parser.parse_args()
    logging.getLogger("reflectrl").setLevel(logging.ERROR)  # a replay under other settings says so at length
    for part in given.parts:
        parts[part](given.model)
