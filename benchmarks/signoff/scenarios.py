"""`--robust worst` on the reactor with three feeds, against a search on the nominal feed and against a tuned PID.

No model is used. Every policy is scored on 300 fresh seeds of each feed.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from cmaes import CMA

import reflectrl
from benchmarks.harness import ROOT, print_table
from benchmarks.signoff.limits import FRESH_EPISODES, PLANTS, options_of, plant, searched
from reflectrl.programs.constants import find_constants, with_values

FEEDS = {"cold": {"feed": 347.0}, "nominal": {"feed": 350.0}, "hot": {"feed": 353.0}}


def tuned_pid(path, feeds, episodes, seed):
    """Tune the PID's gains for the worst of these feeds, by CMA-ES on a log scale, and return its file."""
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


def main(
    out: Path, seeds: Sequence[int] = range(3), policy: Literal["program", "linear"] = "program", episodes: int = 1000
) -> None:
    make, facts = plant("reactor")

    def row(seed):
        options, stem = options_of("reactor", policy, episodes, seed), out / f"feeds-{episodes}-{seed}"
        robust = searched(stem / f"{policy}-worst", make, scenario=FEEDS, robust="worst", **options)
        rivals = [
            searched(stem / f"{policy}-nominal", make, **options),
            tuned_pid(stem / "pid_nominal.py", [FEEDS["nominal"]], episodes, seed),
            tuned_pid(stem / "pid_worst.py", list(FEEDS.values()), episodes, seed),
        ]
        given = {"task": make, "episodes": FRESH_EPISODES, "max_steps": facts["max_steps"], "workers": 1}
        pairs = [reflectrl.compare(robust, rival, **given)["worst_case"] for rival in rivals]
        cells = [f"{pair['b']:.4g} ({pair['ci'][0]:+.2f} to {pair['ci'][1]:+.2f})" for pair in pairs]
        return [seed, f"{pairs[0]['a']:.4g}", *cells]

    header = ["seed", "--robust worst", "nominal search", "PID tuned on nominal", "PID tuned for the worst"]
    print_table(header, map(row, seeds))
    print("\nEach cell is the mean return in the worst feed, and the 95% interval of --robust worst's lead over it.")
