import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import reflectrl
from reflectrl.cli.display import print_summary
from reflectrl.cli.flags import FolderArgument, JsonFlag, RayFlag, WorkersFlag


def command(
    folder: FolderArgument,
    episodes: Annotated[int, typer.Option(help="How many episodes.")] = 100,
    seed: Annotated[int, typer.Option(help="Episode i starts from reset(seed=SEED+i).")] = 0,
    task: Annotated[str | None, typer.Option(help="Another task with the same spaces.")] = None,
    video: Annotated[Path | None, typer.Option(help="Also draw the first episode into this GIF file.")] = None,
    workers: WorkersFlag = None,
    ray: RayFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a search's policy on episodes that the search never saw."""
    with redirect_stdout(sys.stderr):
        score = reflectrl.evaluate(
            folder, episodes=episodes, seed=seed, task=task, video=video, workers=workers, ray=ray
        )
    print_summary(score, as_json)
