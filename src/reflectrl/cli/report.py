import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from reflectrl.cli import scoring


def command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="DIR|FILE.py...", help="A run, a controller file, several, or a study.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: report.html in the one DIR, or else in the working directory."),
    ] = None,
    episodes: Annotated[int | None, typer.Option(help="For a file or a pair: how many episodes. Default: 100.")] = None,
    task: scoring.TaskFlag = None,
    env_kwargs: scoring.EnvKwargsFlag = None,
    max_steps: scoring.MaxStepsFlag = None,
    limit: scoring.LimitFlag = None,
    scenario: scoring.ScenarioFlag = None,
    failure_return: scoring.FailureReturnFlag = None,
    python: scoring.PythonFlag = None,
) -> None:
    """Write one HTML page that shows what happened, finished or not. Two policies are compared on common seeds."""
    from reflectrl.studies.report import report

    plant = scoring.given(
        env_kwargs, task=task, max_steps=max_steps, limit=limit, scenario=scenario, failure_return=failure_return
    )
    with redirect_stdout(sys.stderr):
        page = report(*paths, out=out, **plant, **scoring.given(episodes=episodes, python=python))
    print(page)
