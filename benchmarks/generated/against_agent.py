"""A large model in the search against a coding agent on the same model, on three generated plants with margins off.

The search has 200 episodes and 8 calls. Without --model, it replays the kept replies. The agent ran its own code
against 600 counted episodes and could not read the simulator. Its controllers, as it wrote them, are in agent/.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.generated.table import cost_of, files_of, searched, textbook_cost
from benchmarks.harness import kept_replies, measured, print_table

PLANTS = ("cascade-0", "coupled-0", "inverse_response-0")
EPISODES, CALLS = 200, 8


def main(out: Path, plants: Sequence[str] = PLANTS, seeds: Sequence[int] = range(3), model: str = "") -> None:
    def costs(plant: str, name: str) -> str:
        found = []
        for seed in seeds:
            settings = {"policy": "program", "episodes": EPISODES, "seed": seed}
            if name == "model":
                settings |= {"model": model or kept_replies("generated", f"{plant}-{seed}"), "max_calls": CALLS}
            found.append(searched(out, plant, f"{name}-{seed}", **settings)["cost"])
        return ", ".join(f"{cost:.4g}" for cost in found)

    def row(plant: str) -> list[str]:
        score = partial(cost_of, Path(__file__).with_name("agent") / f"{plant}.py", files_of(out, plant)[0])
        controls = textbook_cost(out, plant), measured(out / "agent" / f"{plant}.json", score)
        return [plant, *(f"{cost:.4g}" for cost in controls), costs(plant, "model"), costs(plant, "none")]

    print_table(["cost on", "textbook", "coding agent", "with the model", "without a model"], map(row, plants))
