import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli import scoring
from reflectrl.cli.display import print_result
from reflectrl.cli.flags import JsonFlag, RayFlag, WorkersFlag


def command(
    path: Annotated[Path, typer.Argument(metavar="DIR|FILE.py", help="A search's run folder, or a controller.")],
    episodes: scoring.EpisodesFlag = 100,
    seed: scoring.SeedFlag = 0,
    task: scoring.TaskFlag = None,
    env_kwargs: scoring.EnvKwargsFlag = None,
    max_steps: scoring.MaxStepsFlag = None,
    limit: scoring.LimitFlag = None,
    scenario: scoring.ScenarioFlag = None,
    failure_return: scoring.FailureReturnFlag = None,
    trace: Annotated[Path | None, typer.Option(help="Also write every step into this CSV file.")] = None,
    video: Annotated[Path | None, typer.Option(help="Also draw the first episode into this GIF file.")] = None,
    python: scoring.PythonFlag = None,
    workers: WorkersFlag = None,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a search's policy, or your own controller, on fresh episodes."""
    plant = scoring.given(
        env_kwargs, task=task, max_steps=max_steps, limit=limit, scenario=scenario, failure_return=failure_return
    )
    placement = scoring.given(python=python, workers=workers, ray=ray)
    with redirect_stdout(sys.stderr):
        score = reflectrl.evaluate(path, episodes=episodes, seed=seed, trace=trace, video=video, **plant, **placement)
    print_result(score if as_json else score | {"returns": None}, as_json)
