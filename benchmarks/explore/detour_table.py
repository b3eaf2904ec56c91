"""PDE against paraphrases without feedback and plain PPO, on a policy that never met a wall in training.

Without --model, it replays the replies kept for seeds 3 to 5. The task, detour.py, was designed on other seeds.
"""

from collections.abc import Sequence
from pathlib import Path

import reflectrl
from benchmarks.harness import finish, kept_replies, print_table

TASK = f"{Path(__file__).with_name('detour.py')}:make"
SIZES = {"episodes": 3000, "rounds": 3, "proposals": 4, "rollouts": 4, "envs": 64}


def main(
    out: Path, methods: Sequence[str] = ("pde", "paraphrase", "ppo"), seeds: Sequence[int] = (3, 4, 5), model: str = ""
) -> None:
    def run(method: str, seed: int) -> reflectrl.Result:
        name = f"{method}-{seed}"
        supervisor = "none" if method == "ppo" else model or kept_replies("explore", name)
        return finish(out / name, reflectrl.explore, TASK, method=method, model=supervisor, seed=seed, **SIZES)

    def row(method: str) -> list[str]:
        results = [run(method, seed) for seed in seeds]
        successes = ", ".join(f"{each.heldout_after:.0%}" for each in results)
        return [method, successes, ", ".join(str(each.pool_size) for each in results)]

    print_table(["method", "success", "prompts that worked"], map(row, methods))
