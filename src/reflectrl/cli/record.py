import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from reflectrl.cli.display import print_summary
from reflectrl.cli.flags import JsonFlag


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a search.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where data.npz, expert.npz and task.md go.")],
    episodes: Annotated[int, typer.Option(help="Episodes to record.")] = 200,
    experts: Annotated[int, typer.Option(help="How many of the best episodes are the expert's.")] = 1,
    noise: Annotated[float, typer.Option(help="Action noise: of half the range, or the chance of a swap.")] = 0.1,
    seed: Annotated[int, typer.Option(help="One seed gives one data set.")] = 0,
    task: Annotated[str | None, typer.Option(help="The task's file, if it has moved.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Record logs of mixed quality from the policies that a search tried."""
    from reflectrl.prof.recording import record

    with redirect_stdout(sys.stderr):
        summary = record(folder, out=out, episodes=episodes, experts=experts, noise=noise, seed=seed, task=task)
    print_summary(summary, as_json)
