"""Do `--limit` and `--robust worst` beat what an engineer would do by hand? No model is used.

    python benchmarks/signoff.py limits       against five weights of a penalty in the reward, each with the same budget
    python benchmarks/signoff.py scenarios    against a search on the nominal plant, and against a tuned PID

Every policy is scored on 300 fresh seeds of the plant without a penalty. Runs are kept in --out, and are not repeated.
"""

import argparse
import logging
import runpy
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
from cmaes import CMA

import reflectrl
from reflectrl.programs.constants import find_constants, with_values
from reflectrl.tasks.expressions import Expression

ROOT = Path(__file__).parents[1]
FRESH_EPISODES = 300
WEIGHTS = (0.1, 1, 10, 100, 1000)
FEEDS = {"cold": {"feed": 347.0}, "nominal": {"feed": 350.0}, "hot": {"feed": 353.0}}
# The task file, the textbook controller, and a limit that the best controller without it would break.
PLANTS = {
    "reactor": ("examples/reactor/reactor.toml", "examples/reactor/pid.py", "t <= 5 or T <= 326"),
    "heater": ("benchmarks/plants/heater.toml", "benchmarks/plants/textbook/heater.py", "temperature <= 55"),
    "maglev": ("benchmarks/plants/maglev.toml", "benchmarks/plants/textbook/maglev.py", "t <= 30 or gap <= 11.5"),
}


class Penalised(gym.Wrapper):
    def __init__(self, environment, limit, names, weight):
        super().__init__(environment)
        self.limit, self.names, self.weight = Expression(limit, ["t", *names], clock="t"), names, weight

    def reset(self, **arguments):
        self.steps = 0
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        margin = self.limit.margin(dict(zip(self.names, observation, strict=True), t=self.steps))
        return observation, reward + self.weight * min(float(margin), 0), *rest


def plant(name):
    """Its class, and what its task file says of it apart from limits and scenarios."""
    path = ROOT / PLANTS[name][0]
    table = tomllib.loads(path.read_text())
    file, _, factory = table["env"].partition(":")
    facts = {key: table[key] for key in ("max_steps", "observation_names", "action_names")}
    return runpy.run_path(str(path.parent / file))[factory], facts


def options_of(name, kind, episodes, seed):
    """A search for a program starts from the textbook controller."""
    policy = {"start": ROOT / PLANTS[name][1]} if kind == "program" else {"policy": kind}
    return plant(name)[1] | policy | {"episodes": episodes, "seed": seed}


def searched(folder, task, **options):
    if (folder / "run.json").exists():
        return reflectrl.resume(folder, task=task).folder
    return reflectrl.search(task, out=folder, model="none", heldout_episodes=0, workers=1, **options).folder


def limits(arguments):
    print("| plant | policy | seed | with --limit | " + " | ".join(f"weight {weight}" for weight in WEIGHTS) + " |")
    for name in arguments.plants:
        (make, facts), limit = plant(name), PLANTS[name][2]
        for kind in arguments.policies:
            for seed in range(arguments.seeds):
                options = options_of(name, kind, arguments.episodes, seed)
                stem = arguments.out / f"{name}-{kind}-{arguments.episodes}-{seed}"
                runs = [searched(stem / "limit", make(), limit=[limit], **options)]
                for weight in WEIGHTS:
                    penalised = Penalised(make(), limit, facts["observation_names"], weight)
                    runs.append(searched(stem / f"weight{weight}", penalised, **options))
                scores = [reflectrl.evaluate(run, task=make(), limit=[limit], episodes=FRESH_EPISODES) for run in runs]
                cells = [f"{score['mean_return']:.4g} ({score['violations']['count']})" for score in scores]
                print(f"| {name} | {kind} | {seed} | {' | '.join(cells)} |", flush=True)
    print(f"Each cell is the mean return, and how many of {FRESH_EPISODES} episodes broke the limit.")


def tuned_pid(path, feeds, episodes, seed):
    """The PID's gains by CMA-ES on a log scale, for the worst of these feeds. Each generation shares two seeds."""
    if path.exists():
        return path
    (make, facts), source = plant("reactor"), (ROOT / PLANTS["reactor"][1]).read_text()
    gains = np.array([constant.value for constant in find_constants(source)])

    def episode(text, kwargs, episode_seed):
        exec(text, controller := {})
        environment, memory, total = make(**kwargs), {}, 0.0
        observation = environment.reset(seed=episode_seed)[0]
        for _ in range(facts["max_steps"]):
            observation, reward, *_ = environment.step(np.clip([controller["act"](observation, memory)], 295, 302))
            total += reward
        return total

    optimiser = CMA(np.zeros(len(gains)), 0.7, seed=seed)
    for generation in range(episodes // (2 * optimiser.population_size * len(feeds))):
        seeds, told = [10**6 + 2 * generation, 10**6 + 2 * generation + 1], []
        for point in (optimiser.ask() for _ in range(optimiser.population_size)):
            text = with_values(source, gains * np.exp(point))
            told.append((point, -min(sum(episode(text, kwargs, each) for each in seeds) for kwargs in feeds)))
        optimiser.tell(told)
    path.write_text(with_values(source, gains * np.exp(optimiser.mean)))
    return path


def scenarios(arguments):
    (make, facts), episodes = plant("reactor"), arguments.episodes
    print("| policy | seed | --robust worst | nominal search | PID tuned on nominal | PID tuned for the worst |")
    for kind in arguments.policies:
        for seed in range(arguments.seeds):
            options, stem = options_of("reactor", kind, episodes, seed), arguments.out / f"feeds-{episodes}-{seed}"
            robust = searched(stem / f"{kind}-worst", make, scenario=FEEDS, robust="worst", **options)
            rivals = [
                searched(stem / f"{kind}-nominal", make, **options),
                tuned_pid(stem / "pid_nominal.py", [FEEDS["nominal"]], episodes, seed),
                tuned_pid(stem / "pid_worst.py", list(FEEDS.values()), episodes, seed),
            ]
            given = {"task": make, "episodes": FRESH_EPISODES, "max_steps": facts["max_steps"], "workers": 1}
            pairs = [reflectrl.compare(robust, rival, **given)["worst_case"] for rival in rivals]
            cells = [f"{pair['b']:.4g} ({pair['ci'][0]:+.2f} to {pair['ci'][1]:+.2f})" for pair in pairs]
            print(f"| {kind} | {seed} | {pairs[0]['a']:.4g} | {' | '.join(cells)} |", flush=True)
    print("Each cell is the mean return in the worst feed, and the 95% interval of --robust worst's lead over it.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", choices=["limits", "scenarios"])
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--policies", nargs="+", choices=["linear", "program"], default=["program"])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/signoff"))
    logging.getLogger("reflectrl").setLevel(logging.ERROR)
    arguments = parser.parse_args()
    {"limits": limits, "scenarios": scenarios}[arguments.question](arguments)
