"""The program search without a model, with one family of blocks or designs left out at a time. Margins are off.

Each family is left out on plants where it is part of the result. Generated plants get 600 episodes, and the others
2,000. The row `chosen-constants` instead changes every constant that the search's source marks "(varied)": each is
multiplied or divided by 1.5, at random for each search. The inventory needs benchmarks/plants/requirements.txt.

Without a linear block, an observer may take the short program's place. It must cost 5% less to win, so a lower cost in
such a row comes with a result that is harder to read.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import reflectrl
from benchmarks.generated.table import EPISODES, HELDOUT_SEED, searched
from benchmarks.harness import finish, measured, print_table, spread
from benchmarks.plants import scoring
from reflectrl.policy_search.designs import blocks, first_designs, simplifier  # noqa: F401, so that it is varied too
from reflectrl.policy_search.designs.evidence import Evidence
from reflectrl.policy_search.designs.growth import Growth
from reflectrl.policy_search.designs.model_designs import Designer
from reflectrl.policy_search.designs.search import StructureSearch
from reflectrl.policy_search.designs.structure import Structure

Replacement = tuple[Any, str, Any]
LONG_EPISODES, FACTOR = 2000, 1.5
VARIED = re.compile(r"^([A-Z_, ]+) = .*\(varied\)$", re.MULTILINE)


def without_block(kind: type) -> list[Replacement]:
    """Return the replacements that keep this kind of block from being offered or added."""
    linear, plus = Growth.linear, Structure.plus

    def others(gains: dict) -> dict:
        return {term: gain for term, gain in gains.items() if type(term.block) is not kind}

    return [
        (Growth, "linear", lambda self: (move for move in linear(self) if type(move.term.block) is not kind)),
        (Structure, "plus", lambda self, gains, shifts=None: plus(self, others(gains), shifts)),
    ]


def nothing(*_: Any) -> tuple[()]:
    return ()


# Each family's plants, and the replacements that leave it out.
WITHOUT: dict[str, tuple[tuple[str, ...], list[Replacement]]] = {
    "observer": (("resonant-0",), [(Designer, "first_observer", lambda self: None)]),
    "pending-commands": (("dead_time-0",), without_block(blocks.PendingCommands)),
    "command-average": (("integrating-1",), without_block(blocks.CommandAverage)),
    "delayed": (("measured_disturbance-1",), without_block(blocks.Delayed)),
    "resonance": (("winder",), without_block(blocks.Resonance)),
    "backlash": (("valve",), without_block(blocks.Backlash)),
    "schedule": (("maglev",), [(Evidence, "possible_schedules", nothing)]),
    "threshold": (("winder",), [(Growth, "thresholds", nothing)]),
    "plain-loops": (("coldstore",), [(first_designs, "_loops", nothing)]),
    "relays": (("coldstore",), [(first_designs, "_relays", nothing)]),
    "base-stocks": (("inventory",), [(Evidence, "_stock", lambda *_: None)]),
    "plain-feedback": (("Pendulum-v1",), [(StructureSearch, "_may_do_without_memory", lambda *_: False)]),
    "chosen-constants": (("dead_time-0", "resonant-0", "valve", "coldstore", "inventory", "Pendulum-v1"), []),
}


def varied_constants(random: np.random.Generator) -> Iterator[Replacement]:
    """Yield a new value for each marked constant, in its own module and in those that import it."""

    def scaled(value: Any, factor: float) -> Any:
        if isinstance(value, tuple):
            return tuple(each if each == 1 else scaled(each, factor) for each in value)  # a range keeps its end at 1
        if 0 < value < 1:  # a share's odds are scaled, so that it stays a share
            return value * factor / (1 - value + value * factor)
        return round(value * factor) if isinstance(value, int) else value * factor

    modules = [module for name, module in sorted(sys.modules.items()) if name.startswith("reflectrl.")]
    for module in modules:
        for name in ", ".join(VARIED.findall(Path(module.__file__).read_text(encoding="utf-8"))).split():
            old = getattr(module, name := name.rstrip(","))
            new, imports = scaled(old, FACTOR ** random.choice([-1.0, 1.0]).item()), f"from {module.__name__} import"
            for user in modules:
                is_user = user is module or imports in Path(user.__file__).read_text(encoding="utf-8")
                yield from [(user, name, new)] if is_user and getattr(user, name, None) is old else []


def cost(out: Path, family: str, plant: str, seed: int) -> float:
    """Search in this process, since a study's workers would not see the replacements. Return the held-out cost."""
    name, settings = f"{family}-{seed}", {"policy": "program", "model": "none", "margins": "off", "seed": seed}

    def measure() -> float:
        task = scoring.HERE / f"{plant}.toml" if plant in scoring.PLANTS else plant
        folder = out / name / plant
        finish(folder, reflectrl.search, task, episodes=LONG_EPISODES, heldout_episodes=0, workers=1, **settings)
        return -reflectrl.evaluate(folder, episodes=len(scoring.HELDOUT), seed=HELDOUT_SEED)["mean_return"]

    replacements = WITHOUT[family][1] if family in WITHOUT else []
    if family == "chosen-constants":
        replacements = [*varied_constants(np.random.default_rng([seed, *plant.encode()]))]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        if re.search(r"-\d$", plant):
            return searched(out, plant, name, episodes=EPISODES, **settings)["cost"]
        return measured(out / name / f"{plant}.json", measure)


def main(out: Path, without: Sequence[str] = tuple(WITHOUT), seeds: Sequence[int] = range(3)) -> None:
    def row(family: str, plant: str) -> list[str]:
        return [family, plant, *(spread([cost(out, each, plant, seed) for seed in seeds]) for each in ("all", family))]

    rows = (row(family, plant) for family in without for plant in WITHOUT[family][0])
    print_table(["left out", "plant", "cost with it", "cost without it"], rows)
