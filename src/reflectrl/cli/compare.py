import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli import scoring
from reflectrl.cli.display import print_result, print_table, printable
from reflectrl.cli.flags import JsonFlag, RayFlag, WorkersFlag
from reflectrl.evaluation.wording import comparison_table


def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="A search's run folder, or a controller file.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    episodes: scoring.EpisodesFlag = 100,
    seed: scoring.SeedFlag = 0,
    task: scoring.TaskFlag = None,
    env_kwargs: scoring.EnvKwargsFlag = None,
    max_steps: scoring.MaxStepsFlag = None,
    limit: scoring.LimitFlag = None,
    scenario: scoring.ScenarioFlag = None,
    failure_return: scoring.FailureReturnFlag = None,
    python: scoring.PythonFlag = None,
    workers: WorkersFlag = None,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Play two policies on the same seeds, and say which is better."""
    plant = scoring.given(
        env_kwargs, task=task, max_steps=max_steps, limit=limit, scenario=scenario, failure_return=failure_return
    )
    placement = scoring.given(python=python, workers=workers, ray=ray)
    with redirect_stdout(sys.stderr):
        comparison = reflectrl.compare(a, b, episodes=episodes, seed=seed, **plant, **placement)
    if as_json:
        print_result(comparison, as_json)
        return
    print(printable(comparison["verdict"]), end="\n\n")
    sides = {side.upper(): comparison[side]["name"] for side in "ab"}
    kinds = ("violations", "failures", "sample")
    tallies = {f"{side.upper()}_{kind}": comparison[side][kind] for side in "ab" for kind in kinds}
    print_result(sides | tallies | {key: comparison[key] for key in ("task", "episodes", "warnings")}, as_json)
    print()
    print_table(*comparison_table(comparison))
