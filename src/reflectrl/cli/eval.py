import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli.display import print_summary
from reflectrl.cli.flags import FolderArgument, JsonFlag, RayFlag, WorkersFlag, decode_json


def command(
    folder: FolderArgument,
    episodes: Annotated[int, typer.Option(help="How many episodes.")] = 100,
    seed: Annotated[int, typer.Option(help="Episode i starts from reset(seed=SEED+i).")] = 0,
    task: Annotated[str | None, typer.Option(help="Another task with the same spaces.")] = None,
    env_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="Keyword arguments of the environment. Default: the run's.")
    ] = None,
    video: Annotated[Path | None, typer.Option(help="Also draw the first episode into this GIF file.")] = None,
    workers: WorkersFlag = None,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a search's policy on episodes that the search never saw."""
    kwargs = None if env_kwargs is None else decode_json("env_kwargs", env_kwargs)
    with redirect_stdout(sys.stderr):
        score = reflectrl.evaluate(
            folder, episodes=episodes, seed=seed, task=task, env_kwargs=kwargs, video=video, workers=workers, ray=ray
        )
    print_summary(score, as_json)
