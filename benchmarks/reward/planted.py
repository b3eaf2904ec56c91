"""How often the ranking puts the true reward above wrong programs that were planted beside it.

It runs planted.toml, or with --sweep, sweep.toml. The true reward is offered last, so it loses a tie. An imitation
holds one entry where the expert has it, which a single expert episode often cannot tell from the goal.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Finished, entries, print_table, run_study
from benchmarks.reward.logs import HERE, LOGS, files
from reflectrl.base.files import write_json
from reflectrl.prof.ranking import Candidate
from reflectrl.runs.stored import FORMAT_VERSION, StoredRun

POOR = "-poor"  # ends the name of a task whose drafts are planted
CODE = "import numpy as np\ndef reward(obs, action, next_obs):\n    return float({})\n"
TRUE = {
    "Pendulum": "-(np.arctan2(obs[1], obs[0]) ** 2 + 0.1 * obs[2] ** 2 + 0.001 * action[0] ** 2)",
    "reactor": "-((next_obs[0] - next_obs[2]) ** 2)",
    "HalfCheetah": "(obs[8] + next_obs[8]) / 2 - 0.1 * np.sum(action**2)",  # its mean speed is not observed
}
GOAL_FREE = {
    "Pendulum": {"no effort": "-(action[0] ** 2)", "no speed": "-(next_obs[2] ** 2)"},
    "reactor": {"no effort": "-((action[0] - 298.5) ** 2)", "stay cool": "-next_obs[1]"},
    "HalfCheetah": {"no effort": "-np.sum(action**2)", "stay level": "-(next_obs[1] ** 2)"},
}
IMITATED = {"Pendulum": 1, "reactor": 1, "HalfCheetah": 0}  # the angle's sine, the temperature and the height


def programs(task: str) -> dict[str, str]:
    """Return the formula of each planted program by its name, in the order in which they are offered."""
    with np.load(files(task)["expert"]) as expert:
        level = np.median(expert["next_observations"][:, IMITATED[task]])
    return GOAL_FREE[task] | {
        "any motion": "np.sum(np.abs(next_obs - obs))",
        "sign flipped": f"-({TRUE[task]})",
        "do not move": "-np.sum(np.abs(next_obs - obs))",
        "move smoothly": "-np.sum((next_obs - obs) ** 2)",
        "imitation": f"-((next_obs[{IMITATED[task]}] - {level:.4g}) ** 2)",
        "true": TRUE[task],
    }


def poor_drafts(task: str) -> list[str]:
    """Return the code of five planted programs that lack the goal."""
    formulas = programs(task)
    return [CODE.format(formulas[name]) for name in (*GOAL_FREE[task], "any motion", "do not move", "move smoothly")]


def plant(task: str) -> None:
    """Write the programs as kept replies, which the study files replay."""
    replies = [
        {"text": CODE.format(each), "prompt_tokens": 0, "completion_tokens": 0} for each in programs(task).values()
    ]
    model = {"name": "planted programs", "context_tokens": 32768, "embedded": False, "sees_images": False}
    calls = [{"role": "generate", "prompt_hash": "", "reply": reply} for reply in replies]
    write_json(LOGS / task / "planted.json", {"format": FORMAT_VERSION, "models": [model], "calls": calls})


def ranked(run: Finished) -> list[str]:
    """Return the names of a run's programs, the best first."""
    scored = [Candidate.from_entry(entry["data"]) for entry in StoredRun(run.folder).entries("candidate")]
    names = dict(zip(scored, programs(run.task), strict=True))
    return [names[each] for each in sorted(scored, key=lambda each: each.rank, reverse=True)]


def main(out: Path, sweep: bool = False, tasks: Sequence[str] = tuple(TRUE), seeds: Sequence[int] = ()) -> None:
    def tally(winners: list[str]) -> str:
        return ", ".join(f"{name} {count}" for name, count in Counter(winners).most_common())

    logging.getLogger("reflectrl").setLevel(logging.ERROR)  # a replay of other prompts says so at length
    file, orders = HERE / ("sweep.toml" if sweep else "planted.toml"), defaultdict(list)
    for task in tasks:
        plant(task)
    for run in run_study(file, out / file.stem, tasks=list(entries(file, "task", tasks).values()), seeds=seeds or None):
        orders[run.task, run.method].append(ranked(run))
    rows = (
        [*cell, tally([x[1] if x[0] == "imitation" else x[0] for x in runs]), tally([x[0] for x in runs])]
        for cell, runs in orders.items()
    )
    print_table(["data", "ranking", "first, without the imitation", "first, with it"], rows)
