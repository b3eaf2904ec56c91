"""`auto` with one mechanism taken out at a time, on seeds that the other benchmarks do not use."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

import reflectrl
from benchmarks.harness import finish, print_table, spread
from reflectrl.policy_search import state
from reflectrl.policy_search.numeric import evolution, planning, portfolio, screening

AWKWARD = Path(__file__).with_name("awkward.py")
COMPILED = ("Acrobot-v1", "MountainCar", "Pong", "Navigation", "Pendulum-v1", "MountainCarContinuous")
SETTINGS = {
    **{name: {"task": name, "episodes": 4000, "heldout_episodes": 1000} for name in COMPILED},
    **{name: {"task": f"{AWKWARD}:{name}", "episodes": 4000} for name in ("WideBounds", "SpareSensors")},
    "Hopper": {"task": "Hopper", "max_env_steps": 2_000_000},
}

# Each mechanism's tasks, and the replacements that take it out.
WITHOUT = {
    "nothing": (tuple(SETTINGS), []),
    "planning": (COMPILED, [(planning, "_can_plan", lambda form: False)]),
    "refiner": (COMPILED, [(portfolio.Portfolio, "_refine", lambda self: ())]),
    "unequal-shares": (COMPILED, [(state, "RATIO", 1)]),
    "scales-of-the-best": (COMPILED, [(evolution, "WATCHED", None), (screening, "WATCHED", None)]),
    "action-scale": (("WideBounds",), [(screening.Screening, "_ladder", lambda self: ())]),
    "input-relevance": (("SpareSensors",), [(screening, "MANY_INPUTS", np.inf)]),
    "survival-bonus": (("Hopper",), [(screening.Screening, "survival_bonus", lambda self: 0.0)]),
}


def heldout_return(out: Path, mechanism: str, task: str, seed: int) -> float:
    """Search in this process, since a study's workers would not see the replacements."""
    with ExitStack() as stack:
        for replacement in WITHOUT[mechanism][1]:
            stack.enter_context(patch.object(*replacement))
        folder = out / mechanism / task / str(seed)
        return finish(folder, reflectrl.search, model="none", seed=seed, **SETTINGS[task]).heldout_return


def main(
    out: Path,
    without: Sequence[str] = tuple(WITHOUT),
    tasks: Sequence[str] = tuple(SETTINGS),
    seeds: Sequence[int] = range(1000, 1003),
) -> None:
    def cell(mechanism: str, task: str) -> str:
        acts_here = task in WITHOUT[mechanism][0]
        return spread([heldout_return(out, mechanism, task, seed) for seed in seeds]) if acts_here else ""

    print_table(["without", *tasks], ([mechanism, *(cell(mechanism, task) for task in tasks)] for mechanism in without))
